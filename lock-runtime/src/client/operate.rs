//! Looking at a store's locks, and ending one, from outside.

use std::sync::Arc;

use super::Locks;
use super::options::{check_key, excerpt};
use crate::error::{ErrorKind, LockError};
use crate::store::{LockInfo, STORE_TIMEOUT, within};

impl Locks {
    /// Lists the keys that start with `prefix` and are held or awaited, by any process, in byte
    /// order. The store is read in pages, so the list is not of one moment.
    pub async fn list(&self, backend: &str, prefix: &str) -> Result<Vec<LockInfo>, LockError> {
        let error = |kind: ErrorKind| kind.at("", backend);
        let engine = self.backend(Some(backend)).map_err(error)?.engine;
        let namespace = engine.client.namespace();
        let (store, prefix) = (Arc::clone(&engine.store), [namespace, prefix].concat());
        let listing = engine.io.spawn(async move { store.list(&prefix).await });
        let mut locks = listing.await.map_err(ErrorKind::Store).map_err(error)?;
        for lock in &mut locks {
            if let Some(name) = lock.key.strip_prefix(namespace) {
                lock.key = name.to_owned();
            }
        }
        locks.sort_by(|a, b| a.key.cmp(&b.key));
        Ok(locks)
    }

    /// Refuses the renewals of all who hold `key`, and returns the number of their grants.
    ///
    /// A holder gets [`LockError::Lost`] at its next renewal. The next one enters only when the
    /// holder has released or its lease has ended, so the two never overlap.
    pub async fn revoke(&self, backend: &str, key: &str) -> Result<usize, LockError> {
        let error = |kind: ErrorKind| kind.at(excerpt(key), backend);
        let engine = self.backend(Some(backend)).map_err(error)?.engine;
        check_key(key, backend)?;
        let (io, key) = (engine.io, [engine.client.namespace(), key].concat());
        let revoked = async move { within(STORE_TIMEOUT, engine.store.revoke(&key)).await? };
        let revoked = io.spawn(revoked).await;
        revoked.map_err(ErrorKind::Store).map_err(error)
    }
}

//! Looking at a store's locks, and ending one, from outside.

use super::Locks;
use crate::LockError;
use crate::call::{check_key, excerpt};
use crate::error::Failure;
use crate::store::{LockInfo, STORE_TIMEOUT, within};

impl Locks {
    /// Lists the keys that start with `prefix` and are held or awaited, by any process, in byte
    /// order. The store is read in pages, so the list is not of one moment.
    pub async fn list(&self, backend: &str, prefix: &str) -> Result<Vec<LockInfo>, LockError> {
        let error = |failure: Failure| failure.at("", backend);
        let backend = self.backend(Some(backend)).map_err(error)?;
        let (store, prefix) = (backend.store(), [backend.namespace(), prefix].concat());
        let listing = backend
            .io
            .spawn(async move { store.list(&prefix).await })
            .await;
        let mut locks = listing.map_err(Failure::Store).map_err(error)?;
        for lock in &mut locks {
            if let Some(name) = lock.key.strip_prefix(backend.namespace()) {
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
        let error = |failure: Failure| failure.at(excerpt(key), backend);
        let backend = self.backend(Some(backend)).map_err(error)?;
        check_key(key).map_err(error)?;
        let (store, key) = (backend.store(), [backend.namespace(), key].concat());
        let revoked = backend
            .io
            .spawn(async move { within(STORE_TIMEOUT, store.revoke(&key)).await? });
        revoked.await.map_err(Failure::Store).map_err(error)
    }
}

//! Takes the place of the tunnel in a build without TLS or Unix sockets, and refuses a pinned CA.

use std::path::PathBuf;

use super::{Destination, TlsOptions};
use crate::store::StoreError;

pub(in crate::store::sql) enum Tunnel {}

impl Tunnel {
    pub fn new(_ca: &str, _: &TlsOptions) -> Result<Self, StoreError> {
        Err(StoreError::misconfigured(
            "on this system a CA file cannot be made the only one that is trusted; add the CA to \
             the system's roots, and use sslmode=verify-full without the file",
        ))
    }

    pub async fn connect<T, F>(
        &self,
        _: Destination<'_>,
        _: impl FnOnce(PathBuf) -> F,
    ) -> sqlx::Result<T>
    where
        F: Future<Output = sqlx::Result<T>>,
    {
        match *self {}
    }
}

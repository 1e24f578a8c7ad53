//! The reads, which are the same in every dialect.

use std::sync::Arc;

use hashbrown::HashMap;

use super::database::{Database, LeaseRow, SqlError, list};
use super::pool::ConnectionPool;
use super::transaction::Version;

/// The most rows that a listing or a sweep reads at once.
pub(super) const PAGE: usize = 500;

impl<D: Database> ConnectionPool<D> {
    /// The keys' rows. A key without a row is left out.
    pub async fn rows(&self, keys: &[Arc<str>]) -> Result<HashMap<Vec<u8>, LeaseRow>, SqlError> {
        if keys.is_empty() {
            return Ok(HashMap::new());
        }
        let rows = self.select("journal", &Self::among(keys)).await?;
        Ok(rows.into_iter().map(|row| (row.key.clone(), row)).collect())
    }

    /// A page of the rows with `from <= key < to`, in key order.
    pub async fn page(&self, from: &[u8], to: &[u8]) -> Result<Vec<LeaseRow>, SqlError> {
        let (from, to) = (D::bytes(from), D::bytes(to));
        let rest = format!("lock_key >= {from} AND lock_key < {to} ORDER BY lock_key LIMIT {PAGE}");
        self.select("journal", &rest).await
    }

    /// A page of the rows whose entries have all expired, without their journals.
    pub async fn expired(&self) -> Result<Vec<LeaseRow>, SqlError> {
        let rest = format!("expires_at < {} LIMIT {PAGE}", self.database.now());
        self.select("''", &rest).await
    }

    /// Finds which of the keys' rows another transaction has locked, and returns their versions.
    pub async fn locked(&self, keys: &[Arc<str>]) -> Result<HashMap<Vec<u8>, Version>, SqlError> {
        let among = Self::among(keys);
        let all = self.select("''", &among).await?;
        let mut locked: HashMap<_, _> = all.into_iter().map(|row| (row.key, row.version)).collect();
        let unlocked = format!("{among} FOR UPDATE SKIP LOCKED");
        for row in self.select("''", &unlocked).await? {
            locked.remove(&row.key);
        }
        Ok(locked)
    }

    fn among(keys: &[Arc<str>]) -> String {
        let keys = list(keys, |key| D::bytes(key.as_bytes()));
        format!("lock_key IN ({keys})")
    }

    async fn select(&self, journal: &str, rest: &str) -> Result<Vec<LeaseRow>, SqlError> {
        let (leases, now) = (&self.database.tables().leases, self.database.now());
        let sql = format!("SELECT lock_key, version, {journal}, {now} FROM {leases} WHERE {rest}");
        self.query(&sql).await
    }
}

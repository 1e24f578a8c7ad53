//! Ending the session of a stale holder that keeps a fence row locked.
//!
//! A higher token proves that the lock has been granted again since, so the session's holder has
//! lost it. The database rolls its transaction back. Sessions with our token or a higher one are
//! never touched, however slow they are.

use std::convert::Infallible;
use std::time::Duration;

use futures_util::FutureExt;
use sqlx::{AssertSqlSafe, Connection, Executor, Pool};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::SqlDatabase;
use super::statements::{self, Fence};
use crate::Lease;

/// How long a stale holder may take to finish by itself.
const GRACE: Duration = Duration::from_secs(1);

/// For connecting and evicting together.
const TIMEOUT: Duration = Duration::from_secs(10);

/// It runs as a task, so it still clears the way if this attempt gives up or is cancelled.
#[derive(Default)]
pub struct Eviction(Option<JoinHandle<sqlx::Result<()>>>);

impl Eviction {
    /// Runs beside the wait for the rows, and is dropped when that ends.
    pub async fn start_after_grace<DB: SqlDatabase>(
        &mut self,
        pool: &Pool<DB>,
        lease: &Lease,
        fences: &[Fence],
    ) -> Infallible {
        // A short lease must not be used up by the wait.
        sleep(match lease.remaining() {
            Duration::ZERO => GRACE,
            remaining => GRACE.min(remaining / 4),
        })
        .await;
        if let Some(sql) = statements::of(DB::DIALECT).evict(fences) {
            let evict = timeout(TIMEOUT, evict(pool.clone(), sql, lease.key().to_owned()));
            let evict =
                evict.map(|done| done.unwrap_or_else(|late| Err(sqlx::Error::Io(late.into()))));
            self.0 = Some(tokio::spawn(evict));
        }
        std::future::pending().await
    }

    /// The reason of the conflict, when the wait for the rows has ended with `error`.
    pub fn explain(self, error: &sqlx::Error) -> String {
        let blocked = format!("another transaction is using the fence ({error})");
        match self.0.and_then(FutureExt::now_or_never) {
            Some(Ok(Err(cause))) => {
                format!("{blocked}, and a stale holder's session could not be ended ({cause})")
            }
            _ => blocked,
        }
    }
}

/// This opens a connection of its own, because all of the pool's may be waiting for the same row.
async fn evict<DB: SqlDatabase>(pool: Pool<DB>, sql: String, key: String) -> sqlx::Result<()> {
    let mut connection = DB::Connection::connect_with(&pool.connect_options()).await?;
    let ended = DB::executor(&mut connection)
        .fetch_all(AssertSqlSafe(sql))
        .await;
    let ended = ended.map(|sessions| sessions.len());
    // Closing it properly only spares the server's log a line.
    let _ = connection.close().await;
    if ended? > 0 {
        tracing::warn!(key, "ended the database session of a stale holder");
    }
    Ok(())
}

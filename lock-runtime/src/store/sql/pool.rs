//! The store's own connections.
//!
//! We do not use sqlx's pool because it pings every connection that comes back, with no way to turn
//! that off, which would double the round trips of a lock request.

use std::time::Duration;

use fastrand::Rng;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use super::database::{Database, LeaseRow, SqlError, SqlErrorKind};
use super::loss::RecoveryPause;
use super::transaction::{LeaseTransaction, Written};
use crate::backoff::Backoff;
use crate::store::STORE_TIMEOUT;

/// A connection that has been idle for this long is closed instead of used.
pub(super) const IDLE_LIMIT: Duration = Duration::from_secs(10);

/// Retries stop before the store's timeout, so that the caller gets the conflict as the cause.
const RETRY_FOR: Duration = STORE_TIMEOUT.saturating_sub(Duration::from_millis(750));

/// A rival's transaction is usually over within a timer's tick, so the first retries do not pause.
const IMMEDIATE_RETRIES: u32 = 2;

/// Short, because SQLite's write lock has no queue: a client that pauses for long would starve.
const BACKOFF: Backoff = Backoff {
    first: Duration::from_micros(250),
    longest: Duration::from_millis(2),
};

type Call<D, A, T> =
    for<'a> fn(&'a D, &'a mut <D as Database>::Connection, &'a A) -> BoxFuture<'a, sqlx::Result<T>>;

pub(super) struct ConnectionPool<D: Database> {
    pub database: D,
    pub loss: RecoveryPause,
    /// The one that was used last is at the end.
    idle: Mutex<Vec<(D::Connection, Instant)>>,
    permits: Semaphore,
}

impl<D: Database> ConnectionPool<D> {
    pub fn new(database: D, loss: RecoveryPause) -> Self {
        Self {
            database,
            loss,
            idle: Mutex::default(),
            permits: Semaphore::new(D::CONNECTIONS),
        }
    }

    pub async fn write(&self, transaction: &LeaseTransaction) -> Result<Written, SqlError> {
        let write: Call<D, _, _> =
            |database, connection, transaction| database.write(connection, transaction);
        self.call(write, transaction).await
    }

    pub async fn check(&self) -> Result<(), SqlError> {
        let check: Call<D, _, _> = |database, connection, ()| database.check(connection);
        self.call_idempotent(check, &()).await
    }

    pub async fn look_for_loss(&self) -> Result<(), SqlError> {
        let look: Call<D, RecoveryPause, _> =
            |database, connection, loss| Box::pin(loss.look(database, connection));
        self.call_idempotent(look, &self.loss).await
    }

    pub async fn secure(&self) -> Result<(), SqlError> {
        let secure: Call<D, _, _> = |database, connection, ()| database.secure(connection);
        self.call_idempotent(secure, &()).await
    }

    /// Runs statements that are safe to send twice.
    pub async fn query(&self, sql: &str) -> Result<Vec<LeaseRow>, SqlError> {
        let query: Call<D, _, _> = |database, connection, sql| database.query(connection, sql);
        self.call_idempotent(query, sql).await
    }

    /// Closes the connections that have been idle for at least `limit`.
    pub async fn close_idle(&self, limit: Duration) {
        let has_idled = |(_, since): &mut (_, Instant)| since.elapsed() >= limit;
        let expired: Vec<_> = self.idle.lock().extract_if(.., has_idled).collect();
        for (connection, _) in expired {
            // The connection is gone either way.
            let _ = D::close(connection).await;
        }
    }

    /// Tries a second time, since an idle connection may have died unnoticed.
    async fn call_idempotent<A, T>(&self, call: Call<D, A, T>, argument: &A) -> Result<T, SqlError>
    where
        A: Sync + ?Sized,
    {
        match self.call(call, argument).await {
            Err(error) if error.kind == SqlErrorKind::Unavailable => {
                self.call(call, argument).await
            }
            outcome => outcome,
        }
    }

    async fn call<A, T>(&self, call: Call<D, A, T>, argument: &A) -> Result<T, SqlError>
    where
        A: Sync + ?Sized,
    {
        let started = Instant::now();
        let _permit = self.permits.acquire().await;
        let (mut conflicts, mut jitter) = (0, Rng::new());
        loop {
            match self.attempt(call, argument).await {
                Err(error)
                    if error.kind == SqlErrorKind::Conflict && started.elapsed() < RETRY_FOR =>
                {
                    conflicts += 1;
                }
                outcome => return outcome,
            }
            if conflicts > IMMEDIATE_RETRIES {
                sleep(BACKOFF.pause(conflicts - IMMEDIATE_RETRIES, &mut jitter)).await;
            }
        }
    }

    async fn connect(&self) -> Result<D::Connection, SqlError> {
        let mut connection = self.database.connect().await.map_err(SqlError::of::<D>)?;
        let looked = self.loss.look(&self.database, &mut connection).await;
        looked.map_err(SqlError::of::<D>)?;
        Ok(connection)
    }

    /// The connection is put back only after the call has finished, so none is reused in mid-query.
    async fn attempt<A, T>(&self, call: Call<D, A, T>, argument: &A) -> Result<T, SqlError>
    where
        A: Sync + ?Sized,
    {
        let last = self.idle.lock().pop();
        let mut connection = match last {
            Some((connection, since)) if since.elapsed() < IDLE_LIMIT => connection,
            _ => self.connect().await?,
        };
        let outcome = call(&self.database, &mut connection, argument).await;
        let outcome = outcome.map_err(SqlError::of::<D>);
        let is_reusable = match outcome.as_ref().map_err(|error| error.kind) {
            Ok(_) => true,
            Err(SqlErrorKind::Conflict | SqlErrorKind::Blocked) => {
                self.database.roll_back(&mut connection).await.is_ok()
            }
            Err(_) => false,
        };
        let mut idle = self.idle.lock();
        if is_reusable {
            idle.push((connection, Instant::now()));
        } else {
            // What broke this connection has probably broken the others.
            idle.clear();
        }
        outcome
    }
}

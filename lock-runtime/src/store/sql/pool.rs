//! The store's own connections.
//!
//! sqlx's pool pings a connection on its way back, and takes back one whose query was dropped
//! halfway. Here a call is one round trip, and a connection returns only from a finished call.

use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use super::database::{Database, Failure, Fault, Row};
use super::round::{Round, Written};
use crate::store::STORE_TIMEOUT;

/// A connection that has rested for this long is closed instead of used.
pub(super) const IDLE_LIMIT: Duration = Duration::from_secs(10);

/// Retries stop in time for the caller to learn their cause instead of a bare timeout.
const PATIENCE: Duration = STORE_TIMEOUT.saturating_sub(Duration::from_millis(750));

type Call<D, A, T> =
    for<'a> fn(&'a D, &'a mut <D as Database>::Link, &'a A) -> BoxFuture<'a, sqlx::Result<T>>;

pub(super) struct Pool<D: Database> {
    pub database: D,
    /// The one that was used last is at the end.
    idle: Mutex<Vec<(D::Link, Instant)>>,
    turns: Semaphore,
}

impl<D: Database> Pool<D> {
    pub fn new(database: D) -> Self {
        Self {
            database,
            idle: Mutex::default(),
            turns: Semaphore::new(D::CONNECTIONS),
        }
    }

    pub async fn write(&self, round: &Round) -> Result<Written, Failure> {
        let write: Call<D, _, _> = |database, link, round| database.write(link, round);
        self.call(write, round).await
    }

    pub async fn check(&self) -> Result<(), Failure> {
        let check: Call<D, _, _> = |database, link, ()| database.check(link);
        self.call_idempotent(check, &()).await
    }

    pub async fn secure(&self) -> Result<(), Failure> {
        let secure: Call<D, _, _> = |database, link, ()| database.secure(link);
        self.call_idempotent(secure, &()).await
    }

    /// Runs statements that are safe to send twice.
    pub async fn query(&self, sql: &str) -> Result<Vec<Row>, Failure> {
        let query: Call<D, _, _> = |database, link, sql| database.query(link, sql);
        self.call_idempotent(query, sql).await
    }

    /// Says goodbye on the connections that have rested for `rest`.
    pub async fn close_idle(&self, rest: Duration) {
        let is_rested = |(_, since): &mut (_, Instant)| since.elapsed() >= rest;
        let rested: Vec<_> = self.idle.lock().extract_if(.., is_rested).collect();
        for (link, _) in rested {
            // The connection is gone either way.
            let _ = D::close(link).await;
        }
    }

    /// Tries a second time, since an idle connection may have died unnoticed.
    async fn call_idempotent<A, T>(&self, call: Call<D, A, T>, argument: &A) -> Result<T, Failure>
    where
        A: Sync + ?Sized,
    {
        match self.call(call, argument).await {
            Err(failure) if failure.fault == Fault::Unavailable => self.call(call, argument).await,
            outcome => outcome,
        }
    }

    async fn call<A, T>(&self, call: Call<D, A, T>, argument: &A) -> Result<T, Failure>
    where
        A: Sync + ?Sized,
    {
        let started = Instant::now();
        let _turn = self.turns.acquire().await;
        let mut conflicts = 0_u64;
        loop {
            match self.attempt(call, argument).await {
                Err(failure)
                    if failure.fault == Fault::Conflict && started.elapsed() < PATIENCE =>
                {
                    conflicts += 1;
                }
                outcome => return outcome,
            }
            // A rival's transaction is usually over in less than a timer's tick.
            if conflicts > 2 {
                let longest = 1000 + 100 * conflicts;
                sleep(Duration::from_micros(fastrand::u64(1..longest))).await;
            }
        }
    }

    async fn attempt<A, T>(&self, call: Call<D, A, T>, argument: &A) -> Result<T, Failure>
    where
        A: Sync + ?Sized,
    {
        let last = self.idle.lock().pop();
        let mut link = match last {
            Some((link, since)) if since.elapsed() < IDLE_LIMIT => link,
            _ => self.database.connect().await.map_err(Failure::of::<D>)?,
        };
        let outcome = call(&self.database, &mut link, argument).await;
        let outcome = outcome.map_err(Failure::of::<D>);
        let is_sound = match outcome.as_ref().map_err(|failure| failure.fault) {
            Ok(_) => true,
            Err(Fault::Conflict | Fault::Blocked) => {
                self.database.roll_back(&mut link).await.is_ok()
            }
            Err(Fault::MissingTable | Fault::Unsafe | Fault::Refused | Fault::Unavailable) => false,
        };
        let mut idle = self.idle.lock();
        if is_sound {
            idle.push((link, Instant::now()));
        } else {
            // What broke this connection has probably broken the others.
            idle.clear();
        }
        outcome
    }
}

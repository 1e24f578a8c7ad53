//! A program that follows the released manual. It reads requests from its input and answers each.
//!
//! This one source is built against the released crates and against today's, so it may use only
//! released names. If it stops compiling, so do users' programs.

use std::collections::HashMap;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::time::Duration;

use lock_runtime::{
    Guard, Lease, LockError, Locks, UpdateError, Versioned, distributed_lock, optimistic_update,
};
use serde::{Deserialize, Serialize};
use sqlx::{MySqlPool, PgPool, SqlitePool};

/// Holds the URL of the store.
pub const STORE_VARIABLE: &str = "LOCK_TESTS_CLIENT_STORE";
/// Holds the namespace of the keys.
pub const NAMESPACE_VARIABLE: &str = "LOCK_TESTS_CLIENT_NAMESPACE";
/// The lease of a guard, which is renewed.
pub const TTL: Duration = Duration::from_secs(3);

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Acquire {
        key: String,
        mode: Mode,
        wait: Duration,
    },
    /// Releases the latest guard of that key, and keeps its lease.
    Release(String),
    /// Adds one to a row, fenced by the latest lease of that key, even if that has ended.
    FencedUpdate { key: String, database: String },
    /// Appends [`Entry`]s to a file under a lock, until it has changed hands that many times.
    Append { file: PathBuf, hand_overs: usize },
    /// Starts a body under that key, and drops it halfway.
    Cancel(String),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Mode {
    Exclusive,
    Shared,
    Permits(u32),
    AtLeast(Duration),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Granted { token: i64 },
    Busy,
    StoreFailed,
    Committed { count: i64 },
    Fenced,
    Appended { entries: usize },
    Failed(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Entry {
    pub process: u32,
    pub token: i64,
}

#[derive(sqlx::FromRow, Versioned)]
#[versioned(table = "counters")]
struct Counter {
    id: i64,
    count: i64,
    version: i64,
}

struct Session {
    locks: Locks,
    guards: HashMap<String, Guard>,
    leases: HashMap<String, Lease>,
}

#[tokio::main]
pub async fn main() -> Result<()> {
    let locks = Locks::builder()
        .backend("store", std::env::var(STORE_VARIABLE)?)
        .namespace(std::env::var(NAMESPACE_VARIABLE)?)
        .install();
    let mut session = Session {
        locks: locks.await?,
        guards: HashMap::new(),
        leases: HashMap::new(),
    };
    println!("\n{}", serde_json::to_string(&Reply::Done)?);
    for line in std::io::stdin().lines() {
        let reply = session.answer(serde_json::from_str(&line?)?).await;
        let reply = reply.unwrap_or_else(|error| Reply::Failed(format!("{error:?}")));
        println!("{}", serde_json::to_string(&reply)?);
    }
    session.locks.shutdown().await;
    Ok(())
}

impl Session {
    async fn answer(&mut self, request: Request) -> Result<Reply> {
        match request {
            Request::Acquire { key, mode, wait } => self.acquire(key, mode, wait).await,
            Request::Release(key) => {
                let guard = self.guards.remove(&key).ok_or("the key is not held")?;
                guard.release().await?;
                Ok(Reply::Done)
            }
            Request::FencedUpdate { key, database } => {
                fenced_update(&database, &self.leases[&key]).await
            }
            Request::Append { file, hand_overs } => {
                // Two callers, so that the lock is also handed over inside the process.
                let caller = || append_until(&file, hand_overs);
                let (first, second) = tokio::try_join!(caller(), caller())?;
                let entries = first + second;
                Ok(Reply::Appended { entries })
            }
            Request::Cancel(key) => {
                let (started, has_started) = tokio::sync::oneshot::channel();
                let body = async {
                    let _ = started.send(());
                    std::future::pending::<()>().await;
                };
                tokio::select! {
                    outcome = self.locks.lock(&key).run(body) => outcome?,
                    Ok(()) = has_started => {}
                }
                Ok(Reply::Done)
            }
        }
    }

    async fn acquire(&mut self, key: String, mode: Mode, wait: Duration) -> Result<Reply> {
        let request = self.locks.lock(&key).ttl(TTL).renew().wait(wait);
        let request = match mode {
            Mode::Exclusive => request,
            Mode::Shared => request.shared(),
            Mode::Permits(permits) => request.permits(permits),
            Mode::AtLeast(period) => request.hold_at_least(period),
        };
        let guard = match request.acquire().await {
            Err(LockError::Busy { .. }) => return Ok(Reply::Busy),
            Err(LockError::Backend { .. }) => return Ok(Reply::StoreFailed),
            guard => guard?,
        };
        let token = guard.token();
        self.leases.insert(key.clone(), Lease::clone(&guard));
        self.guards.insert(key, guard);
        Ok(Reply::Granted { token })
    }
}

/// Returns how many entries it appended.
async fn append_until(file: &Path, hand_overs: usize) -> Result<usize> {
    let mut appended = 1;
    while append(file).await? < hand_overs {
        appended += 1;
    }
    Ok(appended)
}

/// Rewrites the whole file, so that two holders lose an entry. Returns the hand-overs so far.
#[distributed_lock(key = "file", wait = "forever", bind = lease)]
async fn append(file: &Path) -> Result<usize> {
    let mut entries: Vec<Entry> = serde_json::from_slice(&std::fs::read(file)?)?;
    tokio::time::sleep(Duration::from_millis(2)).await;
    entries.push(Entry {
        process: std::process::id(),
        token: lease.token(),
    });
    std::fs::write(file, serde_json::to_vec(&entries)?)?;
    Ok(entries.chunk_by(|a, b| a.process == b.process).count() - 1)
}

async fn fenced_update(database: &str, lease: &Lease) -> Result<Reply> {
    const SCHEMA: &str =
        "CREATE TABLE IF NOT EXISTS counters (id BIGINT PRIMARY KEY, count BIGINT, version BIGINT)";
    macro_rules! add_one {
        ($pool:ty) => {{
            #[optimistic_update(db = pool, key = "counter", bind = tx)]
            async fn add_one(pool: &$pool, lease: &Lease) -> std::result::Result<i64, UpdateError> {
                tx.fence(lease).await?;
                let mut counter = match tx.load(1).await {
                    Err(UpdateError::NotFound { .. }) => {
                        let counter = Counter {
                            id: 1,
                            count: 0,
                            version: 0,
                        };
                        tx.insert(&counter).await?;
                        counter
                    }
                    counter => counter?,
                };
                counter.count += 1;
                tx.save(&mut counter).await?;
                Ok(counter.count)
            }
            let pool = <$pool>::connect(database).await?;
            sqlx::raw_sql(SCHEMA).execute(&pool).await?;
            add_one(&pool, lease).await
        }};
    }
    let outcome = match database.split_once(':') {
        Some(("postgres", _)) => add_one!(PgPool),
        Some(("mysql", _)) => add_one!(MySqlPool),
        _ => add_one!(SqlitePool),
    };
    match outcome {
        Err(UpdateError::Fenced { .. }) => Ok(Reply::Fenced),
        count => Ok(Reply::Committed { count: count? }),
    }
}

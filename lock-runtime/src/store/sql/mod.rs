//! Locks in a table of SQLite, Postgres or MySQL.
//!
//! Each key that is held or awaited has one row, whose text is a [journal] of requests.
//!
//! 1. A client appends its requests to the row, and creates the row if there is none. The database
//!    stamps them with its time and a token, and returns the whole journal. That is one
//!    transaction and one round trip for a whole batch.
//! 2. The client replays the journal through [`Queue`](super::Queue), which gives its answers.
//!    Everyone replays the same text, so everyone agrees, and the grant rule has no copy in SQL.
//! 3. Whoever finds a journal long folds the part that it saw into the entries that this comes to.
//!    Whoever finds the queue empty deletes the row, unless it has been appended to since.
//!
//! An append has no condition, so no client has to win a race in order to queue, renew or release,
//! however slow its link and however busy the key. Two short cuts save writes: a release that
//! would empty the queue goes straight to the delete, and a waiter that polls only reads.

mod batch;
mod chores;
mod database;
mod job;
mod journal;
mod memo;
#[cfg(feature = "mysql")]
pub(super) mod mysql;
mod pool;
#[cfg(feature = "postgres")]
pub(super) mod postgres;
mod round;
mod select;
#[cfg(any(feature = "postgres", feature = "mysql"))]
mod server;
#[cfg(feature = "sqlite")]
pub(super) mod sqlite;
mod store;

//! Why an update did not commit.

mod overtaken;

use self::overtaken::Overtaken;

/// The failure of an [`#[optimistic_update]`](crate::optimistic_update). After every variant but
/// [`CommitUnknown`](Self::CommitUnknown), the call has stored nothing.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum UpdateError {
    /// Rivals won until `attempts` or `timeout` ran out, or a stale version came from outside the
    /// attempt, which no retry can fix.
    #[error("conflict (attempts: {attempts}): {reason}")]
    Conflict {
        /// How many attempts were made.
        attempts: u32,
        /// What stopped the last one.
        reason: String,
    },

    /// No row has that id. The body may handle this and still commit.
    #[error("`{table}` has no row with the id {id}")]
    NotFound {
        /// The table's name.
        table: String,
        /// The id, as `Debug` shows it.
        id: String,
    },

    /// A higher token of the lock has committed, normally that of a later holder. The message says
    /// so if that token comes from another kind of store or from the future.
    #[error(
        "fenced: token {token} of the lock {key:?} is below {latest}, {}",
        Overtaken::new(*token, *latest)
    )]
    Fenced {
        /// The lock's key, with its namespace.
        key: String,
        /// This holder's token.
        token: i64,
        /// The highest token that has committed.
        latest: i64,
    },

    /// `COMMIT` was sent and its answer is missing. Find out what is stored before calling again.
    #[error("the commit may or may not have taken effect: {reason}")]
    CommitUnknown {
        /// What happened instead of an answer.
        reason: String,
    },

    /// The update was called inside another's attempt on the same database.
    #[error(
        "`{function}` was called inside an attempt of `{outer}` on the same database, and would \
         commit apart from it; pass `tx` to a function without the attribute instead"
    )]
    Nested {
        /// The update that was refused.
        function: &'static str,
        /// The update around it.
        outer: &'static str,
    },

    /// Any other failure, such as a constraint, a missing table, an exhausted pool, or a version
    /// that is NULL or cannot rise. It is not retried.
    #[error("database update failed: {reason}")]
    #[non_exhaustive]
    Database {
        /// The cause.
        reason: String,
        /// The driver's error, unless there was none or the body has had it already. The message
        /// has its text, so `Error::source` does not return it.
        // The raw name stops thiserror from making this field the source.
        #[cfg(any(feature = "sqlite", feature = "postgres", feature = "mysql"))]
        r#source: Option<sqlx::Error>,
    },
}

impl UpdateError {
    pub(super) fn database(reason: impl ToString) -> Self {
        Self::Database {
            reason: reason.to_string(),
            #[cfg(any(feature = "sqlite", feature = "postgres", feature = "mysql"))]
            source: None,
        }
    }
}

//! What differs between the databases.

use sqlx::error::DatabaseError;
use sqlx::{ColumnIndex, Decode};

use super::round::{Round, Version, Written};
use crate::store::schema::Tables;
use crate::store::{Dialect, StoreError, StoreUrl, Wakeup, async_trait};

/// One kind of database. No method leaves a transaction open while it waits for the client.
#[async_trait]
pub(super) trait Database: Send + Sync + 'static {
    /// One connection, set up for the statements below.
    type Link: Send + 'static;

    /// How many connections may be in use at once.
    const CONNECTIONS: usize;

    /// Whether it delivers [`Round::wakes`].
    const WAKES: bool = false;

    /// Whether a delete or a fold never waits for a row that another transaction has locked.
    const TIDIES_WITHOUT_WAITING: bool = true;

    /// An expression for the database's time, in microseconds since 1970.
    const NOW: &str;

    fn tables(&self) -> &Tables;

    /// An expression for these bytes.
    fn bytes(bytes: &[u8]) -> String {
        format!("x'{}'", hex::encode(bytes))
    }

    fn classify(error: &dyn DatabaseError) -> Fault;

    async fn connect(&self) -> sqlx::Result<Self::Link>;

    async fn close(link: Self::Link) -> sqlx::Result<()>;

    /// Runs statements without parameters, and reads any rows as [`Row`]s.
    async fn query(&self, link: &mut Self::Link, sql: &str) -> sqlx::Result<Vec<Row>>;

    /// Fails with [`unsafe_setup`] if the tables cannot keep locks safely. It runs on connecting,
    /// and before each sweep.
    async fn check(&self, link: &mut Self::Link) -> sqlx::Result<()>;

    /// Puts the rights on the tables in order. It runs once, on connecting.
    async fn secure(&self, _link: &mut Self::Link) -> sqlx::Result<()> {
        Ok(())
    }

    /// Carries out a round as one transaction.
    async fn write(&self, link: &mut Self::Link, round: &Round) -> sqlx::Result<Written>;

    /// Ends what a [`Fault::Conflict`] or a [`Fault::Blocked`] left of a transaction.
    async fn roll_back(&self, _link: &mut Self::Link) -> sqlx::Result<()> {
        Ok(())
    }

    /// How this client's waiters learn of releases from now on.
    fn wakeup(&self) -> Wakeup {
        Wakeup::Polled
    }

    /// Says that this client has a waiter.
    fn expect_wakeups(&self) {}
}

/// What an error means for the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    /// The transaction lost to another one and did nothing. It can be sent again.
    Conflict,
    /// It waited too long for another transaction's row lock, and did nothing.
    #[allow(dead_code, reason = "SQLite has no row locks")]
    Blocked,
    MissingTable,
    /// See [`unsafe_setup`].
    Unsafe,
    Refused,
    Unavailable,
}

/// A [`Fault`] with its cause.
#[derive(Debug)]
pub(super) struct Failure {
    pub fault: Fault,
    pub message: String,
}

impl Failure {
    pub fn of<D: Database>(error: sqlx::Error) -> Self {
        let fault = match &error {
            sqlx::Error::Database(error) => D::classify(&**error),
            sqlx::Error::Configuration(cause) if cause.is::<UnsafeSetup>() => Fault::Unsafe,
            sqlx::Error::Configuration(_) | sqlx::Error::Tls(_) => Fault::Refused,
            // This is how a certificate that fails its check arrives.
            sqlx::Error::Io(error) if error.kind() == std::io::ErrorKind::InvalidData => {
                Fault::Refused
            }
            _ => Fault::Unavailable,
        };
        let message = match error {
            sqlx::Error::Database(error) => error.message().to_owned(),
            sqlx::Error::Configuration(cause) => cause.to_string(),
            error => error.to_string(),
        };
        Self { fault, message }
    }
}

impl From<Failure> for StoreError {
    fn from(Failure { fault, message }: Failure) -> Self {
        match fault {
            Fault::MissingTable | Fault::Unsafe | Fault::Refused => Self::refused(message),
            Fault::Conflict | Fault::Blocked | Fault::Unavailable => Self::unavailable(message),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct UnsafeSetup(String);

/// The error for tables that could let two holders in. The message names the cause and the fix.
pub(super) fn unsafe_setup(message: String) -> sqlx::Error {
    sqlx::Error::config(UnsafeSetup(message))
}

/// A row of the lease table, and the time at which it was read.
pub(super) struct Row {
    pub key: Vec<u8>,
    pub version: Version,
    pub journal: String,
    pub now: i64,
}

impl Row {
    pub fn read<R>(row: &R) -> sqlx::Result<Self>
    where
        R: sqlx::Row,
        usize: ColumnIndex<R>,
        i64: for<'r> Decode<'r, R::Database>,
        Vec<u8>: for<'r> Decode<'r, R::Database>,
        String: for<'r> Decode<'r, R::Database>,
    {
        Ok(Self {
            key: row.try_get_unchecked(0)?,
            version: row.try_get_unchecked(1)?,
            journal: row.try_get_unchecked(2)?,
            now: row.try_get_unchecked(3)?,
        })
    }
}

/// Takes the `table` parameter.
pub(super) fn table_name(url: &mut StoreUrl) -> String {
    let table = url.take("table");
    table.unwrap_or_else(|| Dialect::DEFAULT_TABLE.to_owned())
}

/// What `write` makes of each item, with commas between.
pub(super) fn list<T>(items: impl IntoIterator<Item = T>, write: impl Fn(T) -> String) -> String {
    let items: Vec<_> = items.into_iter().map(write).collect();
    items.join(",")
}

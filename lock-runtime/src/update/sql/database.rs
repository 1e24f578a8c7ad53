//! What differs between the databases.

use std::hash::Hash;

use sqlx::error::{BoxDynError, DatabaseError};
use sqlx::{Connection, Database, Executor};

use super::control::Control;
use crate::store::Dialect;

/// A database that updates run on: sqlx's `Postgres`, `MySql` and `Sqlite`, each with the Cargo
/// feature of its name. It is sealed.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a database that lock-runtime was built for",
    note = "turn on its `postgres`, `mysql` or `sqlite` feature"
)]
pub trait SqlDatabase: Rules + Control {}

pub type Options<DB> = <<DB as Database>::Connection as Connection>::Options;

pub trait Rules: Database {
    const DIALECT: Dialect;

    /// Encloses a name, in which it is doubled.
    const QUOTE: &str;

    /// The clause with which a `SELECT` holds its rows until the commit. Without one, rows have no
    /// locks, and any write locks the whole database.
    const ROW_LOCK: Option<&str>;

    /// Takes a key and its token twice, and keeps the greater of that and the stored one.
    const RAISE_FENCE: &str;

    /// Takes a key and gives its token, where `RAISE_FENCE` cannot return that.
    const READ_FENCE: Option<&str> = None;

    /// Equal for options that lead to the same database.
    fn address(options: &Options<Self>) -> impl Hash;

    fn classify(error: &dyn DatabaseError) -> Class;

    /// Whether this answer to `COMMIT` proves that nothing was stored.
    fn proves_rollback(error: &dyn DatabaseError) -> bool;
}

#[derive(PartialEq, Eq)]
pub enum Class {
    /// A rival got in the way.
    Conflict,
    MissingTable,
    Other,
}

impl Class {
    pub fn of<DB: Rules>(error: &sqlx::Error) -> Self {
        error.as_database_error().map_or(Self::Other, DB::classify)
    }
}

/// What every driver can do, though `sqlx::Database` does not promise it.
pub trait Driver: Database {
    fn executor(connection: &mut Self::Connection) -> impl Executor<'_, Database = Self>;

    fn rows_affected(result: &Self::QueryResult) -> u64;

    fn starts_with_null(row: &Self::Row) -> bool;

    fn read_number(row: &Self::Row) -> sqlx::Result<i64>;

    fn bind_token(token: i64, arguments: &mut Self::Arguments) -> Result<(), BoxDynError>;

    fn bind_key(key: &[u8], arguments: &mut Self::Arguments) -> Result<(), BoxDynError>;
}

macro_rules! impl_driver {
    ($database:ty) => {
        impl Driver for $database {
            fn executor(connection: &mut Self::Connection) -> impl Executor<'_, Database = Self> {
                connection
            }

            fn rows_affected(result: &Self::QueryResult) -> u64 {
                result.rows_affected()
            }

            fn starts_with_null(row: &Self::Row) -> bool {
                sqlx::Row::try_get_raw(row, 0).is_ok_and(|value| sqlx::ValueRef::is_null(&value))
            }

            fn read_number(row: &Self::Row) -> sqlx::Result<i64> {
                sqlx::Row::try_get(row, 0)
            }

            fn bind_token(token: i64, arguments: &mut Self::Arguments) -> Result<(), BoxDynError> {
                sqlx::Arguments::add(arguments, token)
            }

            fn bind_key(key: &[u8], arguments: &mut Self::Arguments) -> Result<(), BoxDynError> {
                sqlx::Arguments::add(arguments, key)
            }
        }
    };
}

#[cfg(feature = "postgres")]
impl_driver!(sqlx::Postgres);
#[cfg(feature = "mysql")]
impl_driver!(sqlx::MySql);
#[cfg(feature = "sqlite")]
impl_driver!(sqlx::Sqlite);

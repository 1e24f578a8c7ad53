//! Updates on Postgres.

use std::hash::Hash;

use sqlx::Postgres;
use sqlx::error::DatabaseError;
use sqlx::postgres::{PgConnectOptions, PgDatabaseError, PgSeverity};

use super::control::Control;
use super::database::{Class, Rules, SqlDatabase};
use super::link::Link;
use crate::store::Dialect;
use crate::update::request::Isolation;

impl SqlDatabase for Postgres {}

impl Rules for Postgres {
    const DIALECT: Dialect = Dialect::Postgres;
    const QUOTE: &str = "\"";
    // The lock that the `UPDATE` will take. `FOR UPDATE` would also block foreign keys to the row.
    const ROW_LOCK: Option<&str> = Some(" FOR NO KEY UPDATE");
    const RAISE_FENCE: &str = "INSERT INTO lock_fences (lock_key, token) VALUES ($1, $2) \
        ON CONFLICT (lock_key) DO UPDATE SET token = GREATEST(lock_fences.token, $3) \
        RETURNING token";

    fn address(options: &PgConnectOptions) -> impl Hash {
        let database = options.get_database().unwrap_or(options.get_username());
        (
            options.get_host(),
            options.get_port(),
            options.get_socket(),
            database,
        )
    }

    fn classify(error: &dyn DatabaseError) -> Class {
        match error.code().as_deref() {
            Some("40001" | "40P01") => Class::Conflict,
            Some("42P01") => Class::MissingTable,
            _ => Class::Other,
        }
    }

    fn proves_rollback(error: &dyn DatabaseError) -> bool {
        // A fatal error can follow the commit. Class 08 is a proxy's word for a lost server, and
        // 40003 is "completion unknown".
        error
            .try_downcast_ref()
            .is_some_and(|error: &PgDatabaseError| {
                error.severity() == PgSeverity::Error
                    && !error.code().starts_with("08")
                    && error.code() != "40003"
            })
    }
}

impl Control for Postgres {
    fn begin(
        link: &mut Link<Self>,
        isolation: Isolation,
        _: u32,
    ) -> impl Future<Output = sqlx::Result<()>> {
        link.begin_with(match isolation {
            Isolation::ReadCommitted => "BEGIN ISOLATION LEVEL READ COMMITTED",
            Isolation::RepeatableRead => "BEGIN ISOLATION LEVEL REPEATABLE READ",
            Isolation::Serializable => "BEGIN ISOLATION LEVEL SERIALIZABLE",
        })
    }

    /// It needs none: after an error, the transaction refuses every statement.
    fn guard(_: &mut Link<Self>) -> sqlx::Result<()> {
        Ok(())
    }
}

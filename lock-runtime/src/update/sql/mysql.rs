//! Updates on MySQL and MariaDB.

use std::hash::Hash;

use futures_util::FutureExt;
use sqlx::error::DatabaseError;
use sqlx::mysql::{MySqlConnectOptions, MySqlDatabaseError};
use sqlx::{MySql, SqlStr};

use super::control::Control;
use super::database::{Class, Rules, SqlDatabase};
use super::link::{Health, Link};
use crate::store::Dialect;
use crate::update::request::Isolation;

const RECORD_CHANGED: u16 = 1020;
const NO_SUCH_TABLE: u16 = 1146;
const LOCK_WAIT_TIMEOUT: u16 = 1205;
const DEADLOCK: u16 = 1213;

impl SqlDatabase for MySql {}

impl Rules for MySql {
    const DIALECT: Dialect = Dialect::MySql;
    const QUOTE: &str = "`";
    const ROW_LOCK: Option<&str> = Some(" FOR UPDATE");
    const RAISE_FENCE: &str = "INSERT INTO lock_fences (lock_key, token) VALUES (?, ?) \
        ON DUPLICATE KEY UPDATE token = GREATEST(token, ?)";
    // A locking read starts no snapshot, which would predate the next key's fence.
    const READ_FENCE: Option<&str> =
        Some("SELECT token FROM lock_fences WHERE lock_key = ? FOR UPDATE");

    fn address(options: &MySqlConnectOptions) -> impl Hash {
        (
            options.get_host(),
            options.get_port(),
            options.get_socket(),
            options.get_database(),
        )
    }

    fn classify(error: &dyn DatabaseError) -> Class {
        match error.try_downcast_ref().map(MySqlDatabaseError::number) {
            Some(RECORD_CHANGED | LOCK_WAIT_TIMEOUT | DEADLOCK) => Class::Conflict,
            Some(NO_SUCH_TABLE) => Class::MissingTable,
            _ => Class::Other,
        }
    }

    fn proves_rollback(error: &dyn DatabaseError) -> bool {
        // No constraint is deferred, so any other error is the server's own trouble.
        Self::classify(error) == Class::Conflict
    }
}

impl Control for MySql {
    fn begin(
        link: &mut Link<Self>,
        isolation: Isolation,
        _: u32,
    ) -> impl Future<Output = sqlx::Result<()>> {
        link.begin_with(match isolation {
            Isolation::ReadCommitted => "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; BEGIN",
            Isolation::RepeatableRead => "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; BEGIN",
            Isolation::Serializable => "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; BEGIN",
        })
    }

    /// On an idle connection, one poll sends a statement, and the driver reads its answer before
    /// it sends the next. Were it not sent, the missing savepoint would stop the commit.
    fn guard(link: &mut Link<Self>) -> sqlx::Result<()> {
        const GUARD: &str =
            "SET @lock_autocommit = @@autocommit, autocommit = 0; SAVEPOINT lock_guard";
        if link.health != Health::Sound {
            link.was_exposed = true;
            return Ok(());
        }
        link.changes.guard = true;
        link.changes.setting = Some(SqlStr::from_static("SET autocommit = @lock_autocommit"));
        link.execute(GUARD).now_or_never().transpose().map(drop)
    }
}

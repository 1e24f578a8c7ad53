//! SQLite: each transaction is one [script], which sqlx's worker thread runs from start to end.
//!
//! The file has one writer at a time, so tokens are always drawn in order. Commits are not synced
//! to the disk, because a power cut that undoes one also ends every holder. Two things must survive
//! a power cut: a minimum hold is synced, and tokens rise because they follow the wall clock.

mod clock;
mod file;
mod script;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use sqlx::error::DatabaseError;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqliteSynchronous};
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, SqliteConnection};

use self::clock::{Boot, wall_clock};
use self::file::{DatabaseFile, FileLock};
use self::script::UNSYNCED;
use super::database::{Database, LeaseRow, SqlError, SqlErrorKind, table_name};
use super::loss::RecoveryPause;
use super::store::start;
use super::transaction::{LeaseTransaction, Written};
use crate::store::schema::Tables;
use crate::store::{Client, Dialect, Store, StoreError, StoreUrl, async_trait};

struct Sqlite {
    options: SqliteConnectOptions,
    tables: Tables,
    boot: Option<Boot>,
    file: DatabaseFile,
    _file_lock: FileLock,
}

pub(crate) async fn open(mut url: StoreUrl, client: Client) -> Result<Arc<dyn Store>, StoreError> {
    let tables = Tables::new(Dialect::Sqlite, &table_name(&mut url))?;
    let create = url.take_parsed("mode", "rwc or rw", |mode| match mode {
        "rwc" => Some(true),
        "rw" => Some(false),
        _ => None,
    })?;
    let loss = RecoveryPause::take(&mut url, &client)?;
    url.finish()?;
    let path = absolute_path(&url.path)?;
    let options = SqliteConnectOptions::new()
        .filename(&path)
        .disable_statement_logging();
    touch(&options.clone().create_if_missing(create.unwrap_or(true))).await?;
    let (file, lock) = DatabaseFile::join(&path).await?;
    tokio::spawn(file.clone().watch(client.clone()));
    let options = options
        .journal_mode(SqliteJournalMode::Wal)
        .synchronous(SqliteSynchronous::Normal)
        // SQLite's own waits grow to 100 ms, and do not cover the switch to WAL. The pool retries.
        .busy_timeout(Duration::ZERO)
        // Room for all of a transaction's rows, so that the worker commits without waiting for us.
        .row_buffer_size(4096);
    let boot = Boot::current(lock.session);
    start(
        Sqlite {
            options,
            tables,
            boot,
            file,
            _file_lock: lock,
        },
        loss,
        client,
    )
    .await
}

/// Opens the file and closes it again, which creates it if the options allow.
///
/// SQLite has to do this: closing a descriptor of our own would drop all the locks that SQLite
/// holds on the file in this process.
async fn touch(options: &SqliteConnectOptions) -> Result<(), SqlError> {
    let opened = async { options.connect().await?.close().await };
    opened.await.map_err(|error| {
        let mut error = SqlError::of::<Sqlite>(error);
        error.message += &format!(": {:?}", options.get_filename());
        error
    })
}

/// The path, fixed now in case the process changes its directory.
fn absolute_path(path: &str) -> Result<PathBuf, StoreError> {
    if path.is_empty() || path == ":memory:" {
        return Err(StoreError::misconfigured(
            "the URL needs a file, as in sqlite://locks.db; for locks within one process, \
             use memory://",
        ));
    }
    std::path::absolute(path).map_err(StoreError::misconfigured)
}

#[async_trait]
impl Database for Sqlite {
    type Connection = SqliteConnection;

    // A second one could only wait for the first one's lock on the file.
    const CONNECTIONS: usize = 1;

    fn tables(&self) -> &Tables {
        &self.tables
    }

    fn now(&self) -> String {
        self.time(&wall_clock().to_string(), &self.uptime().to_string())
    }

    fn counter(&self) -> String {
        let tokens = &self.tables.tokens;
        format!("coalesce((SELECT counter FROM {tokens} WHERE slot = 0), 0)")
    }

    fn classify(error: &dyn DatabaseError) -> SqlErrorKind {
        let code = error.code().and_then(|code| code.parse::<u32>().ok());
        match code.map(|code| code & 0xff) {
            // BUSY, LOCKED, PROTOCOL
            Some(5 | 6 | 15) => SqlErrorKind::Conflict,
            // NOMEM, IOERR, FULL
            Some(7 | 10 | 13) => SqlErrorKind::Unavailable,
            _ if error.message().starts_with("no such table") => SqlErrorKind::MissingTable,
            _ => SqlErrorKind::Refused,
        }
    }

    async fn connect(&self) -> sqlx::Result<SqliteConnection> {
        self.file.verify()?;
        self.options.connect().await
    }

    async fn close(connection: SqliteConnection) -> sqlx::Result<()> {
        connection.close().await
    }

    async fn query(
        &self,
        connection: &mut SqliteConnection,
        sql: &str,
    ) -> sqlx::Result<Vec<LeaseRow>> {
        let rows = sqlx::raw_sql(AssertSqlSafe(sql))
            .fetch_all(connection)
            .await;
        self.file.verify()?;
        rows?.iter().map(LeaseRow::read).collect()
    }

    async fn check(&self, connection: &mut SqliteConnection) -> sqlx::Result<()> {
        let Tables { leases, tokens, .. } = &self.tables;
        let sql = format!("SELECT 1 FROM {leases}, {tokens} LIMIT 0");
        self.query(connection, &sql).await?;
        self.follow_wall_clock(connection).await
    }

    async fn write(
        &self,
        connection: &mut SqliteConnection,
        transaction: &LeaseTransaction,
    ) -> sqlx::Result<Written> {
        let written = self.send(connection, transaction).await;
        self.file.verify().and(written)
    }

    async fn roll_back(&self, connection: &mut SqliteConnection) -> sqlx::Result<()> {
        // Only the start of a transaction can find the file busy, so there is nothing to roll back.
        // But the script may have switched syncing on before that.
        self.query(connection, UNSYNCED).await.map(drop)
    }
}

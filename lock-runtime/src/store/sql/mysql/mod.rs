//! MySQL and MariaDB: each transaction is one [script].

mod check;
mod options;
mod script;
mod send;

use std::sync::Arc;

use sqlx::error::DatabaseError;
use sqlx::mysql::{MySqlConnectOptions, MySqlDatabaseError};
use sqlx::{AssertSqlSafe, Connection, MySqlConnection};

pub(super) use self::options::MySqlOptions;
use super::database::{Database, LeaseRow, SqlErrorKind, table_name};
use super::loss::RecoveryPause;
use super::pool::IDLE_LIMIT;
use super::server::{CONNECTIONS, read_only};
use super::store::start;
use super::transaction::{LeaseTransaction, Written};
use crate::store::schema::Tables;
use crate::store::{Client, Dialect, Store, StoreError, StoreUrl, async_trait};

/// A condition. Depending on the version, `read_only` is a number or a word.
const WRITABLE: &str = "CONCAT(@@global.read_only) IN ('0', 'OFF')";

/// For how many seconds the server keeps a silent connection that has no transaction.
const IDLE_SECONDS: u64 = IDLE_LIMIT.as_secs() + 5;

struct MySql {
    options: MySqlOptions,
    tables: Tables,
}

pub(crate) async fn open(mut url: StoreUrl, client: Client) -> Result<Arc<dyn Store>, StoreError> {
    let tables = Tables::new(Dialect::MySql, &table_name(&mut url))?;
    let loss = RecoveryPause::take(&mut url, &client)?;
    let options = MySqlOptions::parse(url)?;
    start(MySql { options, tables }, loss, client).await
}

async fn connect(
    options: &MySqlOptions,
    server: &MySqlConnectOptions,
) -> sqlx::Result<MySqlConnection> {
    let mut connection = options.reach(server).await?;
    // `net_write_timeout` frees the rows of a client that froze with a large answer unread.
    let session = format!(
        "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED;
         SET SESSION autocommit = 1, completion_type = 0, sql_select_limit = 18446744073709551615,
             sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION', innodb_lock_wait_timeout = 1,
             net_write_timeout = 2, wait_timeout = {IDLE_SECONDS};
         SELECT 1 FROM DUAL WHERE {WRITABLE}"
    );
    let session = sqlx::raw_sql(AssertSqlSafe(session));
    if session.fetch_all(&mut connection).await?.is_empty() {
        return Err(read_only());
    }
    Ok(connection)
}

#[async_trait]
impl Database for MySql {
    type Connection = MySqlConnection;

    const CONNECTIONS: usize = CONNECTIONS;
    const CLEANS_UP_WITHOUT_WAITING: bool = false;

    fn tables(&self) -> &Tables {
        &self.tables
    }

    fn now(&self) -> String {
        "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))".to_owned()
    }

    fn counter(&self) -> String {
        let tokens = &self.tables.tokens;
        format!("(SELECT CAST(COALESCE(SUM(counter), 0) AS SIGNED) FROM {tokens})")
    }

    fn classify(error: &dyn DatabaseError) -> SqlErrorKind {
        let state = error.code().unwrap_or_default();
        match (number(error), state.get(..2)) {
            (Some(1020 | 1213), _) => SqlErrorKind::Conflict,
            (Some(1205), _) => SqlErrorKind::Blocked,
            (Some(1146), _) => SqlErrorKind::MissingTable,
            // Limits on connections. They pass, but have the same SQLSTATE class as missing rights.
            (Some(1203 | 1226), _) => SqlErrorKind::Unavailable,
            // A host that may not connect, a locked account, and a login without TLS.
            (Some(1130 | 3118 | 4151 | 3159), _) => SqlErrorKind::Refused,
            (_, Some("22" | "23" | "28" | "3D" | "42")) => SqlErrorKind::Refused,
            _ => SqlErrorKind::Unavailable,
        }
    }

    async fn connect(&self) -> sqlx::Result<MySqlConnection> {
        let options = &self.options;
        options
            .servers
            .connect(|server| connect(options, server))
            .await
    }

    async fn close(connection: MySqlConnection) -> sqlx::Result<()> {
        connection.close().await
    }

    async fn query(
        &self,
        connection: &mut MySqlConnection,
        sql: &str,
    ) -> sqlx::Result<Vec<LeaseRow>> {
        let statements = sqlx::raw_sql(AssertSqlSafe(sql));
        let rows = statements.fetch_all(connection).await?;
        rows.iter().map(LeaseRow::read).collect()
    }

    async fn check(&self, connection: &mut MySqlConnection) -> sqlx::Result<()> {
        check::refuse_unsafe(connection, &self.tables).await
    }

    async fn write(
        &self,
        connection: &mut MySqlConnection,
        transaction: &LeaseTransaction,
    ) -> sqlx::Result<Written> {
        self.send(connection, transaction).await
    }

    async fn roll_back(&self, connection: &mut MySqlConnection) -> sqlx::Result<()> {
        let sql = format!("ROLLBACK; SET wait_timeout = {IDLE_SECONDS}");
        self.query(connection, &sql).await.map(drop)
    }
}

fn has_number(error: &sqlx::Error, wanted: u16) -> bool {
    error.as_database_error().and_then(number) == Some(wanted)
}

fn number(error: &dyn DatabaseError) -> Option<u16> {
    error.try_downcast_ref().map(MySqlDatabaseError::number)
}

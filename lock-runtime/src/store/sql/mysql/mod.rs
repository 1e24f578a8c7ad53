//! MySQL and MariaDB: a round is one [script].

mod check;
mod script;
mod send;

use std::sync::Arc;

use sqlx::error::DatabaseError;
use sqlx::mysql::{MySqlConnectOptions, MySqlDatabaseError, MySqlSslMode};
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, MySqlConnection};

use super::database::{Database, Fault, Row, table_name};
use super::pool::IDLE_LIMIT;
use super::round::{Round, Written};
use super::server::{CONNECTIONS, Servers, Tls, TlsMode, read_only};
use super::store::start;
use crate::store::schema::Tables;
use crate::store::{Client, Dialect, Store, StoreError, StoreUrl, async_trait};

/// The flag may read as a number or as a word.
const WRITABLE: &str = "CONCAT(@@global.read_only) IN ('0', 'OFF')";

/// For how many seconds the server keeps a silent connection that has no transaction.
const REST: u64 = IDLE_LIMIT.as_secs() + 5;

struct MySql {
    servers: Servers<MySqlConnectOptions>,
    tables: Tables,
}

pub(crate) async fn open(mut url: StoreUrl, client: Client) -> Result<Arc<dyn Store>, StoreError> {
    let tables = Tables::new(Dialect::MySql, &table_name(&mut url))?;
    let tls = Tls::take(&mut url)?;
    let base = secured(MySqlConnectOptions::new(), &tls).disable_statement_logging();
    // These suit the application's queries. Ours send only bytes and numbers, and prepare nothing.
    for name in [
        "charset",
        "collation",
        "timezone",
        "time-zone",
        "statement-cache-capacity",
    ] {
        url.take(name);
    }
    let servers = Servers::take(&mut url, |url, host, port| {
        let mut options = match host {
            Some(socket) if socket.starts_with('/') => base.clone().socket(socket),
            Some(host) => base.clone().host(host),
            None => base.clone(),
        };
        if let Some(port) = port {
            options = options.port(port);
        }
        if let Some(user) = &url.user {
            options = options.username(user);
        }
        if let Some(password) = &url.password {
            options = options.password(password);
        }
        if !url.path.is_empty() {
            options = options.database(&url.path);
        }
        Ok(options)
    })?;
    url.finish()?;
    start(MySql { servers, tables }, client).await
}

fn secured(mut options: MySqlConnectOptions, tls: &Tls) -> MySqlConnectOptions {
    if let Some(ca) = &tls.ca {
        options = options.ssl_ca(ca);
    }
    if let Some(certificate) = &tls.certificate {
        options = options.ssl_client_cert(certificate);
    }
    if let Some(key) = &tls.key {
        options = options.ssl_client_key(key);
    }
    options.ssl_mode(match tls.mode {
        Some(TlsMode::Disable) => MySqlSslMode::Disabled,
        Some(TlsMode::Prefer) | None => MySqlSslMode::Preferred,
        Some(TlsMode::Require) => MySqlSslMode::Required,
        Some(TlsMode::VerifyCa) => MySqlSslMode::VerifyCa,
        Some(TlsMode::VerifyFull) => MySqlSslMode::VerifyIdentity,
    })
}

async fn connect(options: &MySqlConnectOptions) -> sqlx::Result<MySqlConnection> {
    let mut connection = options.connect().await?;
    // `net_write_timeout` frees the rows of a client that froze with a large answer unread.
    let session = format!(
        "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED;
         SET SESSION autocommit = 1, completion_type = 0, sql_select_limit = 18446744073709551615,
             sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION', innodb_lock_wait_timeout = 1,
             net_write_timeout = 2, wait_timeout = {REST};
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
    type Link = MySqlConnection;

    const CONNECTIONS: usize = CONNECTIONS;
    const TIDIES_WITHOUT_WAITING: bool = false;
    const NOW: &str = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))";

    fn tables(&self) -> &Tables {
        &self.tables
    }

    fn classify(error: &dyn DatabaseError) -> Fault {
        let state = error.code().unwrap_or_default();
        match (number(error), state.get(..2)) {
            (Some(1020 | 1213), _) => Fault::Conflict,
            (Some(1205), _) => Fault::Blocked,
            (Some(1146), _) => Fault::MissingTable,
            // Limits on connections, which share their class with missing rights.
            (Some(1203 | 1226), _) => Fault::Unavailable,
            // A host that may not connect, a locked account, and a login without TLS.
            (Some(1130 | 3118 | 4151 | 3159), _) => Fault::Refused,
            (_, Some("22" | "23" | "28" | "3D" | "42")) => Fault::Refused,
            _ => Fault::Unavailable,
        }
    }

    async fn connect(&self) -> sqlx::Result<MySqlConnection> {
        self.servers.connect(connect).await
    }

    async fn close(link: MySqlConnection) -> sqlx::Result<()> {
        link.close().await
    }

    async fn query(&self, link: &mut MySqlConnection, sql: &str) -> sqlx::Result<Vec<Row>> {
        let statements = sqlx::raw_sql(AssertSqlSafe(sql));
        let rows = statements.fetch_all(link).await?;
        rows.iter().map(Row::read).collect()
    }

    async fn check(&self, link: &mut MySqlConnection) -> sqlx::Result<()> {
        check::refuse_unsafe(link, &self.tables).await
    }

    async fn write(&self, link: &mut MySqlConnection, round: &Round) -> sqlx::Result<Written> {
        self.send(link, round).await
    }

    async fn roll_back(&self, link: &mut MySqlConnection) -> sqlx::Result<()> {
        let sql = format!("ROLLBACK; SET wait_timeout = {REST}");
        self.query(link, &sql).await.map(drop)
    }
}

fn has_number(error: &sqlx::Error, wanted: u16) -> bool {
    error.as_database_error().and_then(number) == Some(wanted)
}

fn number(error: &dyn DatabaseError) -> Option<u16> {
    error.try_downcast_ref().map(MySqlDatabaseError::number)
}

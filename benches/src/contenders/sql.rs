//! The SQL peers: advisory locks, and a lease table with one statement each way.

use std::str::FromStr;
use std::time::Instant;

use anyhow::{Result, bail};
use async_trait::async_trait;
use sqlx::mysql::MySqlDatabaseError;
use sqlx::pool::PoolOptions;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqliteSynchronous};
use sqlx::{AssertSqlSafe, Database, MySqlPool, PgPool, Row, SqlitePool};

use super::{Client, LEASE, pause_before_retry};
use crate::load::{Load, Work};
use crate::sites::{Site, Store};

const MOST_CONNECTIONS: usize = 16;
const MYSQL_DEADLOCK: u16 = 1213;

pub enum Db {
    Postgres(PgPool),
    MySql(MySqlPool),
    Sqlite(SqlitePool),
}

/// Evaluates the same code for whichever database it is.
macro_rules! on_pool {
    ($db:expr, $pool:ident => $code:expr) => {
        match $db {
            Db::Postgres($pool) => $code,
            Db::MySql($pool) => $code,
            Db::Sqlite($pool) => $code,
        }
    };
}
pub(super) use on_pool;

impl Db {
    /// One client's pool. On SQLite it is as durable as our store.
    pub async fn connect(site: &Site, callers: usize) -> Result<Self> {
        Self::connect_with(site, callers, SqliteSynchronous::Normal).await
    }

    /// One client's pool, without the ping before each use.
    pub async fn connect_with(
        site: &Site,
        callers: usize,
        sync: SqliteSynchronous,
    ) -> Result<Self> {
        fn options<DB: Database>(size: u32) -> PoolOptions<DB> {
            let options = PoolOptions::new().max_connections(size);
            options
                .acquire_timeout(LEASE * 4)
                .test_before_acquire(false)
        }
        let size = u32::try_from(callers.min(MOST_CONNECTIONS))?;
        Ok(match site.store {
            Store::Postgres => Self::Postgres(options(size).connect(&site.url).await?),
            Store::Mysql => Self::MySql(options(size).connect(&site.url).await?),
            Store::Sqlite => {
                // More connections would only sleep on the one write lock.
                let file = SqliteConnectOptions::from_str(&site.url)?
                    .create_if_missing(true)
                    .journal_mode(SqliteJournalMode::Wal)
                    .synchronous(sync)
                    .busy_timeout(LEASE);
                Self::Sqlite(options(1).connect_with(file).await?)
            }
            store => bail!("{store} is not a SQL database"),
        })
    }

    pub async fn run(&self, statement: String) -> Result<()> {
        on_pool!(self, pool => {
            sqlx::raw_sql(AssertSqlSafe(statement)).execute(pool).await?;
        });
        Ok(())
    }

    pub async fn number(&self, query: String) -> Result<usize> {
        let query = AssertSqlSafe(query);
        let number: i64 =
            on_pool!(self, pool => sqlx::raw_sql(query).fetch_one(pool).await?.try_get(0)?);
        Ok(number.try_into()?)
    }

    pub async fn sum(&self, column: &str, rows: &str) -> Result<usize> {
        let integer = self.pick("bigint", "signed");
        let sum = format!("SELECT CAST(coalesce(sum({column}), 0) AS {integer}) FROM {rows}");
        self.number(sum).await
    }

    /// Chooses between the SQL that Postgres and SQLite share, and MySQL's.
    pub fn pick(&self, usual: &'static str, mysql: &'static str) -> &'static str {
        if matches!(self, Self::MySql(_)) {
            mysql
        } else {
            usual
        }
    }
}

pub async fn count_rows(site: &Site, table: &str) -> Result<usize> {
    let db = Db::connect(site, 1).await?;
    db.number(format!("SELECT count(*) FROM {table}")).await
}

struct Advisory(PgPool);

pub async fn advisory(site: &Site, load: Load) -> Result<Box<dyn Client>> {
    // All clients together stay within the server's connections.
    match Db::connect(site, load.callers.min(128 / load.clients)).await? {
        Db::Postgres(pool) => Ok(Box::new(Advisory(pool))),
        _ => bail!("only Postgres has advisory locks"),
    }
}

#[async_trait]
impl Client for Advisory {
    async fn call(&self, work: Work<'_>) -> Result<Option<Instant>> {
        let mut connection = self.0.acquire().await?;
        let lock = sqlx::query("SELECT pg_advisory_lock(hashtextextended($1, 0))");
        lock.bind(&work.key.name).execute(&mut *connection).await?;
        let began = work.run().await;
        let unlock = sqlx::query("SELECT pg_advisory_unlock(hashtextextended($1, 0))");
        unlock
            .bind(&work.key.name)
            .execute(&mut *connection)
            .await?;
        Ok(Some(began))
    }
}

struct LeaseTable(Db);

pub async fn lease_table(site: &Site, load: Load) -> Result<Box<dyn Client>> {
    let db = Db::connect(site, load.callers).await?;
    let (name, time, layout) = match db {
        Db::Postgres(_) => ("text", "timestamptz", ""),
        Db::MySql(_) => ("varbinary(1024)", "datetime(3)", ""),
        Db::Sqlite(_) => ("text", "integer", "WITHOUT ROWID"),
    };
    let columns = format!("name {name} PRIMARY KEY, owner bigint, expires {time}");
    db.run(format!(
        "CREATE TABLE IF NOT EXISTS peer_leases ({columns}) {layout}"
    ))
    .await?;
    Ok(Box::new(LeaseTable(db)))
}

impl LeaseTable {
    async fn try_lock(&self, name: &str, owner: i64) -> sqlx::Result<bool> {
        const POSTGRES: &str = "INSERT INTO peer_leases VALUES ($1, $2, now() + interval '30 s') \
            ON CONFLICT (name) DO UPDATE SET owner = excluded.owner, expires = excluded.expires \
            WHERE peer_leases.expires < now()";
        const SQLITE: &str = "INSERT INTO peer_leases VALUES ($1, $2, unixepoch() + 30) \
            ON CONFLICT (name) DO UPDATE SET owner = excluded.owner, expires = excluded.expires \
            WHERE peer_leases.expires < unixepoch()";
        // A losing upsert counts as a matched row, so it reports the holder as the last insert id.
        const MYSQL: &str = "INSERT INTO peer_leases VALUES (?, ?, now(3) + INTERVAL 30 SECOND) \
            ON DUPLICATE KEY UPDATE \
            owner = IF(expires < now(3), VALUES(owner), last_insert_id(owner)), \
            expires = IF(expires < now(3), VALUES(expires), expires)";
        macro_rules! run {
            ($statement:expr, $pool:expr) => {
                sqlx::query($statement)
                    .bind(name)
                    .bind(owner)
                    .execute($pool)
                    .await?
            };
        }
        Ok(match &self.0 {
            Db::Postgres(pool) => run!(POSTGRES, pool).rows_affected() == 1,
            Db::Sqlite(pool) => run!(SQLITE, pool).rows_affected() == 1,
            Db::MySql(pool) => run!(MYSQL, pool).last_insert_id() == 0,
        })
    }

    async fn unlock(&self, name: &str, owner: i64) -> sqlx::Result<bool> {
        let delete = self.0.pick(
            "DELETE FROM peer_leases WHERE name = $1 AND owner = $2",
            "DELETE FROM peer_leases WHERE name = ? AND owner = ?",
        );
        on_pool!(&self.0, pool => {
            sqlx::query(delete).bind(name).bind(owner).execute(pool).await?;
        });
        Ok(true)
    }
}

/// A statement that lost a deadlock did nothing, and can be tried again.
fn done(result: sqlx::Result<bool>) -> sqlx::Result<bool> {
    let refusal = result
        .as_ref()
        .err()
        .and_then(sqlx::Error::as_database_error);
    match refusal.and_then(|error| error.try_downcast_ref::<MySqlDatabaseError>()) {
        Some(error) if error.number() == MYSQL_DEADLOCK => Ok(false),
        _ => result,
    }
}

#[async_trait]
impl Client for LeaseTable {
    async fn call(&self, work: Work<'_>) -> Result<Option<Instant>> {
        let (name, owner) = (&work.key.name, fastrand::i64(1..));
        while !done(self.try_lock(name, owner).await)? {
            pause_before_retry().await;
        }
        let began = work.run().await;
        while !done(self.unlock(name, owner).await)? {}
        Ok(Some(began))
    }
}

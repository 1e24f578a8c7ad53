//! Postgres: a round is one statement.
//!
//! A connection that has a server session to itself keeps its settings, prepares its statements
//! and can listen. One that goes through a pooler such as PgBouncer may get another session for
//! each transaction, so it sends the settings and the values with every statement, and polls.

mod check;
mod listener;
mod options;
mod statement;
mod tokens;

use std::sync::Arc;

use sqlx::error::DatabaseError;
use sqlx::postgres::{PgConnectOptions, PgRow};
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, PgConnection, PgExecutor, Row as _};

use self::listener::Listener;
use self::options::Options;
use self::statement::{FETCH_ANSWER, Statement, read_answer};
use super::database::{Database, Fault, Row};
use super::round::{Round, Stakes, Written};
use super::server::{CONNECTIONS, read_only};
use super::store::start;
use crate::store::schema::Tables;
use crate::store::{Client, Store, StoreError, StoreUrl, Wakeup, async_trait};

/// The table swings between empty and huge, so its statistics would only mislead the planner.
/// `tcp_user_timeout` frees the rows of a client whose link dies under an answer.
/// sqlx would log the server's notices on the I/O thread.
const SETTINGS: [&str; 6] = [
    "client_min_messages = error",
    "lock_timeout = 200",
    "enable_seqscan = off",
    "jit = off",
    "plan_cache_mode = force_generic_plan",
    "tcp_user_timeout = 5000",
];

struct Postgres {
    options: Arc<Options>,
    listener: Arc<Listener>,
}

struct Link {
    connection: PgConnection,
    session: Session,
}

/// Whether a connection's server session is its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Session {
    Own,
    Pooled,
}

pub(crate) async fn open(url: StoreUrl, client: Client) -> Result<Arc<dyn Store>, StoreError> {
    let options = Arc::new(Options::parse(url)?);
    let listener = Listener::start(options.clone(), client.clone());
    start(Postgres { options, listener }, client).await
}

/// Refuses a standby, and finds out whether a pooler is in between.
///
/// sqlx names these three settings when it logs in. A pooler has logged in by itself, and passes
/// them on with `SET`.
async fn examine(connection: impl PgExecutor<'_>, options: &Options) -> sqlx::Result<Session> {
    let sql = "SELECT pg_is_in_recovery(), count(*) = 3 FROM pg_settings
               WHERE name IN ('client_encoding', 'DateStyle', 'TimeZone') AND source = 'client'";
    let row = connection.fetch_one(sqlx::raw_sql(sql)).await?;
    match (row.try_get(0)?, row.try_get(1)?) {
        (true, _) => Err(read_only()),
        (false, true) if !options.pooled => Ok(Session::Own),
        (false, _) => Ok(Session::Pooled),
    }
}

fn first_text(rows: &[PgRow]) -> Option<&str> {
    rows.iter().find_map(|row| row.try_get(0).ok())
}

impl Postgres {
    /// Like [`Database::NOW`], but read anew each time it is evaluated.
    const CLOCK: &str = "(date_part('epoch', clock_timestamp()) * 1e6)::bigint";

    async fn link(&self, server: &PgConnectOptions) -> sqlx::Result<Link> {
        let mut connection = server.connect().await?;
        let session = examine(&mut connection, &self.options).await?;
        if session == Session::Own {
            let settings = SETTINGS.map(|setting| format!("SET {setting};")).concat();
            let sql = format!("{settings} SET default_transaction_isolation = 'read committed'");
            let settings = sqlx::raw_sql(AssertSqlSafe(sql));
            settings.execute(&mut connection).await?;
        }
        Ok(Link {
            connection,
            session,
        })
    }
}

impl Session {
    /// What each transaction has to start with.
    fn preamble(self) -> String {
        match self {
            Self::Own => String::new(),
            Self::Pooled => {
                let settings = SETTINGS.map(|setting| format!("SET LOCAL {setting};"));
                "SET TRANSACTION ISOLATION LEVEL READ COMMITTED;".to_owned() + &settings.concat()
            }
        }
    }
}

impl Link {
    /// Sends statements as text, which makes them one transaction.
    async fn send(&mut self, sql: &str) -> sqlx::Result<Vec<PgRow>> {
        let statements = sqlx::raw_sql(AssertSqlSafe(self.session.preamble() + sql));
        statements.fetch_all(&mut self.connection).await
    }
}

#[async_trait]
impl Database for Postgres {
    type Link = Link;

    const CONNECTIONS: usize = CONNECTIONS;
    const WAKES: bool = true;
    const NOW: &str = "(SELECT (date_part('epoch', clock_timestamp()) * 1e6)::bigint)";

    fn tables(&self) -> &Tables {
        &self.options.tables
    }

    fn bytes(bytes: &[u8]) -> String {
        format!(r"E'\\x{}'::bytea", hex::encode(bytes))
    }

    fn classify(error: &dyn DatabaseError) -> Fault {
        let state = error.code().unwrap_or_default();
        match (&*state, state.get(..2)) {
            // The last three are how `IF NOT EXISTS` loses a race.
            ("40001" | "40P01" | "23505" | "42P07" | "42710", _) => Fault::Conflict,
            // This is how a `REVOKE` loses one.
            ("XX000", _) if error.message().starts_with("tuple concurrently") => Fault::Conflict,
            ("55P03", _) => Fault::Blocked,
            ("42P01" | "3F000", _) => Fault::MissingTable,
            (_, Some("0A" | "22" | "23" | "28" | "3D" | "42")) => Fault::Refused,
            _ => Fault::Unavailable,
        }
    }

    async fn connect(&self) -> sqlx::Result<Link> {
        let servers = &self.options.servers;
        servers.connect(|server| self.link(server)).await
    }

    async fn close(link: Link) -> sqlx::Result<()> {
        link.connection.close().await
    }

    async fn query(&self, link: &mut Link, sql: &str) -> sqlx::Result<Vec<Row>> {
        link.send(sql).await?.iter().map(Row::read).collect()
    }

    async fn check(&self, link: &mut Link) -> sqlx::Result<()> {
        check::refuse_unsafe(link, self.tables()).await
    }

    async fn secure(&self, link: &mut Link) -> sqlx::Result<()> {
        check::secure(link, self.tables()).await
    }

    async fn write(&self, link: &mut Link, round: &Round) -> sqlx::Result<Written> {
        let Statement { sql, values } = Statement::new(self.tables(), round, link.session)?;
        let mut rows = match values {
            Some(values) => {
                let statement = sqlx::query_with(AssertSqlSafe(sql), values);
                statement.fetch_all(&mut link.connection).await?
            }
            // The session is ours only until this script ends. `BEGIN` takes in what precedes it,
            // and comes late so that an error leaves no transaction to end.
            None => {
                let mut script = format!("{sql}; BEGIN; COMMIT; {FETCH_ANSWER}");
                if round.stakes >= Stakes::Grant {
                    let sequence = &self.tables().tokens;
                    let raise = tokens::raise_in_transaction(sequence, round.appends.len());
                    script = raise + &link.session.preamble() + &script;
                }
                link.send(&script).await?
            }
        };
        if first_text(&rows).is_none() {
            rows = link.send(FETCH_ANSWER).await?;
        }
        let written = first_text(&rows).and_then(read_answer);
        written.ok_or_else(|| sqlx::Error::Protocol("the statement's answer is garbled".into()))
    }

    async fn roll_back(&self, link: &mut Link) -> sqlx::Result<()> {
        // The wait for the sequence's lock can time out just as the lock is granted.
        if link.session == Session::Own {
            link.send("SELECT pg_advisory_unlock_all()").await?;
        }
        Ok(())
    }

    fn wakeup(&self) -> Wakeup {
        self.listener.wakeup()
    }

    fn expect_wakeups(&self) {
        self.listener.want();
    }
}

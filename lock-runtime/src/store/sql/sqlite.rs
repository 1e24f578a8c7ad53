//! SQLite: a round is one script, which sqlx's worker thread runs from `BEGIN` to `COMMIT`.
//!
//! The file has one writer at a time, so a token is always drawn in order. Commits are not synced
//! to the disk, because a power cut that undoes one also ends every holder. What has to outlive
//! that does: a minimum hold is synced, and the token counter keeps up with the clock.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use sqlx::error::DatabaseError;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqliteSynchronous};
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, Row as _, SqliteConnection};

use super::database::{Database, Fault, Row, list, table_name};
use super::journal::micros;
use super::round::{Append, Appended, Delete, Round, Stakes, Written};
use super::store::start;
use crate::store::schema::Tables;
use crate::store::{Client, Dialect, Store, StoreError, StoreUrl, async_trait};

struct Sqlite {
    options: SqliteConnectOptions,
    tables: Tables,
}

pub(crate) async fn open(mut url: StoreUrl, client: Client) -> Result<Arc<dyn Store>, StoreError> {
    let tables = Tables::new(Dialect::Sqlite, &table_name(&mut url))?;
    let create = url.take_parsed("mode", "rwc or rw", |mode| match mode {
        "rwc" => Some(true),
        "rw" => Some(false),
        _ => None,
    })?;
    url.finish()?;
    let options = SqliteConnectOptions::new()
        .filename(file(&url.path)?)
        .create_if_missing(create.unwrap_or(true))
        .journal_mode(SqliteJournalMode::Wal)
        .synchronous(SqliteSynchronous::Normal)
        // SQLite's own waits grow to 100 ms, and do not cover the switch to WAL. The pool retries.
        .busy_timeout(Duration::ZERO)
        // Room for a whole round's rows, so that the worker never waits for us before it commits.
        .row_buffer_size(4096)
        .disable_statement_logging();
    start(Sqlite { options, tables }, client).await
}

/// The path, fixed now in case the process changes its directory.
fn file(path: &str) -> Result<PathBuf, StoreError> {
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
    type Link = SqliteConnection;

    // A second one could only wait for the first one's lock on the file.
    const CONNECTIONS: usize = 1;
    const NOW: &str = "CAST(unixepoch('subsec') * 1000000 AS INTEGER)";

    fn tables(&self) -> &Tables {
        &self.tables
    }

    fn classify(error: &dyn DatabaseError) -> Fault {
        let code = error.code().and_then(|code| code.parse::<u32>().ok());
        match code.map(|code| code & 0xff) {
            // BUSY, LOCKED, PROTOCOL
            Some(5 | 6 | 15) => Fault::Conflict,
            // NOMEM, IOERR, FULL
            Some(7 | 10 | 13) => Fault::Unavailable,
            _ if error.message().starts_with("no such table") => Fault::MissingTable,
            _ => Fault::Refused,
        }
    }

    async fn connect(&self) -> sqlx::Result<SqliteConnection> {
        self.options
            .connect()
            .await
            .map_err(|error| match error.as_database_error() {
                Some(cause) if Self::classify(cause) == Fault::Refused => {
                    let (cause, file) = (cause.message(), self.options.get_filename());
                    sqlx::Error::config(std::io::Error::other(format!("{cause}: {file:?}")))
                }
                _ => error,
            })
    }

    async fn close(link: SqliteConnection) -> sqlx::Result<()> {
        link.close().await
    }

    async fn query(&self, link: &mut SqliteConnection, sql: &str) -> sqlx::Result<Vec<Row>> {
        let rows = sqlx::raw_sql(AssertSqlSafe(sql)).fetch_all(link).await?;
        rows.iter().map(Row::read).collect()
    }

    async fn check(&self, link: &mut SqliteConnection) -> sqlx::Result<()> {
        let Tables { leases, tokens, .. } = &self.tables;
        let sql = format!("SELECT 1 FROM {leases}, {tokens} LIMIT 0");
        self.query(link, &sql).await.map(drop)
    }

    async fn write(&self, link: &mut SqliteConnection, round: &Round) -> sqlx::Result<Written> {
        // SQLite's clock is this machine's, cut to milliseconds.
        let now = micros(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        let script = sqlx::query(AssertSqlSafe(self.script(round))).bind(now);
        let mut written = Written::default();
        match Shape::of(round) {
            Shape::OneAppend(row) => {
                let script = script.bind(row.key.as_bytes()).bind(row.version);
                let script = script.bind(row.span).bind(&row.records);
                let found = script
                    .fetch_all(link)
                    .await?
                    .pop()
                    .ok_or(sqlx::Error::RowNotFound)?;
                written.note(row.version, Some(Appended::in_order(found.try_get(0)?)));
            }
            Shape::OneDelete(row) => {
                let script = script.bind(row.key.as_bytes()).bind(row.version);
                if script.execute(link).await?.rows_affected() == 1 {
                    written.note(row.version, None);
                }
            }
            Shape::Lists => {
                let [appends, deletes, folds] = lists(round);
                let script = script.bind(appends).bind(deletes).bind(folds);
                for row in script.fetch_all(link).await? {
                    let journal: Option<String> = row.try_get(1)?;
                    written.note(row.try_get(0)?, journal.map(Appended::in_order));
                }
            }
        }
        Ok(written)
    }

    async fn roll_back(&self, link: &mut SqliteConnection) -> sqlx::Result<()> {
        // Only the start of a transaction can find the file busy, but a script may have got as
        // far as asking for a synced commit.
        self.query(link, RELAX).await.map(drop)
    }
}

/// How a round's rows are passed. Lists, and `RETURNING` with them, take temporary tables, which
/// cost more than the write of one row.
enum Shape<'a> {
    OneAppend(&'a Append),
    OneDelete(&'a Delete),
    Lists,
}

impl<'a> Shape<'a> {
    fn of(round: &'a Round) -> Self {
        match (&round.appends[..], &round.deletes[..], &round.folds[..]) {
            ([], [row], []) => Self::OneDelete(row),
            _ => round.lone_append().map_or(Self::Lists, Self::OneAppend),
        }
    }
}

const RELAX: &str = "PRAGMA synchronous = NORMAL;";

impl Sqlite {
    /// The statements that the round needs. Their first parameter is the time.
    fn script(&self, round: &Round) -> String {
        let Tables { leases, tokens, .. } = &self.tables;
        let shape = Shape::of(round);
        if let Shape::OneDelete(_) = shape {
            return format!("DELETE FROM {leases} WHERE lock_key = ?2 AND version = ?3");
        }
        let mut statements = Vec::new();
        if round.stakes >= Stakes::Grant {
            statements.push(format!(
                "INSERT INTO {tokens} VALUES (0, ?1)
                 ON CONFLICT (slot) DO UPDATE SET counter = max(counter + 1, ?1);"
            ));
        }
        let append = |rows: &str| {
            format!(
                "INSERT INTO {leases} (lock_key, version, expires_at, journal)
                 SELECT name, version, ?1 + span,
                     '@' || coalesce((SELECT counter FROM {tokens} WHERE slot = 0), 1) || ' ' || ?1
                         || char(10) || records
                 FROM ({rows}) WHERE true
                 ON CONFLICT (lock_key) DO UPDATE SET version = excluded.version,
                     expires_at = max(expires_at, excluded.expires_at),
                     journal = journal || excluded.journal"
            )
        };
        match shape {
            Shape::OneAppend(_) => statements.extend([
                append("SELECT ?2 name, ?3 version, ?4 span, ?5 records"),
                format!("; SELECT journal FROM {leases} WHERE lock_key = ?2;"),
            ]),
            _ if round.appends.is_empty() => {}
            _ => statements.push(
                append(
                    "SELECT unhex(value ->> 0) name, value ->> 1 version, value ->> 2 span,
                         unhex(value ->> 3) records
                     FROM json_each(?2)",
                ) + " RETURNING version, journal;",
            ),
        }
        if !round.deletes.is_empty() {
            statements.push(format!(
                "DELETE FROM {leases}
                 WHERE lock_key IN (SELECT unhex(value ->> 0) FROM json_each(?3))
                     AND version IN (SELECT value ->> 1 FROM json_each(?3))
                 RETURNING version, NULL;"
            ));
        }
        if !round.folds.is_empty() {
            statements.push(format!(
                "WITH fold (name, seen, entries, ends) AS MATERIALIZED (
                     SELECT unhex(value ->> 0), CAST(unhex(value ->> 1) AS TEXT),
                         CAST(unhex(value ->> 2) AS TEXT), value ->> 3
                     FROM json_each(?4))
                 UPDATE {leases} SET expires_at = iif(journal = seen, ends, expires_at),
                     journal = entries || substr(journal, length(seen) + 1)
                 FROM fold WHERE lock_key = name AND substr(journal, 1, length(seen)) = seen;"
            ));
        }
        let script = match &statements[..] {
            [only] => only.clone(),
            all => format!("BEGIN IMMEDIATE; {} COMMIT;", all.concat()),
        };
        match round.stakes {
            Stakes::MinimumHold => format!("PRAGMA synchronous = FULL; {script} {RELAX}"),
            _ => script,
        }
    }
}

/// The appends, the deletes and the folds, as JSON arrays.
fn lists(round: &Round) -> [String; 3] {
    let hex = |text: &str| hex::encode(text);
    let appends = json(&round.appends, |row| {
        let (key, records) = (hex(&row.key), hex(&row.records));
        format!(r#"["{key}",{},{},"{records}"]"#, row.version, row.span)
    });
    let deletes = json(&round.deletes, |row| {
        format!(r#"["{}",{}]"#, hex(&row.key), row.version)
    });
    let folds = json(&round.folds, |row| {
        let (key, seen, entries) = (hex(&row.key), hex(&row.seen), hex(&row.entries));
        format!(r#"["{key}","{seen}","{entries}",{}]"#, row.expires_at)
    });
    [appends, deletes, folds]
}

fn json<T>(rows: &[T], write: impl Fn(&T) -> String) -> String {
    format!("[{}]", list(rows, write))
}

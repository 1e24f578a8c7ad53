//! Sending a round, and reading what became of its rows.

use futures_util::TryStreamExt;
use sqlx::{AssertSqlSafe, Either, Executor, MySqlConnection, Row as _};

use super::super::database::{Database, list};
use super::super::round::{Appended, Round, Written};
use super::super::server::read_only;
use super::script::bytes;
use super::{MySql, has_number};

/// What a read-only server makes of the null in a stamp.
const NULL_IN_COLUMN: u16 = 1048;

impl MySql {
    pub(super) async fn send(
        &self,
        link: &mut MySqlConnection,
        round: &Round,
    ) -> sqlx::Result<Written> {
        let (mut written, counts) = run(link, self.script(round)).await?;
        // The delete stands alone or before the script's last three statements,
        // and tells only how many rows it hit.
        let hits = match counts[..] {
            [hits] | [.., hits, _, _, _] => hits,
            _ => 0,
        };
        let mut kept = Vec::new();
        if !round.deletes.is_empty() && hits != round.deletes.len() as u64 {
            let leases = &self.tables.leases;
            let keys = list(&round.deletes, |row| bytes(&row.key));
            let sql = format!("SELECT lock_key, 0, '', 0 FROM {leases} WHERE lock_key IN ({keys})");
            kept = self.query(link, &sql).await?;
        }
        for delete in &round.deletes {
            if kept.iter().all(|row| row.key != delete.key.as_bytes()) {
                written.note(delete.version, None);
            }
        }
        Ok(written)
    }
}

/// Returns the appended rows, and how many rows each statement hit.
async fn run(link: &mut MySqlConnection, script: String) -> sqlx::Result<(Written, Vec<u64>)> {
    let script = sqlx::raw_sql(AssertSqlSafe(script));
    let results = link.fetch_many(script).try_collect::<Vec<_>>();
    let results = match results.await {
        Err(error) if has_number(&error, NULL_IN_COLUMN) => return Err(read_only()),
        results => results?,
    };
    let (mut written, mut counts) = (Written::default(), Vec::new());
    for result in results {
        match result {
            Either::Left(done) => counts.push(done.rows_affected()),
            Either::Right(row) if row.len() == 1 => return Err(read_only()),
            Either::Right(row) => {
                let journal = Appended::in_order(row.try_get_unchecked(1)?);
                written.note(row.try_get(0)?, Some(journal));
            }
        }
    }
    Ok((written, counts))
}

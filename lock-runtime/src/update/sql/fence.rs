//! The fence: for each lock key, the highest token that has committed on this database.
//!
//! An attempt raises the key's row to its own token before it reads anything, and keeps that row
//! locked until it ends. So holders commit one after another, and one that finds a higher token
//! has been overtaken.

use super::SqlDatabase;
use super::database::Class;
use super::link::Link;
use super::statement::Statement;
use crate::Lease;
use crate::store::Mode;
use crate::update::request::Isolation;
use crate::update::{Attempt, UpdateError};

impl<DB: SqlDatabase> Attempt<DB> {
    /// Fails with `Fenced` if a later holder of any of the lease's keys has committed a fenced
    /// update on this database, and keeps later holders waiting until this attempt ends.
    ///
    /// It must come before the attempt's other statements, and needs an exclusive lease. Its table
    /// is created when missing, by [`fence_schema`](crate::store::Dialect::fence_schema).
    pub async fn fence(&mut self, lease: &Lease) -> Result<(), UpdateError> {
        self.check_not_failed()
            .map_err(|error| self.explain(error))?;
        if self.session.history.has_worked {
            let reason =
                "`fence` must come first in the attempt: what was read before it may be stale";
            return Err(self.fail(|| UpdateError::database(reason)));
        }
        if lease.mode() != Mode::Exclusive {
            let reason =
                "`fence` needs an exclusive lease: holders who share a key would fence each other";
            return Err(self.fail(|| UpdateError::database(reason)));
        }

        let isolation = self.session.isolation;
        let fences: Vec<_> = lease.fences().collect();
        for (key, token) in fences {
            let (link, history) = self.session.parts();
            history.unfinished_checks += 1;
            let latest = match raise(link, key, token).await {
                Err(error) if is_missing::<DB>(&error) => {
                    create_and_raise(link, isolation, self.number, key, token).await
                }
                latest => latest,
            };
            history.unfinished_checks -= 1;
            let latest = latest.map_err(|error| self.explain(error))?;
            if latest > token {
                return Err(self.fail(|| UpdateError::Fenced {
                    key: key.to_owned(),
                    token,
                    latest,
                }));
            }
        }
        Ok(())
    }
}

/// Returns the key's highest token, this one included.
async fn raise<DB: SqlDatabase>(link: &mut Link<DB>, key: &str, token: i64) -> sqlx::Result<i64> {
    link.verify().await?;
    let upsert = Statement::<DB>::new(DB::RAISE_FENCE, |to| {
        DB::bind_key(key.as_bytes(), to)?;
        DB::bind_token(token, to)?;
        DB::bind_token(token, to)
    });
    let read = match DB::READ_FENCE {
        None => upsert,
        Some(select) => {
            link.execute(upsert).await?;
            Statement::new(select, |to| DB::bind_key(key.as_bytes(), to))
        }
    };
    let row = link.fetch_optional(read).await?;
    DB::read_number(&row.ok_or(sqlx::Error::RowNotFound)?)
}

/// MySQL would commit the transaction at `CREATE TABLE`. It is still empty, so it starts afresh.
async fn create_and_raise<DB: SqlDatabase>(
    link: &mut Link<DB>,
    isolation: Isolation,
    attempt: u32,
    key: &str,
    token: i64,
) -> sqlx::Result<i64> {
    link.roll_back().await?;
    let created = link.execute(DB::DIALECT.fence_schema()).await;
    DB::begin(link, isolation, attempt).await?;
    match (raise(link, key, token).await, created) {
        // Losing the race to create it is no failure.
        (Err(error), Err(cause)) if is_missing::<DB>(&error) => Err(cause),
        (latest, _) => latest,
    }
}

fn is_missing<DB: SqlDatabase>(error: &sqlx::Error) -> bool {
    Class::of::<DB>(error) == Class::MissingTable
}

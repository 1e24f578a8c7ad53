//! Statements in an attempt. Every one passes here, so that its failure is recorded.

use std::task::{Poll, ready};

use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryFutureExt};
use sqlx::{Describe, Either, Execute, Executor, SqlStr};

use super::SqlDatabase;
use super::link::{Health, Link};
use crate::update::UpdateError;
use crate::update::attempt::{Attempt, Failure};

impl<DB: SqlDatabase> Attempt<DB> {
    /// Runs a write whose `WHERE` clause holds the condition, and counts the rows that it matched.
    /// If there are none, the attempt is rolled back and the body runs again.
    pub async fn checked<'q>(
        &mut self,
        query: impl Execute<'q, DB> + 'q,
    ) -> Result<u64, UpdateError> {
        match self.write(query).await? {
            0 => Err(self.conflict("a checked statement matched no row".to_owned())),
            matched => Ok(matched),
        }
    }

    /// The transaction's connection, for helpers that want sqlx's own type.
    ///
    /// The attempt does not see errors on it, so they are not retried. Return them: if one has
    /// ended the transaction, later writes are not stored, and the attempt cannot commit.
    ///
    /// On SQLite this replaces the connection's commit hook, and removes it afterwards.
    pub fn connection(&mut self) -> &mut DB::Connection {
        let (link, history) = self.session.parts();
        history.has_worked = true;
        history.has_read_unseen_rows = true;
        if !link.changes.guard
            && let Err(error) = DB::guard(link)
        {
            note::<DB>(&mut self.failure, &error);
        }
        link.health = Health::Lent;
        link.connection()
    }

    /// Runs a statement, and counts the rows that it matched.
    pub(super) async fn write<'q>(
        &mut self,
        query: impl Execute<'q, DB> + 'q,
    ) -> Result<u64, UpdateError> {
        self.session.history.unfinished_checks += 1;
        let matched = self.run(|link| link.execute(query)).await;
        self.session.history.unfinished_checks -= 1;
        matched.map_err(|error| self.explain(error))
    }

    /// Records a driver's error, and returns the error that tells the body of it.
    pub(super) fn explain(&mut self, error: sqlx::Error) -> UpdateError {
        note::<DB>(&mut self.failure, &error);
        match Failure::from_driver::<DB>(error) {
            Failure::Conflict(reason) => self.conflict(reason),
            Failure::Final(error) => error,
        }
    }

    /// Records a failure that no retry can mend, and returns it for the body.
    pub(super) fn fail(&mut self, error: impl Fn() -> UpdateError) -> UpdateError {
        self.failure.get_or_insert_with(|| Failure::Final(error()));
        error()
    }

    pub(super) async fn run<'a, T, F>(
        &'a mut self,
        statement: impl FnOnce(&'a mut Link<DB>) -> F,
    ) -> sqlx::Result<T>
    where
        F: Future<Output = sqlx::Result<T>>,
    {
        self.admit_statement().await?;
        let outcome = statement(self.session.link()).await;
        outcome.inspect_err(|error| note::<DB>(&mut self.failure, error))
    }

    /// After a failure the server may have ended the transaction, and would then commit each
    /// statement by itself.
    pub(super) fn check_not_failed(&self) -> sqlx::Result<()> {
        if let Some(failure) = &self.failure {
            let cause: &dyn std::fmt::Display = match failure {
                Failure::Conflict(reason) => reason,
                Failure::Final(error) => error,
            };
            let refusal = format!("this attempt has already failed: {cause}");
            return Err(sqlx::Error::InvalidArgument(refusal));
        }
        Ok(())
    }

    async fn admit_statement(&mut self) -> sqlx::Result<()> {
        self.check_not_failed()?;
        self.session.history.has_worked = true;
        let verified = self.session.link().verify().await;
        verified.inspect_err(|error| note::<DB>(&mut self.failure, error))
    }
}

fn note<DB: SqlDatabase>(failure: &mut Option<Failure>, error: &sqlx::Error) {
    failure.get_or_insert_with(|| Failure::noting::<DB>(error));
}

impl<'c, DB: SqlDatabase> Executor<'c> for &'c mut Attempt<DB> {
    type Database = DB;

    fn fetch_many<'e, 'q: 'e, E>(
        self,
        query: E,
    ) -> BoxStream<'e, sqlx::Result<Either<DB::QueryResult, DB::Row>>>
    where
        'c: 'e,
        E: 'q + Execute<'q, DB>,
    {
        let steps = async move {
            self.admit_statement().await?;
            let Attempt {
                failure, session, ..
            } = self;
            let (link, history) = session.parts();
            let (connection, health) = link.engage();
            let mut steps = DB::executor(connection).fetch_many(query);
            Ok(stream::poll_fn(move |cx| {
                let step = ready!(steps.poll_next_unpin(cx));
                match &step {
                    Some(Ok(step)) => history.has_read_unseen_rows |= step.is_right(),
                    Some(Err(error)) => {
                        note::<DB>(failure, error);
                        *health = Health::after(Some(error));
                    }
                    None if failure.is_none() => *health = Health::Sound,
                    None => {}
                }
                Poll::Ready(step)
            }))
        };
        Box::pin(steps.try_flatten_stream())
    }

    fn fetch_optional<'e, 'q: 'e, E>(self, query: E) -> BoxFuture<'e, sqlx::Result<Option<DB::Row>>>
    where
        'c: 'e,
        E: 'q + Execute<'q, DB>,
    {
        self.session.history.has_read_unseen_rows = true;
        Box::pin(self.run(|link| link.fetch_optional(query)))
    }

    fn prepare_with<'e>(
        self,
        sql: SqlStr,
        parameters: &'e [DB::TypeInfo],
    ) -> BoxFuture<'e, sqlx::Result<DB::Statement>>
    where
        'c: 'e,
    {
        let prepare = |connection| DB::executor(connection).prepare_with(sql, parameters);
        Box::pin(self.run(|link| link.run(prepare)))
    }

    fn describe<'e>(self, sql: SqlStr) -> BoxFuture<'e, sqlx::Result<Describe<DB>>>
    where
        'c: 'e,
    {
        Box::pin(self.run(|link| link.run(|connection| DB::executor(connection).describe(sql))))
    }
}

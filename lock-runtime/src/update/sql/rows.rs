//! Version checks.
//!
//! A write names the version that it expects, so after a rival's commit it matches no row. The body
//! then runs again, and this time locks that row as it loads it: it waits in line and cannot lose.
//! A retry helps only if it will read the version afresh, so one from outside the attempt, or one
//! that has been stale before, ends the call.

use std::mem;

use sqlx::Executor;

use super::history::{Revision, RowName};
use super::statement::Statement;
use super::{IntoId, Record, Rows, SqlDatabase, Version, Versioned};
use crate::update::UpdateError;
use crate::update::attempt::{Attempt, Failure};

enum Read {
    Plain,
    /// Holds the row until the attempt ends.
    Locking,
}

impl<DB: SqlDatabase> Attempt<DB> {
    /// Reads the row with this id, or gives `NotFound`. Its version is checked only if it is saved
    /// or deleted.
    pub async fn load<T: Record<DB>>(&mut self, id: impl IntoId<T::Id>) -> Result<T, UpdateError> {
        let id = id.into_id();
        let contended = &self.session.history.contended;
        let lost_before = !contended.is_empty() && contended.contains(&RowName::of::<T>(&id));
        let read = if lost_before {
            Read::Locking
        } else {
            Read::Plain
        };
        self.load_with(read, &id).await
    }

    /// Reads rows and locks them until the attempt ends. The locks are taken in the order of the
    /// ids, so that crossed transfers cannot deadlock, and the rows come in the order asked.
    ///
    /// Name the result's type: `[Account; 2]` for an array of two ids, or `Vec<Account>`.
    pub async fn load_for_update<R, Ids>(&mut self, ids: Ids) -> Result<R, UpdateError>
    where
        R: Rows<Ids, Row: Record<DB, Id: Ord>>,
        Ids: IntoIterator<Item: IntoId<<R::Row as Versioned>::Id>>,
    {
        let mut wanted: Vec<_> = ids.into_iter().map(IntoId::into_id).zip(0usize..).collect();
        wanted.sort_unstable();
        if DB::ROW_LOCK.is_none() {
            let touch = R::Row::table().sql::<DB>().touch.as_str();
            self.write(Statement::new(touch, |_| Ok(()))).await?;
        }
        let mut rows = Vec::with_capacity(wanted.len());
        for (id, place) in wanted {
            let row: R::Row = self.load_with(Read::Locking, &id).await?;
            rows.push((place, row));
        }
        rows.sort_unstable_by_key(|(place, _)| *place);
        Ok(R::from_rows(rows.into_iter().map(|(_, row)| row)))
    }

    /// Writes the row if its version is still the stored one, and raises both. If a rival has
    /// changed it, the attempt is rolled back and the body runs again.
    ///
    /// A stale version from outside the attempt, such as an edit form's, ends the call with
    /// `Conflict`.
    pub async fn save<T: Record<DB>>(&mut self, row: &mut T) -> Result<(), UpdateError> {
        let revision = self.revision(row)?;
        let Some(next) = T::version_of(row).next() else {
            let Revision { row, version } = revision;
            let reason =
                format!("the version of {row} would overflow at {version}; widen its type");
            return Err(self.fail(|| UpdateError::database(&reason)));
        };
        self.replace(Statement::update(row, next), row, revision)
            .await?;
        T::set_version_of(row, next);
        Ok(())
    }

    /// Adds the row, with the version that it has. An id that is taken gives `Database`, which is
    /// not retried.
    pub async fn insert<T: Record<DB>>(&mut self, row: &T) -> Result<(), UpdateError> {
        self.revision(row)?;
        self.write(Statement::insert(row)).await.map(drop)
    }

    /// Removes the row, with the same check as [`save`](Self::save).
    pub async fn delete<T: Record<DB>>(&mut self, row: &T) -> Result<(), UpdateError> {
        let revision = self.revision(row)?;
        self.replace(Statement::delete(row), row, revision).await
    }

    async fn load_with<T: Record<DB>>(&mut self, read: Read, id: &T::Id) -> Result<T, UpdateError> {
        let found = self.find::<T>(read, id).await?;
        let row = T::from_row(&found).map_err(|error| self.explain(error))?;
        let revision = self.revision(&row)?;
        self.session.history.loaded.insert(revision);
        Ok(row)
    }

    async fn find<T: Record<DB>>(
        &mut self,
        read: Read,
        id: &T::Id,
    ) -> Result<DB::Row, UpdateError> {
        let sql = T::table().sql::<DB>();
        let found = if mem::take(&mut self.session.link().begin_is_unconfirmed) {
            let both = Statement::select::<T>(&sql.select_and_confirm, id);
            let rows = self.run(|link| link.run(|on| DB::executor(on).fetch_all(both)));
            rows.await.map(|rows| rows.into_iter().next())
        } else {
            let select = match read {
                Read::Plain => Statement::select::<T>(&sql.select, id),
                Read::Locking => Statement::select::<T>(&sql.select_and_lock, id),
            };
            self.run(|link| link.fetch_optional(select)).await
        };
        match found.map_err(|error| self.explain(error))? {
            // SQLite's driver would decode it as 0.
            Some(row) if DB::starts_with_null(&row) => {
                Err(self.null_version(&RowName::of::<T>(id)))
            }
            Some(row) => Ok(row),
            None => {
                let RowName { table, id } = RowName::of::<T>(id);
                Err(UpdateError::NotFound {
                    table: table.to_owned(),
                    id: id.into(),
                })
            }
        }
    }

    /// Runs a write that expects `revision`.
    async fn replace<T: Record<DB>>(
        &mut self,
        write: Statement<DB>,
        row: &T,
        revision: Revision,
    ) -> Result<(), UpdateError> {
        let matched = self.write(write).await;
        let history = &mut self.session.history;
        let was_loaded = history.loaded.remove(&revision);
        match matched {
            Ok(1) => Ok(()),
            Ok(0) => Err(self.stale::<T>(&T::id_of(row), revision, was_loaded).await),
            Ok(several) => {
                let reason = format!(
                    "{several} rows have the id of {}; mark a unique key with `#[versioned(id)]`",
                    revision.row
                );
                Err(self.fail(|| UpdateError::database(&reason)))
            }
            Err(error) => {
                if let Some(Failure::Conflict(_)) = self.failure {
                    history.contended.insert(revision.row);
                }
                Err(error)
            }
        }
    }

    /// Says why a write matched no row.
    async fn stale<T: Record<DB>>(
        &mut self,
        id: &T::Id,
        revision: Revision,
        was_loaded: bool,
    ) -> UpdateError {
        if !was_loaded {
            self.session.history.unfinished_checks += 1;
            let found = self.find::<T>(Read::Plain, id).await;
            self.session.history.unfinished_checks -= 1;
            if let Err(error) = found {
                return error;
            }
        }
        let reason = format!(
            "{} is no longer at version {}",
            revision.row, revision.version
        );
        let history = &mut self.session.history;
        history.contended.insert(revision.row.clone());
        let was_read = was_loaded || history.has_read_unseen_rows;
        if was_read && history.stale.insert(revision) {
            return self.conflict(reason);
        }
        let attempts = self.number;
        self.fail(|| UpdateError::Conflict {
            attempts,
            reason: reason.clone(),
        })
    }

    fn revision<T: Versioned>(&mut self, row: &T) -> Result<Revision, UpdateError> {
        let name = RowName::of::<T>(&T::id_of(row));
        match T::version_of(row).number() {
            Some(version) => Ok(Revision { row: name, version }),
            None => Err(self.null_version(&name)),
        }
    }

    fn null_version(&mut self, row: &RowName) -> UpdateError {
        let reason = format!("the version of {row} is NULL, so it cannot be checked; set it to 0");
        self.fail(|| UpdateError::database(&reason))
    }
}

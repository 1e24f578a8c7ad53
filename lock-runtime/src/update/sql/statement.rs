//! Our own statements with their parameters, on any database.

use sqlx::error::BoxDynError;
use sqlx::{Execute, SqlSafeStr, SqlStr};

use super::{Record, Role, SqlDatabase};

type Bound<T = ()> = Result<T, BoxDynError>;

pub(super) struct Statement<DB: SqlDatabase> {
    sql: SqlStr,
    /// An error waits here until the statement is run.
    arguments: Bound<DB::Arguments>,
}

impl<DB: SqlDatabase> Statement<DB> {
    pub fn new(sql: impl SqlSafeStr, bind: impl FnOnce(&mut DB::Arguments) -> Bound) -> Self {
        let mut arguments = Default::default();
        let arguments = bind(&mut arguments).map(|()| arguments);
        Self {
            sql: sql.into_sql_str(),
            arguments,
        }
    }

    /// `sql` is one of the table's selects.
    pub fn select<T: Record<DB>>(sql: &'static str, id: &T::Id) -> Self {
        Self::new(sql, |to| Self::bind_id::<T>(id, to))
    }

    pub fn insert<T: Record<DB>>(row: &T) -> Self {
        Self::new(T::table().sql::<DB>().insert.as_str(), |to| {
            let mut columns = T::table().inserted();
            columns.try_for_each(|(place, _)| T::bind_column(row, place, to))
        })
    }

    pub fn update<T: Record<DB>>(row: &T, next: T::Version) -> Self {
        Self::new(T::table().sql::<DB>().update.as_str(), |to| {
            for (place, column) in T::table().updated() {
                match column.role {
                    Role::Version => T::bind_version(&next, to)?,
                    Role::Id | Role::Value => T::bind_column(row, place, to)?,
                }
            }
            Self::bind_revision(row, to)
        })
    }

    pub fn delete<T: Record<DB>>(row: &T) -> Self {
        Self::new(T::table().sql::<DB>().delete.as_str(), |to| {
            Self::bind_revision(row, to)
        })
    }

    fn bind_id<T: Record<DB>>(id: &T::Id, to: &mut DB::Arguments) -> Bound {
        let mut parts = T::table().ids();
        parts.try_for_each(|(place, _)| T::bind_id(id, place, to))
    }

    fn bind_revision<T: Record<DB>>(row: &T, to: &mut DB::Arguments) -> Bound {
        Self::bind_id::<T>(&T::id_of(row), to)?;
        T::bind_version(&T::version_of(row), to)
    }
}

impl<DB: SqlDatabase> Execute<'_, DB> for Statement<DB> {
    fn sql(self) -> SqlStr {
        self.sql
    }

    fn statement(&self) -> Option<&DB::Statement> {
        None
    }

    fn take_arguments(&mut self) -> Bound<Option<DB::Arguments>> {
        std::mem::replace(&mut self.arguments, Ok(Default::default())).map(Some)
    }

    fn persistent(&self) -> bool {
        true
    }
}

//! A versioned table, and its SQL, which is written once for each database. Names are quoted, and
//! every value is a parameter.

use std::sync::OnceLock;

use super::database::Rules;
use super::link::CONFIRM_BEGIN;
use crate::store::Dialect;

#[doc(hidden)]
pub struct Table {
    /// `table` or `schema.table`.
    pub(super) name: &'static str,
    columns: &'static [Column],
    sql: [OnceLock<Sql>; 3],
}

#[doc(hidden)]
pub struct Column {
    pub name: &'static str,
    pub role: Role,
    pub readonly: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[doc(hidden)]
pub enum Role {
    Id,
    Version,
    Value,
}

/// A column, with its place among all of them.
type Placed = (usize, &'static Column);

pub(super) struct Sql {
    /// Takes the id. The version is the first column.
    pub select: String,
    pub select_and_confirm: String,
    pub select_and_lock: String,
    /// Takes the inserted columns.
    pub insert: String,
    /// Takes the updated columns, the id and the expected version.
    pub update: String,
    /// Takes the id and the expected version.
    pub delete: String,
    /// A write that changes nothing.
    pub touch: String,
}

impl Table {
    pub const fn new(name: &'static str, columns: &'static [Column]) -> Self {
        let sql = [const { OnceLock::new() }; 3];
        Self { name, columns, sql }
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = Placed> {
        self.placed(|column| column.role == Role::Id)
    }

    pub(super) fn inserted(&self) -> impl Iterator<Item = Placed> {
        self.placed(|column| !column.readonly)
    }

    pub(super) fn updated(&self) -> impl Iterator<Item = Placed> {
        self.placed(|column| !column.readonly && column.role != Role::Id)
    }

    pub(super) fn sql<DB: Rules>(&self) -> &Sql {
        let slot = match DB::DIALECT {
            Dialect::Postgres => 0,
            Dialect::MySql => 1,
            Dialect::Sqlite => 2,
        };
        self.sql[slot].get_or_init(|| self.write_sql::<DB>())
    }

    fn placed(&self, wanted: impl Fn(&Column) -> bool) -> impl Iterator<Item = Placed> {
        let columns = self.columns.iter().enumerate();
        columns.filter(move |(_, column)| wanted(column))
    }

    fn versions(&self) -> impl Iterator<Item = Placed> {
        self.placed(|column| column.role == Role::Version)
    }

    fn write_sql<DB: Rules>(&self) -> Sql {
        let table = join(self.name.split('.').map(quote::<DB>), ".");
        let others = self.placed(|column| column.role != Role::Version);
        let selected = names::<DB>(self.versions().chain(others));
        let with_id = equations::<DB>(self.ids(), 1, " AND ");
        let select = format!("SELECT {selected} FROM {table} WHERE {with_id}");

        let inserted = names::<DB>(self.inserted());
        let values = join((1..=self.inserted().count()).map(parameter::<DB>), ", ");
        let changes = equations::<DB>(self.updated(), 1, ", ");
        let expected = |first| equations::<DB>(self.ids().chain(self.versions()), first, " AND ");
        let after_changes = self.updated().count() + 1;
        let version = names::<DB>(self.versions());
        Sql {
            // The select is first: SQLite's driver panics if a later statement has lost its table.
            select_and_confirm: format!("{select}; {CONFIRM_BEGIN}"),
            select_and_lock: format!("{select}{}", DB::ROW_LOCK.unwrap_or_default()),
            select,
            insert: format!("INSERT INTO {table} ({inserted}) VALUES ({values})"),
            update: format!(
                "UPDATE {table} SET {changes} WHERE {}",
                expected(after_changes)
            ),
            delete: format!("DELETE FROM {table} WHERE {}", expected(1)),
            touch: format!("UPDATE {table} SET {version} = 0 WHERE 1 = 0"),
        }
    }
}

fn names<DB: Rules>(columns: impl Iterator<Item = Placed>) -> String {
    join(columns.map(|(_, column)| quote::<DB>(column.name)), ", ")
}

/// Sets each column equal to a parameter, numbered from `first`.
fn equations<DB: Rules>(
    columns: impl Iterator<Item = Placed>,
    first: usize,
    separator: &str,
) -> String {
    let equations = columns.zip(first..).map(|((_, column), number)| {
        format!("{} = {}", quote::<DB>(column.name), parameter::<DB>(number))
    });
    join(equations, separator)
}

fn parameter<DB: Rules>(number: usize) -> String {
    match DB::DIALECT {
        Dialect::Postgres => format!("${number}"),
        Dialect::MySql | Dialect::Sqlite => "?".to_owned(),
    }
}

fn quote<DB: Rules>(name: &str) -> String {
    let doubled = name.replace(DB::QUOTE, &DB::QUOTE.repeat(2));
    format!("{0}{doubled}{0}", DB::QUOTE)
}

fn join(parts: impl Iterator<Item = String>, separator: &str) -> String {
    parts.collect::<Vec<_>>().join(separator)
}

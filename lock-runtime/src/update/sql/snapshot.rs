//! Copies of rows, which a batch keeps in memory.

use std::any::Any;

use sqlx::Database;

use super::history::RowName;
use super::versioned::Bound;
use super::{Sink, Storable, Table};

/// A row of any table.
#[doc(hidden)]
pub trait Snapshot<DB: Database>: Any + Send + Sync {
    fn table(&self) -> &'static Table;

    fn bind(&self, column: usize, to: &mut Sink<'_, DB>) -> Bound;

    /// The name of another row of the same table.
    fn name_of(&self, other: &DB::Row) -> sqlx::Result<RowName>;
}

impl<DB: Database, T: Storable<DB> + 'static> Snapshot<DB> for T {
    fn table(&self) -> &'static Table {
        T::table()
    }

    fn bind(&self, column: usize, to: &mut Sink<'_, DB>) -> Bound {
        T::bind_column(self, column, to)
    }

    fn name_of(&self, other: &DB::Row) -> sqlx::Result<RowName> {
        Ok(RowName::of_row(&T::from_row(other)?))
    }
}

/// Lets the derive use a field's trait if it has it, without requiring it. Rust picks a method of
/// this type if its bound holds, and otherwise the one of [`Lacking`].
#[doc(hidden)]
pub struct Probe<'a, T>(pub &'a T);

impl<T: Clone> Probe<'_, T> {
    pub fn try_clone(&self) -> Option<T> {
        Some(self.0.clone())
    }
}

impl<T: Default> Probe<'_, T> {
    pub fn try_default(&self) -> Option<T> {
        Some(T::default())
    }
}

impl<T: PartialEq> Probe<'_, T> {
    pub fn is_known_to_equal(&self, other: &T) -> bool {
        self.0 == other
    }
}

#[doc(hidden)]
pub trait Lacking<T> {
    fn try_clone(&self) -> Option<T> {
        None
    }

    fn try_default(&self) -> Option<T> {
        None
    }

    fn is_known_to_equal(&self, _: &T) -> bool {
        false
    }
}

impl<T> Lacking<T> for Probe<'_, T> {}

//! What `#[derive(Versioned)]` implements.

use std::fmt::Debug;

use sqlx::error::BoxDynError;
use sqlx::{Arguments, Database, Encode, FromRow, Type};

use super::Table;

/// A struct that stands for a row with an id and a version. Implement it with the derive.
#[diagnostic::on_unimplemented(note = "add `#[derive(sqlx::FromRow, Versioned)]` to `{Self}`")]
pub trait Versioned: Sized + Send + Sync {
    /// The id field's type, or a tuple of them in the order of their declaration.
    type Id: Debug + Send + Sync;

    /// The version field's type.
    type Version: Version;

    #[doc(hidden)]
    fn table() -> &'static Table;

    #[doc(hidden)]
    fn id_of(row: &Self) -> Self::Id;

    #[doc(hidden)]
    fn version_of(row: &Self) -> Self::Version;

    #[doc(hidden)]
    fn set_version_of(row: &mut Self, version: Self::Version);
}

/// A [`Versioned`] struct whose fields `DB` can read and write. The derive implements it.
#[diagnostic::on_unimplemented(note = "add `#[derive(sqlx::FromRow, Versioned)]` to `{Self}`")]
pub trait Record<DB: Database>: Versioned + for<'r> FromRow<'r, DB::Row> {
    /// `column` is a place in the table's columns, here and below.
    #[doc(hidden)]
    fn bind_column(row: &Self, column: usize, to: &mut DB::Arguments) -> Result<(), BoxDynError>;

    #[doc(hidden)]
    fn bind_id(id: &Self::Id, column: usize, to: &mut DB::Arguments) -> Result<(), BoxDynError>;

    #[doc(hidden)]
    fn bind_version(version: &Self::Version, to: &mut DB::Arguments) -> Result<(), BoxDynError>;
}

/// The type of a version field: an integer, or an `Option` of one. NULL is always an error.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a version",
    label = "use an integer, such as `i64`"
)]
pub trait Version: Copy + Send + Sync {
    /// Its value, unless it is NULL.
    fn number(self) -> Option<i128>;

    /// The version after it, unless there is none.
    fn next(self) -> Option<Self>;
}

macro_rules! impl_version {
    ($($integer:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl Version for $integer {
            fn number(self) -> Option<i128> {
                Some(self.into())
            }

            fn next(self) -> Option<Self> {
                self.checked_add(1)
            }
        }
    )*};
}

impl_version!(i8, i16, i32, i64, u8, u16, u32, u64);

#[diagnostic::do_not_recommend]
impl<V: Version> Version for Option<V> {
    fn number(self) -> Option<i128> {
        self?.number()
    }

    fn next(self) -> Option<Self> {
        self?.next().map(Some)
    }
}

/// A value that can be a parameter on `DB`.
#[doc(hidden)]
pub trait Bind<DB: Database> {
    fn bind(&self, to: &mut DB::Arguments) -> Result<(), BoxDynError>;
}

impl<DB: Database, T: for<'q> Encode<'q, DB> + Type<DB>> Bind<DB> for T {
    fn bind(&self, to: &mut DB::Arguments) -> Result<(), BoxDynError> {
        to.add(self)
    }
}

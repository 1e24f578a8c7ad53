//! Updates in a transaction on Postgres, MySQL or SQLite.

mod commit;
mod control;
mod database;
mod executor;
mod failure;
mod fence;
mod history;
mod ids;
mod link;
#[cfg(feature = "mysql")]
mod mysql;
#[cfg(feature = "postgres")]
mod postgres;
mod rows;
#[cfg(feature = "sqlite")]
mod sqlite;
mod statement;
mod table;
mod transaction;
mod versioned;

pub use self::database::SqlDatabase;
pub use self::ids::{IntoId, Rows};
pub use self::table::{Column, Role, Table};
pub use self::versioned::{Bind, Record, Version, Versioned};

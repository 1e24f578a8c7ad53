//! The table in which `Attempt::fence` keeps each key's highest token.

use super::Dialect;

impl Dialect {
    /// The statement that creates the table of `Attempt::fence` where it is missing. That table
    /// belongs in the database that is updated, wherever the locks are kept.
    pub fn fence_schema(self) -> &'static str {
        match self {
            Self::Sqlite => {
                "\
CREATE TABLE IF NOT EXISTS lock_fences (
    lock_key BLOB PRIMARY KEY,
    token    INTEGER NOT NULL
) WITHOUT ROWID;
"
            }
            Self::Postgres => {
                "\
CREATE TABLE IF NOT EXISTS lock_fences (
    lock_key bytea PRIMARY KEY,
    token    bigint NOT NULL
);
"
            }
            Self::MySql => {
                "\
CREATE TABLE IF NOT EXISTS lock_fences (
    lock_key VARBINARY(1280) PRIMARY KEY,
    token    BIGINT NOT NULL
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;
"
            }
        }
    }
}

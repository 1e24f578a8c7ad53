//! The table in which `Attempt::fence` keeps each key's highest token.

use std::sync::LazyLock;

use super::{Dialect, revoke_web_grants};

const POSTGRES: &str = "\
-- Creates the fence in public or, without that right, in the role's own schema.
-- Copies the tokens of the fences in other schemas into it.
DO $fence$ DECLARE
    fence text := format('%I.lock_fences', coalesce(
        (SELECT nspname FROM pg_namespace WHERE nspname = 'public' AND has_schema_privilege(oid, 'CREATE')),
        current_schema(), 'public'));
    other regclass;
BEGIN
    EXECUTE format('CREATE TABLE IF NOT EXISTS %s (lock_key bytea PRIMARY KEY, token bigint NOT NULL)', fence);
    FOR other IN SELECT c.oid FROM pg_class c
        JOIN pg_attribute k ON k.attrelid = c.oid AND k.attname = 'lock_key' AND k.atttypid = 'bytea'::regtype
        JOIN pg_attribute t ON t.attrelid = c.oid AND t.attname = 'token' AND t.atttypid = 'bigint'::regtype
        WHERE c.relname = 'lock_fences' AND c.relkind = 'r' AND c.relpersistence <> 't'
            AND c.oid <> fence::regclass AND NOT row_security_active(c.oid)
            AND has_schema_privilege(c.relnamespace, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')
    LOOP
        EXECUTE format('INSERT INTO %s AS old SELECT lock_key, token FROM %s ORDER BY lock_key
            ON CONFLICT (lock_key) DO UPDATE SET token = GREATEST(old.token, excluded.token)', fence, other);
    END LOOP;
END $fence$;
";

impl Dialect {
    /// Covers the fences in every schema of a Postgres database.
    pub(crate) fn revoke_web_grants_on_fences() -> String {
        revoke_web_grants("SELECT oid FROM pg_class WHERE relname = 'lock_fences'")
    }

    /// The SQL that creates the table of `Attempt::fence` where it is missing. That table
    /// belongs in the database that is updated, wherever the locks are kept. On Postgres it goes
    /// in `public`, if the role may create tables there.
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
                static SCHEMA: LazyLock<String> =
                    LazyLock::new(|| POSTGRES.to_owned() + &Dialect::revoke_web_grants_on_fences());
                &SCHEMA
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

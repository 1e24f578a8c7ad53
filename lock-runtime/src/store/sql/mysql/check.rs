//! Checks that the two tables are fit to keep locks.

use sqlx::{AssertSqlSafe, MySqlConnection, Row as _};

use crate::store::schema::Tables;
use crate::store::sql::database::Refusal;

/// Refuses a table without transactions, and one that could hold two rows for a key.
pub(super) async fn refuse_unsafe(
    connection: &mut MySqlConnection,
    tables: &Tables,
) -> sqlx::Result<()> {
    let Tables { leases, tokens, .. } = tables;
    let sql = format!("SHOW CREATE TABLE {leases}; SHOW CREATE TABLE {tokens}");
    let found = sqlx::raw_sql(AssertSqlSafe(sql))
        .fetch_all(connection)
        .await?;
    for (row, (table, key)) in found.iter().zip([(leases, "lock_key"), (tokens, "slot")]) {
        let definition = row.try_get_unchecked::<&str, _>(1)?.replace('`', "");
        if !definition.contains("\n) ENGINE=InnoDB") {
            return Err(Refusal::Unsafe(format!(
                "{table} is not an InnoDB table, so it may lack transactions and lose locks in a \
                 crash; run: ALTER TABLE {table} ENGINE = InnoDB"
            ))
            .into());
        }
        if !definition.contains(&format!("PRIMARY KEY ({key})")) {
            return Err(Refusal::Unsafe(format!(
                "{table} could get two rows for one key; make all of `{key}` its primary key"
            ))
            .into());
        }
    }
    Ok(())
}

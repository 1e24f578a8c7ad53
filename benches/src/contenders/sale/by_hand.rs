//! The best hand-written SQL for a sale. On each database it takes one round trip, so the stock row
//! is never locked while a message travels.

use std::sync::Arc;

use anyhow::Result;
use sqlx::{AssertSqlSafe, SqlSafeStr, SqlStr};

use super::tables::Tables;
use crate::contenders::sql::Db;
use crate::sites::{Setup, Site};

pub struct ByHand {
    /// The statement, or on MySQL the definition of the procedure `sell`.
    sql: SqlStr,
    /// PgBouncer cannot keep a prepared statement from one transaction to the next.
    can_prepare: bool,
}

impl ByHand {
    pub fn new(site: &Site, db: &Db, tables: &Tables) -> Self {
        let Tables {
            stock,
            orders,
            padding,
            ..
        } = tables;
        let deduct = format!("UPDATE {stock} SET n = n - 1, version = version + 1 WHERE n > 0");
        let take = |before: &str, after: &str| match tables.has_takings {
            true => format!(
                "{before} UPDATE takings SET total = total + 1, version = version + 1 {after}"
            ),
            false => String::new(),
        };
        let sql = match db {
            Db::Postgres(_) => format!(
                "WITH sold AS ({deduct} AND id = $1 RETURNING id) {take}
                 INSERT INTO {orders} SELECT $2, id, 0 {padding} FROM sold",
                take = take(", taken AS (", "WHERE EXISTS (SELECT FROM sold))"),
            ),
            // The order comes first, so that the hot row is locked for as short a time as can be.
            Db::MySql(_) => format!(
                "CREATE PROCEDURE sell(item bigint, new_id bigint) BEGIN
                     START TRANSACTION;
                     INSERT INTO {orders} VALUES (new_id, item, 0 {padding});
                     {deduct} AND id = item;
                     IF ROW_COUNT() = 0 THEN ROLLBACK; SIGNAL SQLSTATE '45000'; END IF;
                     {take}
                     COMMIT;
                 END",
                take = take("", ";"),
            ),
            Db::Sqlite(_) => format!(
                "BEGIN IMMEDIATE;
                 {deduct} AND id = $1;
                 {take}
                 INSERT INTO {orders} SELECT $2, $1, 0 {padding} WHERE changes() = 1;
                 COMMIT",
                take = take("", "WHERE changes() = 1;"),
            ),
        };
        Self {
            sql: AssertSqlSafe(Arc::<str>::from(sql)).into_sql_str(),
            can_prepare: site.setup != Setup::PgBouncer,
        }
    }

    pub async fn install(&self, db: &Db) -> Result<()> {
        if let Db::MySql(_) = db {
            db.run("DROP PROCEDURE IF EXISTS sell".into()).await?;
            db.run(self.sql.as_str().into()).await?;
        }
        Ok(())
    }

    /// Gives `false` when the item is sold out, or on MySQL an error.
    pub async fn sell(&self, db: &Db, sku: i64, order: i64) -> Result<bool> {
        macro_rules! run {
            ($sql:expr, $pool:expr) => {
                sqlx::query($sql)
                    .bind(sku)
                    .bind(order)
                    .execute($pool)
                    .await?
                    .rows_affected()
            };
        }
        Ok(match db {
            Db::Postgres(pool) if !self.can_prepare => {
                let text = self.sql.as_str().replace("$1", &sku.to_string());
                let text = AssertSqlSafe(text.replace("$2", &order.to_string()));
                sqlx::raw_sql(text).execute(pool).await?.rows_affected() > 0
            }
            Db::Postgres(pool) => run!(self.sql.clone(), pool) > 0,
            Db::Sqlite(pool) => run!(self.sql.clone(), pool) > 0,
            Db::MySql(pool) => {
                run!("CALL sell(?, ?)", pool);
                true
            }
        })
    }
}

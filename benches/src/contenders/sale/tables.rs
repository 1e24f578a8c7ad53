//! The shop's tables, and the check that they agree with what was sold.

use std::sync::LazyLock;

use anyhow::{Result, ensure};

use super::Shape;
use crate::contenders::sql::Db;

/// An order with this id is stored before each round.
pub const TAKEN_ID: i64 = 0;

/// Of each item. No round sells out.
const STOCK: usize = 1_000_000_000;

pub const SHORT_TEXT: &str = "thirty-two bytes of a name or so";
pub static LONG_TEXT: LazyLock<String> = LazyLock::new(|| SHORT_TEXT.repeat(30));

const WIDE_COLUMNS: &str = ", a bigint, b bigint, c bigint, d bigint, \
    e varchar(40), f varchar(40), g varchar(40), h varchar(1000)";

pub struct Tables {
    pub stock: &'static str,
    pub orders: &'static str,
    pub has_takings: bool,
    /// The values of a wide row's further columns, each after a comma.
    pub padding: String,
    items: usize,
}

impl Tables {
    pub fn new(shape: Shape, items: usize) -> Self {
        let (short, long) = (SHORT_TEXT, &*LONG_TEXT);
        let (stock, orders, padding) = match shape {
            Shape::Wide => (
                "wide_stock",
                "wide_orders",
                format!(", 1, 2, 3, 4, '{short}', '{short}', '{short}', '{long}'"),
            ),
            _ => ("stock", "orders", String::new()),
        };
        Self {
            stock,
            orders,
            has_takings: shape == Shape::TwoRows,
            padding,
            items,
        }
    }

    pub async fn create(&self, db: &Db) -> Result<()> {
        let more = if self.padding.is_empty() {
            ""
        } else {
            WIDE_COLUMNS
        };
        // Only a key of this very type spares SQLite a second index.
        let id = match db {
            Db::Sqlite(_) => "integer",
            _ => "bigint",
        };
        let tables = [
            (self.stock, "n", more),
            (self.orders, "sku", more),
            ("takings", "total", ""),
        ];
        for (table, column, more) in tables {
            db.run(format!(
                "CREATE TABLE IF NOT EXISTS {table} \
                 (id {id} PRIMARY KEY, {column} bigint NOT NULL, version bigint NOT NULL {more})"
            ))
            .await?;
        }
        Ok(())
    }

    /// Starts afresh, so that no contender works on tables that another has filled.
    pub async fn restock(&self, db: &Db) -> Result<()> {
        let Self {
            stock,
            orders,
            padding,
            ..
        } = self;
        let empty = match db {
            Db::Sqlite(_) => "DELETE FROM",
            _ => "TRUNCATE",
        };
        let rows = (0..self.items).map(|sku| format!("({sku}, {STOCK}, 0 {padding})"));
        let rows = Vec::from_iter(rows).join(", ");
        db.run(format!(
            "{empty} {stock}; {empty} {orders}; {empty} takings;
             INSERT INTO {stock} VALUES {rows};
             INSERT INTO {orders} VALUES ({TAKEN_ID}, 0, 0 {padding});
             INSERT INTO takings VALUES (0, 0, 0)"
        ))
        .await
    }

    /// Counts the orders, and checks them against the stock and against the ids that callers were
    /// told had sold.
    pub async fn audit(&self, db: &Db, sum_of_ids: usize) -> Result<usize> {
        let Self { stock, orders, .. } = self;
        let sales = format!("{orders} WHERE id <> {TAKEN_ID}");
        let count = db.number(format!("SELECT count(*) FROM {sales}")).await?;
        ensure!(
            db.sum("id", &sales).await? == sum_of_ids,
            "the stored orders are not those that were acknowledged"
        );
        let wrong = db.number(format!(
            "SELECT count(*) FROM (
                 SELECT sku FROM (
                     SELECT id AS sku, n - {STOCK} AS n FROM {stock}
                     UNION ALL SELECT sku, 1 FROM {sales}
                 ) AS changes GROUP BY sku HAVING sum(n) <> 0
             ) AS wrong"
        ));
        let wrong = wrong.await?;
        ensure!(
            wrong == 0,
            "the stock of {wrong} items differs from their orders"
        );
        if self.has_takings {
            let takings = db.sum("total", "takings").await?;
            ensure!(takings == count, "{count} orders took {takings}");
        }
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sites::{Setup, Site, Store};

    #[tokio::test]
    async fn an_order_that_took_no_stock_or_was_not_acknowledged_is_caught() -> Result<()> {
        let site = Site::start(Store::Sqlite, Setup::Plain);
        let (db, tables) = (Db::connect(&site, 1).await?, Tables::new(Shape::Plain, 2));
        tables.create(&db).await?;
        tables.restock(&db).await?;
        db.run("INSERT INTO orders VALUES (7, 1, 0)".into()).await?;
        assert!(tables.audit(&db, 7).await.is_err());
        db.run("UPDATE stock SET n = n - id".into()).await?;
        assert_eq!(tables.audit(&db, 7).await?, 1);
        assert!(tables.audit(&db, 8).await.is_err());
        Ok(())
    }
}

//! The database of the batched sales. Its server is never harmed, but the links to it are.

use lock_tests::{Deployment, Kind};

use crate::bank::query_numbers;
use crate::history::Sales;

/// What a product has when its first sale creates its row.
pub const OPENING_STOCK: i64 = 20;

/// No constraint stops a second order or a negative stock, so that the checker sees them.
const TABLES: &str = "
    CREATE TABLE stock (id INT PRIMARY KEY, n BIGINT NOT NULL, version BIGINT NOT NULL);
    CREATE TABLE orders (id BIGINT NOT NULL, product INT NOT NULL);
    CREATE TABLE stock_updates (sold BIGINT NOT NULL)";

pub struct Shop(pub Deployment);

impl Shop {
    pub fn open(kind: Kind) -> Self {
        // The log of updates shows that sales really shared transactions.
        const TRIGGER: &str = "CREATE TRIGGER log_update AFTER UPDATE ON stock FOR EACH ROW";
        const LOG: &str = "INSERT INTO stock_updates VALUES (OLD.n - NEW.n)";
        let database = Deployment::start(kind);
        database.sql(TABLES);
        database.sql(&match kind {
            Kind::Sqlite => format!("{TRIGGER} BEGIN {LOG}; END; PRAGMA journal_mode = WAL"),
            Kind::Mysql => format!("{TRIGGER} {LOG}"),
            _ => format!(
                "CREATE FUNCTION log_update() RETURNS trigger LANGUAGE plpgsql
                 AS 'BEGIN {LOG}; RETURN NULL; END';
                 {TRIGGER} EXECUTE FUNCTION log_update()"
            ),
        });
        Self(database)
    }

    pub fn sales(&self) -> Sales {
        let rows = |statement| query_numbers(&self.0, statement).into_iter();
        let (orders, stock) = (
            rows("SELECT id, product FROM orders"),
            rows("SELECT id, n FROM stock"),
        );
        Sales {
            orders: orders.map(|row| (row[0], stock_key(row[1]))).collect(),
            stock: stock.map(|row| (stock_key(row[0]), row[1])).collect(),
            batches: rows("SELECT sold FROM stock_updates WHERE sold > 1").len(),
        }
    }
}

pub fn stock_key(product: i64) -> String {
    format!("stock:{product}")
}

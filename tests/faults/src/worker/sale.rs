//! The batched sale, written as a user would write it.

use lock_runtime::{UpdateError, Versioned, optimistic_update};
use sqlx::{MySqlPool, PgPool, SqlitePool};

use super::plan::Interruption;
use super::probe::Probe;
use crate::history::Outcome;
use crate::shop::OPENING_STOCK;
use crate::workload::WAIT;

pub enum ShopPool {
    Postgres(PgPool),
    MySql(MySqlPool),
    Sqlite(SqlitePool),
}

impl ShopPool {
    pub fn new(url: &str) -> Self {
        let pool = match url.split_once(':') {
            Some(("postgres", _)) => PgPool::connect_lazy(url).map(Self::Postgres),
            Some(("mysql", _)) => MySqlPool::connect_lazy(url).map(Self::MySql),
            _ => SqlitePool::connect_lazy(url).map(Self::Sqlite),
        };
        pool.expect("a valid URL")
    }
}

#[derive(sqlx::FromRow, Versioned)]
#[versioned(table = "stock")]
struct Stock {
    id: i32,
    n: i64,
    version: i64,
}

#[derive(sqlx::FromRow, Versioned)]
#[versioned(table = "orders", insert_only)]
struct Order {
    id: i64,
    product: i32,
}

#[derive(Debug, thiserror::Error)]
enum SaleError {
    #[error("sold out")]
    SoldOut,
    #[error("the card was declined")]
    Declined,
    #[error(transparent)]
    Update(#[from] UpdateError),
}

macro_rules! sell {
    ($name:ident, $pool:ty) => {
        #[optimistic_update(db = pool, key = probe.plan.keys[0], batch, timeout = WAIT, bind = tx)]
        async fn $name(pool: &$pool, probe: &Probe) -> Result<(), SaleError> {
            let [product, _] = probe.plan.rows;
            let new = || Stock {
                id: product,
                n: OPENING_STOCK,
                version: 0,
            };
            let mut stock: Stock = tx.load_or_insert(product, new).await?;
            if stock.n == 0 {
                return Err(SaleError::SoldOut);
            }
            stock.n -= 1;
            tx.save(&mut stock).await?;
            if !probe.plan.body.is_zero() {
                tokio::time::sleep(probe.plan.body).await;
            }
            let id = probe.id;
            tx.insert(&Order { id, product }).await?;
            probe.reach_interruption_point();
            match probe.plan.interruption {
                Some(Interruption::Decline) => Err(SaleError::Declined),
                _ => Ok(()),
            }
        }
    };
}

sell!(sell_on_postgres, PgPool);
sell!(sell_on_mysql, MySqlPool);
sell!(sell_on_sqlite, SqlitePool);

pub async fn call(probe: &Probe) -> Outcome {
    let result = match &probe.worker.shop {
        ShopPool::Postgres(pool) => sell_on_postgres(pool, probe).await,
        ShopPool::MySql(pool) => sell_on_mysql(pool, probe).await,
        ShopPool::Sqlite(pool) => sell_on_sqlite(pool, probe).await,
    };
    let error = match result {
        Ok(()) => return Outcome::Done,
        Err(SaleError::SoldOut) => return Outcome::SoldOut,
        Err(SaleError::Declined) => return Outcome::Declined,
        Err(SaleError::Update(error)) => error,
    };
    eprintln!("sale {}: {error:?}", probe.id);
    match error {
        UpdateError::CommitUnknown { .. } => Outcome::CommitUnknown,
        UpdateError::Conflict { .. } | UpdateError::Database { .. } => Outcome::Unavailable,
        error => Outcome::Unexpected(format!("{error:?}")),
    }
}

//! The sale as a user writes it, with and without `batch`.

use lock_runtime::{Attempt, UpdateError, Versioned, optimistic_update};
use sqlx::{MySql, Pool, Postgres, Sqlite};

use super::Shape;
use super::tables::{LONG_TEXT, SHORT_TEXT};

#[derive(Clone, Copy)]
pub struct Request {
    /// Part of the key, so that pools share no more than separate processes would.
    pub pool_number: usize,
    pub sku: i64,
    pub order: i64,
    pub shape: Shape,
}

#[derive(sqlx::FromRow, Versioned)]
#[versioned(table = "stock")]
struct Stock {
    id: i64,
    n: i64,
    version: i64,
}

#[derive(sqlx::FromRow, Versioned)]
#[versioned(table = "orders")]
struct Order {
    id: i64,
    sku: i64,
    version: i64,
}

#[derive(sqlx::FromRow, Versioned)]
#[versioned(table = "takings")]
struct Takings {
    id: i64,
    total: i64,
    version: i64,
}

#[derive(sqlx::FromRow, Versioned)]
#[versioned(table = "wide_stock")]
struct WideStock {
    id: i64,
    n: i64,
    version: i64,
    a: i64,
    b: i64,
    c: i64,
    d: i64,
    e: String,
    f: String,
    g: String,
    h: String,
}

#[derive(sqlx::FromRow, Versioned)]
#[versioned(table = "wide_orders")]
struct WideOrder {
    id: i64,
    sku: i64,
    version: i64,
    a: i64,
    b: i64,
    c: i64,
    d: i64,
    e: String,
    f: String,
    g: String,
    h: String,
}

impl WideOrder {
    fn new(id: i64, sku: i64) -> Self {
        Self {
            id,
            sku,
            version: 0,
            a: 1,
            b: 2,
            c: 3,
            d: 4,
            e: SHORT_TEXT.to_owned(),
            f: SHORT_TEXT.to_owned(),
            g: SHORT_TEXT.to_owned(),
            h: LONG_TEXT.clone(),
        }
    }
}

/// Each gives `false` when the item is sold out.
pub trait Sells {
    async fn batched(&self, request: Request) -> Result<bool, UpdateError>;
    async fn unbatched(&self, request: Request) -> Result<bool, UpdateError>;
}

macro_rules! sells {
    ($database:ty, $insert_order:literal) => {
        const _: () = {
            async fn sell(tx: &mut Attempt<$database>, it: Request) -> Result<bool, UpdateError> {
                let (id, sku, version) = (it.order, it.sku, 0);
                let mut stock: Stock = tx.load(sku).await?;
                if stock.n == 0 {
                    return Ok(false);
                }
                stock.n -= 1;
                tx.save(&mut stock).await?;
                if it.shape == Shape::TwoRows {
                    let mut takings: Takings = tx.load(0).await?;
                    takings.total += 1;
                    tx.save(&mut takings).await?;
                }
                if it.shape == Shape::OwnSql {
                    let insert = sqlx::query($insert_order).bind(id).bind(sku);
                    insert.execute(tx).await?;
                } else {
                    tx.insert(&Order { id, sku, version }).await?;
                }
                Ok(true)
            }

            async fn sell_wide(
                tx: &mut Attempt<$database>,
                it: Request,
            ) -> Result<bool, UpdateError> {
                let mut stock: WideStock = tx.load(it.sku).await?;
                if stock.n == 0 {
                    return Ok(false);
                }
                stock.n -= 1;
                tx.save(&mut stock).await?;
                tx.insert(&WideOrder::new(it.order, it.sku)).await?;
                Ok(true)
            }

            impl Sells for Pool<$database> {
                #[optimistic_update(db = self, bind = tx, key = "{it.pool_number}:{it.sku}", batch)]
                async fn batched(&self, it: Request) -> Result<bool, UpdateError> {
                    match it.shape {
                        Shape::Wide => sell_wide(tx, it).await,
                        _ => sell(tx, it).await,
                    }
                }

                #[optimistic_update(db = self, bind = tx, key = "{it.pool_number}:{it.sku}")]
                async fn unbatched(&self, it: Request) -> Result<bool, UpdateError> {
                    match it.shape {
                        Shape::Wide => sell_wide(tx, it).await,
                        _ => sell(tx, it).await,
                    }
                }
            }
        };
    };
}
sells!(Postgres, "INSERT INTO orders VALUES ($1, $2, 0)");
sells!(MySql, "INSERT INTO orders VALUES (?, ?, 0)");
sells!(Sqlite, "INSERT INTO orders VALUES (?, ?, 0)");

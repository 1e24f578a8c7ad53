//! A flash sale: each call checks and lowers a stock row, and inserts an order.

mod attribute;
mod by_hand;
mod tables;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Instant;

use anyhow::{Result, bail};
use async_trait::async_trait;
use lock_runtime::UpdateError;
use sqlx::sqlite::SqliteSynchronous;

use self::attribute::{Request, Sells};
use self::by_hand::ByHand;
use self::tables::{TAKEN_ID, Tables};
use super::Client;
use super::sql::{Db, on_pool};
use crate::load::{Load, Work};
use crate::sites::Site;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Sale {
    pub seller: Seller,
    pub shape: Shape,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Seller {
    Batched,
    /// The same function without `batch`.
    Unbatched,
    /// One round trip of hand-written SQL, with so many connections in each pool.
    ByHand(usize),
}

/// What a call reads and writes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    Plain,
    /// The body inserts the order with SQL of its own.
    OwnSql,
    /// One order in a hundred has an id that is taken.
    Duplicates,
    /// Both rows have eight more columns, with about 1 KB of text.
    Wide,
    /// The call also adds to a second hot row, the day's takings.
    TwoRows,
}

/// What all of one contender's pools have sold, to compare with the tables.
#[derive(Default)]
pub struct Ledger {
    last_id: AtomicI64,
    sum_of_sold_ids: AtomicI64,
}

struct Shop {
    db: Db,
    sale: Sale,
    tables: Tables,
    by_hand: ByHand,
    ledger: Arc<Ledger>,
    pool_number: usize,
}

pub async fn connect(
    site: &Site,
    load: Load,
    sale: Sale,
    ledger: Arc<Ledger>,
    pool_number: usize,
) -> Result<Box<dyn Client>> {
    let connections = match sale.seller {
        Seller::ByHand(connections) => connections,
        Seller::Batched | Seller::Unbatched => load.callers,
    };
    // A sale must outlast a power cut, on SQLite as on the servers.
    let db = Db::connect_with(site, connections, SqliteSynchronous::Full).await?;
    let tables = Tables::new(sale.shape, load.key_count());
    let by_hand = ByHand::new(site, &db, &tables);
    if pool_number == 0 {
        tables.create(&db).await?;
        by_hand.install(&db).await?;
    }
    Ok(Box::new(Shop {
        db,
        sale,
        tables,
        by_hand,
        ledger,
        pool_number,
    }))
}

#[async_trait]
impl Client for Shop {
    async fn call(&self, work: Work<'_>) -> Result<Option<Instant>> {
        let Sale { seller, shape } = self.sale;
        let new_id = self.ledger.last_id.fetch_add(1, Relaxed) + 1;
        let is_duplicate = shape == Shape::Duplicates && new_id % 100 == 0;
        let request = Request {
            pool_number: self.pool_number,
            sku: work.key.number,
            order: if is_duplicate { TAKEN_ID } else { new_id },
            shape,
        };
        let sold = match seller {
            Seller::Batched => on_pool!(&self.db, pool => pool.batched(request).await),
            Seller::Unbatched => on_pool!(&self.db, pool => pool.unbatched(request).await),
            Seller::ByHand(_) => Ok(self.by_hand.sell(&self.db, request.sku, new_id).await?),
        };
        match sold {
            Err(UpdateError::Database { .. }) if is_duplicate => Ok(None),
            Err(UpdateError::Conflict { .. }) => Ok(None),
            Err(error) => Err(error.into()),
            Ok(_) if is_duplicate => bail!("an order with a taken id was accepted"),
            Ok(false) => bail!("a call found no stock, though there is plenty"),
            Ok(true) => {
                self.ledger.sum_of_sold_ids.fetch_add(new_id, Relaxed);
                Ok(Some(Instant::now()))
            }
        }
    }

    async fn reset(&self) -> Result<()> {
        self.ledger.sum_of_sold_ids.store(0, Relaxed);
        self.tables.restock(&self.db).await
    }

    async fn committed(&self) -> Result<Option<usize>> {
        let sum_of_ids = self.ledger.sum_of_sold_ids.load(Relaxed).try_into()?;
        self.tables.audit(&self.db, sum_of_ids).await.map(Some)
    }
}

impl fmt::Display for Sale {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.seller {
            Seller::Batched if self.shape == Shape::Duplicates => {
                f.write_str("batch, with duplicates")
            }
            Seller::Batched => f.write_str("batch"),
            Seller::Unbatched => f.write_str("without batch"),
            Seller::ByHand(connections) => write!(f, "SQL by hand, pools of {connections}"),
        }
    }
}

//! Eight ways to sell one item. The numbers in this SQL are our own; bind a user's values instead.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use lock_runtime::update::{Record, SqlDatabase, Storable};
use lock_runtime::{Attempt, Versioned, distributed_lock, optimistic_update};
use sqlx::{AssertSqlSafe, Connection, Executor, FromRow, Pool};
use tokio::sync::Mutex;

use crate::Result;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Scheme {
    Unguarded,
    InProcessMutex,
    RowLock,
    DistributedLock,
    VersionCheck,
    ConditionCheck,
    DeductFirst,
    Batched,
}

#[derive(FromRow, Versioned)]
#[versioned(table = "example_stock")]
pub struct Stock {
    id: i64,
    units: i64,
    version: i64,
}

#[derive(FromRow, Versioned)]
#[versioned(table = "example_purchases", insert_only)]
pub struct Purchase {
    id: i64,
    product: i64,
}

pub struct Shop<DB: Database> {
    pool: Pool<DB>,
    mutex: Mutex<()>,
    retries: AtomicU64,
}

impl<DB: Database> Shop<DB>
where
    Stock: Record<DB, Id = i64>,
    Purchase: Storable<DB>,
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
{
    /// Buys one unit, if any is left.
    pub async fn buy(&self, scheme: Scheme, id: i64) -> Result<()> {
        match scheme {
            Scheme::Unguarded => self.unguarded(id).await,
            Scheme::InProcessMutex => self.in_process_mutex(id).await,
            Scheme::RowLock => self.row_lock(id).await,
            Scheme::DistributedLock => self.distributed_lock(id).await,
            Scheme::VersionCheck => self.version_check(id).await,
            Scheme::ConditionCheck => self.condition_check(id).await,
            Scheme::DeductFirst => self.deduct_first(id).await,
            Scheme::Batched => self.batched(id).await,
        }
    }

    /// Others buy between the read and the write, and the write undoes their deductions.
    async fn unguarded(&self, id: i64) -> Result<()> {
        let units = self.units(id).await?;
        if units > 0 {
            self.overwrite(id, units - 1).await?;
        }
        Ok(())
    }

    /// Keeps out only the buyers of this process.
    async fn in_process_mutex(&self, id: i64) -> Result<()> {
        let _held = self.mutex.lock().await;
        self.unguarded(id).await
    }

    #[distributed_lock(key = "stock:{id}")]
    async fn distributed_lock(&self, id: i64) -> Result<()> {
        self.unguarded(id).await
    }

    #[optimistic_update(db = self.pool)]
    async fn row_lock(&self, id: i64) -> Result<()> {
        self.count(tx);
        let [stock]: [Stock; 1] = tx.load_for_update([id]).await?;
        sell(tx, stock).await
    }

    #[optimistic_update(db = self.pool, key = "stock:{id}")]
    async fn version_check(&self, id: i64) -> Result<()> {
        self.count(tx);
        let stock: Stock = tx.load(id).await?;
        sell(tx, stock).await
    }

    #[optimistic_update(db = self.pool)]
    async fn condition_check(&self, id: i64) -> Result<()> {
        self.count(tx);
        if tx.load::<Stock>(id).await?.units > 0 {
            tx.insert(&purchase(id)).await?;
            tx.checked(deduct(id)).await?;
        }
        Ok(())
    }

    #[optimistic_update(db = self.pool)]
    async fn deduct_first(&self, id: i64) -> Result<()> {
        self.count(tx);
        if DB::matched(&tx.execute(deduct(id)).await?) > 0 {
            tx.insert(&purchase(id)).await?;
        }
        Ok(())
    }

    /// The version check again, but this process's waiting buyers share a transaction.
    #[optimistic_update(db = self.pool, key = "stock:{id}", batch)]
    async fn batched(&self, id: i64) -> Result<()> {
        self.count(tx);
        let stock: Stock = tx.load(id).await?;
        sell(tx, stock).await
    }

    /// A transaction that checks nothing.
    #[optimistic_update(db = self.pool)]
    async fn overwrite(&self, id: i64, units: i64) -> Result<()> {
        self.count(tx);
        tx.insert(&purchase(id)).await?;
        tx.execute(sql(format!(
            "UPDATE example_stock SET units = {units} WHERE id = {id}"
        )))
        .await?;
        Ok(())
    }

    async fn units(&self, id: i64) -> Result<i64> {
        let select = sql(format!("SELECT * FROM example_stock WHERE id = {id}"));
        Ok(Stock::from_row(&self.pool.fetch_one(select).await?)?.units)
    }

    fn count(&self, tx: &Attempt<DB>) {
        self.retries.fetch_add(u64::from(tx.attempt() > 1), Relaxed);
    }

    pub fn retries(&self) -> u64 {
        self.retries.load(Relaxed)
    }

    pub async fn connect(options: <DB::Connection as Connection>::Options) -> Result<Self> {
        // A pool would keep trying, and then report only that it timed out.
        DB::Connection::connect_with(&options)
            .await?
            .close()
            .await?;
        Ok(Self {
            pool: Pool::connect_with(options).await?,
            mutex: Mutex::new(()),
            retries: AtomicU64::new(0),
        })
    }

    pub async fn create_tables(&self) -> Result<()> {
        let tables = "CREATE TABLE IF NOT EXISTS example_stock
                          (id BIGINT PRIMARY KEY, units BIGINT NOT NULL, version BIGINT NOT NULL);
                      CREATE TABLE IF NOT EXISTS example_purchases
                          (id BIGINT PRIMARY KEY, product BIGINT NOT NULL)";
        self.pool.execute(tables).await?;
        Ok(())
    }

    #[optimistic_update(db = self.pool)]
    pub async fn add_product(&self, units: i64) -> Result<i64> {
        let id = fastrand::i64(1..);
        tx.insert(&Stock {
            id,
            units,
            version: 0,
        })
        .await?;
        Ok(id)
    }

    #[optimistic_update(db = self.pool)]
    pub async fn remove_product(&self, id: i64) -> Result<Books> {
        let stock: Stock = tx.load(id).await?;
        tx.delete(&stock).await?;
        let purchases = tx
            .execute(sql(format!(
                "DELETE FROM example_purchases WHERE product = {id}"
            )))
            .await?;
        Ok(Books {
            sold: DB::matched(&purchases).try_into()?,
            left: stock.units,
        })
    }
}

async fn sell<DB: Database>(tx: &mut Attempt<DB>, mut stock: Stock) -> Result<()>
where
    Stock: Record<DB>,
    Purchase: Storable<DB>,
{
    if stock.units > 0 {
        stock.units -= 1;
        tx.insert(&purchase(stock.id)).await?;
        tx.save(&mut stock).await?;
    }
    Ok(())
}

fn purchase(product: i64) -> Purchase {
    let id = fastrand::i64(1..);
    Purchase { id, product }
}

fn deduct(id: i64) -> AssertSqlSafe<String> {
    sql(format!(
        "UPDATE example_stock SET units = units - 1, version = version + 1 WHERE id = {id} AND units >= 1"
    ))
}

fn sql(text: String) -> AssertSqlSafe<String> {
    AssertSqlSafe(text)
}

/// What the database says of a product after its sale.
pub struct Books {
    pub sold: i64,
    pub left: i64,
}

impl Scheme {
    pub fn is_safe(self) -> bool {
        !matches!(self, Self::Unguarded | Self::InProcessMutex)
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = clap::ValueEnum::to_possible_value(self).ok_or(fmt::Error)?;
        f.pad(value.get_name())
    }
}

/// sqlx has no trait for counting rows, and this example runs on any database.
pub trait Database: SqlDatabase {
    fn matched(result: &Self::QueryResult) -> u64;
}

macro_rules! impl_database {
    ($($database:ty),*) => {$(
        impl Database for $database {
            fn matched(result: &Self::QueryResult) -> u64 {
                result.rows_affected()
            }
        }
    )*};
}

impl_database!(sqlx::Postgres, sqlx::MySql, sqlx::Sqlite);

//! Updates through PgBouncer in transaction mode, with the application's pool as it is.

use lock_runtime::{Attempt, Versioned, optimistic_update};
use lock_tests::{PgBouncer, Settings};
use sqlx::postgres::PgPoolOptions;
use sqlx::{Executor, SqlSafeStr};

use super::suite::{Pool, Shop, connect, deposit};
use super::{Db, SERVER};
use crate::{Account, AppResult, together};

#[derive(Clone, Copy, sqlx::Type)]
#[sqlx(type_name = "side", rename_all = "lowercase")]
enum Side {
    Left,
    Right,
}

macro_rules! counter {
    ($function:ident, $table:literal, $side:expr) => {
        async fn $function(tx: &mut Attempt<Db>) -> AppResult<()> {
            #[derive(sqlx::FromRow, Versioned)]
            #[versioned(table = $table)]
            struct Counter {
                id: i64,
                n: i64,
                side: Side,
                version: i64,
            }

            let mut counter: Counter = tx.load(1).await?;
            (counter.n, counter.side) = (counter.n + 1, $side);
            tx.save(&mut counter).await?;
            let own = concat!("UPDATE ", $table, " SET own = own + $1 WHERE side = $2");
            tx.checked(sqlx::query(own).bind(1).bind($side)).await?;
            let own = concat!("UPDATE ", $table, " SET own = own + $1 RETURNING side");
            let _: Side = sqlx::query_scalar(own).bind(1).fetch_one(&mut *tx).await?;
            sqlx::query(own).bind(1).execute(&mut *tx).await?;
            Ok(())
        }
    };
}
counter!(count_left, "lefts", Side::Left);
counter!(count_right, "rights", Side::Right);

async fn count(tx: &mut Attempt<Db>, side: Side) -> AppResult<()> {
    match side {
        Side::Left => count_left(tx).await,
        Side::Right => count_right(tx).await,
    }
}

#[optimistic_update(db = pool, timeout = "60s")]
async fn alone(pool: Pool, side: Side) -> AppResult<()> {
    count(tx, side).await
}

#[optimistic_update(db = pool, key = "counter", batch, timeout = "60s")]
async fn batched(pool: Pool, side: Side) -> AppResult<()> {
    count(tx, side).await
}

async fn with_counters() -> Shop {
    let shop = Shop::open().await;
    shop.run(
        "CREATE TYPE side AS ENUM ('left', 'right');
         CREATE TABLE lefts AS
             SELECT 1::int8 id, 0::int8 n, 0::int8 own, 'left'::side side, 0::int8 version;
         CREATE TABLE rights AS TABLE lefts",
    )
    .await;
    shop
}

fn pooler(server_connections: u32) -> PgBouncer {
    // PgBouncer lets no sqlx client in without the first.
    let settings = Settings::new().set("ignore_startup_parameters", "extra_float_digits");
    PgBouncer::with(
        &SERVER,
        settings.set("default_pool_size", server_connections),
    )
}

fn url_through(pooler: &PgBouncer, shop: &Shop) -> String {
    pooler.url_of(shop.place.url.rsplit('/').next().unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn two_clients_update_two_tables_of_one_shape_exactly() {
    let shop = with_counters().await;
    let pooler = pooler(2);
    let url = url_through(&pooler, &shop);
    let clients = [
        (connect(&url, 3).await, Side::Left),
        (connect(&url, 3).await, Side::Right),
    ];
    let client = |n: i64| clients[n as usize % 2].clone();
    let mut calls = together(40, |n| alone(client(n).0, client(n).1)).await;
    calls.extend(together(40, |n| batched(client(n).0, client(n).1)).await);
    calls.into_iter().for_each(Result::unwrap);
    for table in ["lefts", "rights"] {
        assert_eq!(shop.number(&format!("SELECT n FROM {table}")).await, 40);
        assert_eq!(shop.number(&format!("SELECT own FROM {table}")).await, 120);
    }
}

#[tokio::test]
async fn a_statement_that_the_application_has_named_is_not_used_and_none_is_left() {
    const READ: &str = "SELECT balance FROM accounts WHERE id = $1";

    #[optimistic_update(db = pool)]
    async fn read(pool: &Pool) -> AppResult<i64> {
        Ok(sqlx::query_scalar(READ).bind(1i64).fetch_one(tx).await?)
    }

    #[optimistic_update(db = pool)]
    async fn read_on_the_connection(pool: &Pool) -> AppResult<i64> {
        Ok(sqlx::query_scalar(READ)
            .bind(1i64)
            .fetch_one(tx.connection())
            .await?)
    }

    #[optimistic_update(db = pool)]
    async fn prepare(pool: &Pool) -> AppResult<()> {
        tx.prepare(READ.into_sql_str()).await?;
        Ok(tx.load::<Account>(1).await.map(drop)?)
    }

    let shop = Shop::open().await;
    let pooler = pooler(1);
    let url = url_through(&pooler, &shop);
    let (ours, other) = (connect(&url, 1).await, connect(&url, 1).await);
    prepare(&connect(&url, 1).await).await.unwrap();
    let left = other.fetch_all("SELECT FROM pg_prepared_statements").await;
    assert!(left.unwrap().is_empty());

    // The other client gives the name of our cached statement another meaning.
    sqlx::query(READ).bind(1i64).execute(&ours).await.unwrap();
    other.execute("DEALLOCATE ALL").await.unwrap();
    sqlx::query("SELECT $1 - 8")
        .bind(1i64)
        .execute(&other)
        .await
        .unwrap();
    assert_eq!(read(&ours).await.unwrap(), 100);
    assert_eq!(read_on_the_connection(&ours).await.unwrap(), 100);
    let left = other.fetch_all("SELECT FROM pg_prepared_statements").await;
    assert!(left.unwrap().is_empty());
}

#[tokio::test]
async fn a_direct_connection_keeps_its_statements_prepared() {
    let shop = Shop::open().await;
    let pool = connect(&shop.place.url, 1).await;
    deposit(pool.clone(), 1, 1).await.unwrap();
    let prepared = pool.fetch_all("SELECT FROM pg_prepared_statements").await;
    assert_eq!(prepared.unwrap().len(), 2);
}

#[tokio::test]
async fn an_enum_column_works_without_a_statement_cache() {
    let shop = with_counters().await;
    let url = format!("{}?statement-cache-capacity=0", shop.place.url);
    let pool = PgPoolOptions::new().connect(&url).await.unwrap();
    alone(pool, Side::Left).await.unwrap();
    assert_eq!(shop.number("SELECT n FROM lefts").await, 1);
}

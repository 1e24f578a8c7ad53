//! `tx.connection()`, while nothing goes wrong on it. Each database has its own ways to fail.

use futures_util::TryStreamExt;
use lock_runtime::optimistic_update;
use sqlx::{Connection, Executor};

use super::{Pool, Shop, connect, order};
use crate::{Account, AppError, AppResult};

#[tokio::test]
async fn a_lent_connection_commits_by_itself_again_however_the_call_ends() {
    #[derive(Clone, Copy)]
    enum End {
        Commit,
        Refuse,
        Panic,
        PanicAfterAStatement,
    }

    #[optimistic_update(db = pool)]
    async fn lend(pool: Pool, id: i64, end: End) -> AppResult<()> {
        order(tx.connection(), id).await?;
        match end {
            End::Commit => Ok(()),
            End::Refuse => Err(AppError::Refused),
            End::Panic => panic!("in the body"),
            End::PanicAfterAStatement => panic!("{:?}", tx.load::<Account>(1).await),
        }
    }

    let shop = Shop::open().await;
    let pool = connect(&shop.place.url, 1).await;
    let ends = [
        End::Commit,
        End::Refuse,
        End::Panic,
        End::PanicAfterAStatement,
    ];
    for (id, end) in (1..).zip(ends) {
        let _ = tokio::spawn(lend(pool.clone(), id, end)).await;
        order(&pool, -id).await.unwrap();
        assert_eq!(shop.orders().await, 1 + id);
    }
}

#[tokio::test]
async fn a_savepoint_in_plain_sql_outlives_statements_on_the_attempt() {
    #[optimistic_update(db = pool)]
    async fn reconsider(pool: &Pool) -> AppResult<()> {
        order(&mut *tx, 1).await?;
        tx.connection().execute("SAVEPOINT mine").await?;
        order(&mut *tx, 2).await?;
        tx.connection()
            .execute("ROLLBACK TO SAVEPOINT mine")
            .await?;
        Ok(())
    }

    let shop = Shop::open().await;
    reconsider(&shop.pool).await.unwrap();
    assert_eq!(shop.orders().await, 1);
}

#[tokio::test]
async fn the_connection_can_be_lent_straight_after_a_dropped_stream() {
    #[optimistic_update(db = pool)]
    async fn peek(pool: &Pool) -> AppResult<()> {
        let accounts = sqlx::query("SELECT id FROM accounts");
        accounts.fetch(&mut *tx).try_next().await?;
        let mut savepoint = tx.connection().begin().await?;
        order(&mut *savepoint, 1).await?;
        Ok(savepoint.commit().await?)
    }

    let shop = Shop::open().await;
    peek(&shop.pool).await.unwrap();
    assert_eq!(shop.orders().await, 1);
}

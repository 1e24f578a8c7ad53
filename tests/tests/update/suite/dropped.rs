//! A body that gives up on a check, as a timeout would, and returns `Ok` all the same.

use futures_util::FutureExt;
use lock_runtime::{Lease, optimistic_update};

use super::fence::{fenced_order, past_lease};
use super::{Pool, Shop, order};
use crate::{AppResult, database_reason, memory};

#[tokio::test]
async fn a_check_that_was_dropped_stops_the_commit() {
    #[optimistic_update(db = pool, attempts = 1)]
    async fn impatient(pool: &Pool) -> AppResult<bool> {
        order(&mut *tx, 1).await?;
        let check = tx.checked("DELETE FROM accounts WHERE id = 9");
        Ok(check.now_or_never().is_some())
    }

    let shop = Shop::open().await;
    // A check that is answered within its one poll is a conflict instead.
    assert!(impatient(&shop.pool).await.is_err());
    assert_eq!(shop.orders().await, 0);
}

#[tokio::test]
async fn a_fence_that_was_dropped_stops_the_commit() {
    #[optimistic_update(db = pool)]
    async fn impatient(pool: &Pool, lease: &Lease) -> AppResult<()> {
        let mut rival = pool.begin().await?;
        let hold_fences = sqlx::raw_sql("UPDATE lock_fences SET token = token + 1");
        hold_fences.execute(&mut *rival).await?;
        let patience = std::time::Duration::from_millis(200);
        assert!(
            tokio::time::timeout(patience, tx.fence(lease))
                .await
                .is_err()
        );
        rival.commit().await?;
        Ok(order(tx, 2).await?)
    }

    let (shop, locks) = (Shop::open().await, memory().await);
    let lease = past_lease(&locks, &["a"]).await;
    fenced_order(shop.pool.clone(), lease.clone(), 1)
        .await
        .unwrap();
    assert!(database_reason(impatient(&shop.pool, &lease).await).contains("dropped"));
    assert_eq!(shop.orders().await, 1);
}

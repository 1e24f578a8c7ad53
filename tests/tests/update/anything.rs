//! Updates without a database.

use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::poll;
use lock_runtime::{UpdateError, optimistic_update};
use lock_tests::Redis;

use crate::together;

#[test]
fn plain_functions_compare_and_swap_an_atomic() {
    #[optimistic_update(timeout = "60s")]
    fn add_one(cell: &AtomicU64) -> Result<(), UpdateError> {
        let seen = cell.load(SeqCst);
        std::thread::yield_now();
        tx.check(
            cell.compare_exchange(seen, seen + 1, SeqCst, SeqCst)
                .is_ok(),
        )
    }

    #[optimistic_update(key = "cell", attempts = 1, timeout = "60s")]
    fn add_one_in_turn(cell: &AtomicU64) -> Result<(), UpdateError> {
        add_one_unchecked(cell);
        Ok(())
    }

    fn add_one_unchecked(cell: &AtomicU64) {
        let seen = cell.load(SeqCst);
        std::thread::yield_now();
        cell.store(seen + 1, SeqCst);
    }

    for update in [add_one, add_one_in_turn] {
        let cell = AtomicU64::new(0);
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| (0..50).for_each(|_| update(&cell).unwrap()));
            }
        });
        assert_eq!(cell.into_inner(), 400);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn redis_watch_is_a_check() {
    #[optimistic_update(timeout = "60s")]
    async fn add_one(
        client: redis::Client,
    ) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        let patient = redis::AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None);
        let mut redis = client
            .get_multiplexed_async_connection_with_config(&patient)
            .await?;
        let (seen,): (Option<u32>,) = redis::pipe()
            .cmd("WATCH")
            .arg("n")
            .ignore()
            .get("n")
            .query_async(&mut redis)
            .await?;
        let swapped: Option<()> = redis::pipe()
            .atomic()
            .set("n", seen.unwrap_or(0) + 1)
            .query_async(&mut redis)
            .await?;
        Ok(tx.check(swapped.is_some())?)
    }

    let server = Redis::start();
    let client = redis::Client::open(server.url()).unwrap();
    together(30, |_| add_one(client.clone()))
        .await
        .into_iter()
        .for_each(Result::unwrap);
    assert_eq!(server.call::<u32>(&["GET", "n"]), 30);
}

#[tokio::test]
async fn each_attempt_has_the_original_arguments() {
    #[optimistic_update]
    async fn grow(
        mut list: Vec<u8>,
        mut next: u8,
        (cell, _): (Cell<u8>, u8),
    ) -> Result<Vec<u8>, UpdateError> {
        next += 1;
        cell.set(cell.get() + 1);
        tokio::task::yield_now().await;
        list.extend([next, cell.get()]);
        tx.check(tx.attempt() == 3)?;
        Ok(list)
    }

    let list = tokio::spawn(grow(vec![0], 0, (Cell::new(1), 0)))
        .await
        .unwrap();
    assert_eq!(list.unwrap(), [0, 1, 2]);
}

#[tokio::test]
async fn attempts_and_timeout_each_end_the_retries() {
    #[optimistic_update(attempts = attempts, timeout = timeout)]
    async fn hopeless(attempts: usize, timeout: Duration) -> Result<(), UpdateError> {
        tx.check(false)
    }

    let made = async |attempts, timeout| match hopeless(attempts, timeout).await {
        Err(UpdateError::Conflict { attempts, .. }) => attempts,
        other => panic!("{other:?}"),
    };
    assert_eq!(made(4, Duration::MAX).await, 4);
    assert_eq!(made(0, Duration::MAX).await, 1);
    assert_eq!(made(4, Duration::ZERO).await, 1);
    assert!(made(usize::MAX, Duration::from_millis(50)).await <= 51);
}

#[tokio::test]
async fn a_turn_takes_any_key_and_is_awaited_until_the_timeout() {
    #[optimistic_update(key = key, timeout = "100ms")]
    async fn in_turn(key: &str, work: &tokio::sync::Notify) -> Result<(), UpdateError> {
        work.notified().await;
        Ok(())
    }

    for key in [String::new(), "k".repeat(5_000)] {
        let (slow, quick) = Default::default();
        let mut first = Box::pin(in_turn(&key, &slow));
        assert!(poll!(&mut first).is_pending());
        let second = in_turn(&key, &quick).await;
        assert!(matches!(
            second,
            Err(UpdateError::Conflict { attempts: 0, .. })
        ));
        quick.notify_one();
        in_turn("another key", &quick).await.unwrap();
        slow.notify_one();
        first.await.unwrap();
    }
}

#[tokio::test]
async fn inner_updates_with_the_same_key_enter_and_take_turns() {
    #[optimistic_update(key = "nested")]
    async fn outer(cell: &AtomicU64) -> Result<(), UpdateError> {
        tokio::try_join!(inner(cell), inner(cell)).map(drop)
    }

    #[optimistic_update(key = "nested")]
    async fn inner(cell: &AtomicU64) -> Result<(), UpdateError> {
        let seen = cell.load(SeqCst);
        tokio::task::yield_now().await;
        cell.store(seen + 1, SeqCst);
        Ok(())
    }

    let cell = AtomicU64::new(0);
    tokio::try_join!(outer(&cell), outer(&cell)).unwrap();
    assert_eq!(cell.into_inner(), 4);
}

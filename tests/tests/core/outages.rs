use std::time::Instant;

use futures_util::future::join_all;
use futures_util::poll;
use lock_runtime::store::{Operation, STORE_TIMEOUT, Store, StoreError};
use lock_runtime::{LockError, MemoryStore};
use lock_tests::{eventually, soon};
use tokio::time::sleep;

use crate::support::{LONG, NOW, Remote, client, is_free, ms, until_waiters};

#[tokio::test]
async fn a_refusal_fails_even_a_caller_who_would_wait_for_ever() {
    let store = MemoryStore::new();
    let locks = client(&store).await;
    store.fail(StoreError::refused("no right"));
    let error = soon("it is refused", locks.lock("k").wait_forever().acquire())
        .await
        .unwrap_err();
    assert_eq!(
        error.to_string(),
        r#"lock "k" on backend "store": the store failed: no right"#
    );
}

#[tokio::test]
async fn an_outage_is_waited_out_and_never_called_busy() {
    let store = MemoryStore::new();
    let (locks, other) = (client(&store).await, client(&store).await);
    let held = other.lock("k").ttl(LONG).acquire().await.unwrap();
    let patient = tokio::spawn(locks.lock("k").wait_forever().acquire());
    until_waiters(&other, "k", 1).await;
    store.fail(StoreError::unavailable("down"));
    for (key, wait) in [("k", ms(1500)), ("free", NOW), ("free", ms(300))] {
        let outcome = locks.lock(key).wait(wait).acquire().await;
        assert!(
            matches!(outcome, Err(LockError::Backend { .. })),
            "{outcome:?}"
        );
    }
    assert!(matches!(
        held.release().await,
        Err(LockError::Backend { .. })
    ));
    store.recover();
    assert!(soon("the waiter enters", patient).await.unwrap().is_ok());
}

#[tokio::test]
async fn silence_ends_the_wait_after_the_store_timeout() {
    let store = Remote::default();
    let (locks, other) = (client(&store).await, client(&store.memory).await);
    store.pause();
    let started = Instant::now();
    let outcome = locks
        .lock("k")
        .wait(NOW)
        .hold_at_least(LONG)
        .acquire()
        .await;
    assert!(
        matches!(outcome, Err(LockError::Backend { .. })),
        "{outcome:?}"
    );
    assert!((STORE_TIMEOUT..STORE_TIMEOUT * 2).contains(&started.elapsed()));
    store.resume();
    eventually("the key is free", async || is_free(&other, "k").await).await;
}

#[tokio::test]
async fn a_body_keeps_its_result_when_the_release_fails() {
    let store = MemoryStore::new();
    let (locks, other) = (client(&store).await, client(&store).await);
    let outcome = locks.lock("k").ttl(LONG).run(async {
        store.fail(StoreError::unavailable("down"));
        7
    });
    assert_eq!(outcome.await.unwrap(), 7);
    store.recover();
    eventually("the key is free", async || is_free(&other, "k").await).await;
}

#[tokio::test]
async fn a_renewal_goes_round_dead_connections() {
    let store = Remote::default();
    let locks = client(&store).await;
    let guard = locks
        .lock("k")
        .ttl(ms(3000))
        .renew()
        .acquire()
        .await
        .unwrap();
    store.swallow(2);
    sleep(ms(3500)).await;
    guard.release().await.unwrap();

    let renewals = || store.count(|operation| matches!(operation, Operation::Renew { .. }));
    let at_release = renewals();
    sleep(ms(1200)).await;
    assert_eq!(renewals(), at_release);
}

#[tokio::test]
async fn a_lease_counts_from_the_request_and_a_late_renewal_does_not_revive_it() {
    let store = Remote::default();
    let locks = client(&store).await;
    store.pause();
    let acquire = tokio::spawn(locks.lock("slow").ttl(ms(9000)).acquire());
    eventually("the acquire is sent", async || store.acquires() == 1).await;
    sleep(ms(1000)).await;
    store.resume();
    assert!(acquire.await.unwrap().unwrap().remaining() < ms(8000));

    let guard = locks
        .lock("k")
        .ttl(ms(1000))
        .renew()
        .acquire()
        .await
        .unwrap();
    store.pause();
    soon("the lease ends", guard.lost()).await;
    store.resume();
    sleep(ms(100)).await;
    assert!(!guard.is_held());
}

#[tokio::test]
async fn releases_that_hang_cost_no_other_hold_its_lease() {
    let locks = client(&Remote::hanging_on_release_of("lock:bad")).await;
    let good = locks
        .lock("good")
        .ttl(ms(2000))
        .renew()
        .acquire()
        .await
        .unwrap();
    let bad = join_all((0..10).map(|n| locks.lock(format!("bad{n}")).acquire())).await;
    for guard in bad {
        drop(guard.unwrap());
        sleep(ms(400)).await;
    }
    assert!(good.is_held());
}

#[tokio::test]
async fn a_stray_acquire_with_a_shorter_ttl_does_not_cut_a_later_hold() {
    let store = Remote::default();
    let (locks, other) = (client(&store).await, client(&store.memory).await);
    store.swallow(1);
    let mut short = Box::pin(locks.lock("k").ttl(ms(100)).acquire());
    assert!(poll!(&mut short).is_pending());
    eventually("the acquire is sent", async || store.acquires() == 1).await;
    drop(short);
    let long = locks.lock("k").acquire().await.unwrap();

    store.memory.execute(&store.batches()[0]).await.unwrap();
    sleep(ms(300)).await;
    assert!(long.is_held() && !is_free(&other, "k").await);
}

use std::future::pending;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use futures_util::future::join_all;
use lock_runtime::{LockError, LockRequest, OnLost};
use lock_tests::soon;
use tokio::sync::Barrier;

use crate::support::{NOW, is_free, ms, two_clients};

#[tokio::test]
async fn an_inner_call_borrows_the_lease_and_leaves_it_held() {
    let (locks, other) = two_clients().await;
    let lock = || locks.lock("k").wait(NOW);
    let outer = lock().run_with(async |outer| {
        let inner = lock()
            .run(lock().run_with(async |lease| lease.token()))
            .await;
        assert_eq!(inner.unwrap().unwrap(), outer.token());
        assert_eq!(
            lock().run_blocking(|lease| lease.token()).unwrap(),
            outer.token()
        );
        assert!(outer.is_held() && !is_free(&other, "k").await);
    });
    outer.await.unwrap();
    lock()
        .run_blocking(|_| lock().run_blocking(|_| ()))
        .unwrap()
        .unwrap();
    assert!(is_free(&other, "k").await);
}

#[tokio::test]
async fn joined_inner_calls_exclude_each_other_unless_they_read() {
    let (locks, _) = two_clients().await;
    let (count, together) = (AtomicU32::new(0), Barrier::new(2));
    let add = || {
        locks.lock("k").run(async {
            let seen = count.load(SeqCst);
            tokio::task::yield_now().await;
            count.store(seen + 1, SeqCst);
        })
    };
    let read = || locks.lock("k").shared().run(together.wait());
    let outer = locks.lock("k").run(async {
        assert!(
            join_all((0..300).map(|_| add()))
                .await
                .iter()
                .all(Result::is_ok)
        );
        tokio::try_join!(read(), read()).unwrap();
    });
    soon("the siblings are done", outer).await.unwrap();
    assert_eq!(count.load(SeqCst), 300);
}

#[tokio::test]
async fn a_wait_for_a_sibling_is_bounded() {
    let (locks, _) = two_clients().await;
    let siblings = async {
        let refused = async {
            let waited = locks.lock("k").wait(ms(50)).run(async {}).await;
            assert!(matches!(waited, Err(LockError::Busy { .. })));
            let blocked = locks.lock("k").run_blocking(|_| ());
            assert!(matches!(blocked, Err(LockError::Deadlock { .. })));
        };
        tokio::select! {
            biased;
            _ = locks.lock("k").run(pending::<()>()) => unreachable!(),
            () = refused => {}
        }
    };
    soon("both are refused", locks.lock("k").run(siblings))
        .await
        .unwrap();
}

#[tokio::test]
async fn a_spawned_task_and_another_client_inherit_nothing() {
    let (locks, other) = two_clients().await;
    let outer = locks.lock("k").run(async {
        let spawned = tokio::spawn(locks.lock("k").wait(NOW).run(async {})).await;
        assert!(matches!(spawned.unwrap(), Err(LockError::Busy { .. })));
        assert!(!is_free(&other, "k").await);
    });
    outer.await.unwrap();
}

#[test]
fn a_task_on_a_runtime_inside_the_body_inherits_nothing() {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .build()
        .unwrap();
    let (locks, _) = runtime.block_on(two_clients());
    let inner = || locks.lock("k").wait(NOW).run(async {});
    let outer = locks.lock("k").run_blocking(|_| {
        runtime.block_on(inner()).unwrap();
        runtime.block_on(runtime.spawn(inner())).unwrap()
    });
    assert!(matches!(outer.unwrap(), Err(LockError::Busy { .. })));
}

#[tokio::test]
async fn a_stronger_mode_inside_a_weaker_one_is_a_deadlock() {
    type Mode = fn(LockRequest) -> LockRequest;
    let modes: [Mode; 4] = [|r| r, |r| r.shared(), |r| r.permits(1), |r| r.permits(3)];
    let allowed = [
        [true, true, true, true],
        [false, true, false, false],
        [false, false, true, true],
        [false, false, false, true],
    ];
    let (locks, _) = two_clients().await;
    for (outer, allowed) in modes.iter().zip(allowed) {
        for (inner, allowed) in modes.iter().zip(allowed) {
            let inner = inner(locks.lock("k").wait_forever()).run(async {});
            match soon("the inner call ends", outer(locks.lock("k")).run(inner))
                .await
                .unwrap()
            {
                Ok(()) => assert!(allowed),
                Err(error) => assert!(!allowed && matches!(error, LockError::Deadlock { .. })),
            }
        }
    }
}

#[tokio::test]
async fn a_guard_inside_a_call_with_its_key_is_a_deadlock() {
    let (locks, _) = two_clients().await;
    let outcome = soon(
        "the guard is refused",
        locks
            .lock("k")
            .run(locks.lock("k").wait_forever().acquire()),
    )
    .await;
    assert!(matches!(outcome.unwrap(), Err(LockError::Deadlock { .. })));
}

#[tokio::test]
async fn an_inner_call_acquires_and_releases_only_the_keys_that_are_new() {
    let (locks, other) = two_clients().await;
    let outer = locks.lock_all(["b", "d"]).run_with(async |outer| {
        let inner = locks.lock_all(["c", "b", "a"]).run_with(async |inner| {
            assert_eq!(
                inner.tokens().map(|(key, _)| key).collect::<String>(),
                "abc"
            );
            assert_eq!(inner.token_for("b"), outer.token_for("b"));
            assert!(!is_free(&other, "a").await);
        });
        inner.await.unwrap();
        assert!(is_free(&other, "a").await && is_free(&other, "c").await);
        assert!(!is_free(&other, "b").await);
    });
    outer.await.unwrap();
}

#[tokio::test]
async fn a_condition_may_call_guarded_code() {
    let (locks, _) = two_clients().await;
    let guard = locks
        .lock("k")
        .wait(NOW)
        .acquire_when(|| is_free(&locks, "k"))
        .await;
    assert!(guard.unwrap().is_held());
}

#[tokio::test]
async fn an_inner_minimum_hold_is_refused_rather_than_dropped() {
    let (locks, _) = two_clients().await;
    let job = || locks.lock("k").hold_at_least(ms(60_000));
    let outcome = locks.lock("k").run(job().run(async {})).await.unwrap();
    assert!(matches!(outcome, Err(LockError::InvalidOption { .. })));
    job().run(job().run(async {})).await.unwrap().unwrap();
}

#[tokio::test]
async fn after_the_outer_lease_only_an_inner_call_that_must_finish_runs() {
    let (locks, _) = two_clients().await;
    let finishing = || locks.lock("k").ttl(ms(300)).on_lost(OnLost::Finish);
    let outer = finishing().run_with(async |lease| {
        lease.lost().await;
        let plain = locks.lock("k").run_blocking(|_| panic!("ran"));
        let waited = locks.lock("k").run(async { panic!("ran") }).await;
        assert!(matches!(
            (plain, waited),
            (Err(LockError::Lost { .. }), Err(LockError::Lost { .. }))
        ));
        finishing().run(async { 7 }).await
    });
    assert_eq!(soon("the call ends", outer).await.unwrap().unwrap(), 7);
}

//! The fence among roles, stores and failing holders. Its basic rules are tested with the updates.

#![deny(warnings)]

mod database;
mod roles;
mod stale;
mod stores;
mod two_holders;

use lock_runtime::{Lease, Locks, UpdateError};

async fn connect(url: &str) -> Locks {
    let builder = Locks::builder().backend("main", url);
    builder.connect().await.unwrap()
}

/// The leases of so many holds of the keys `k` and `l`, one after another. All have ended.
async fn holders<const N: usize>() -> [Lease; N] {
    let (locks, mut leases) = (connect("memory://").await, Vec::new());
    for _ in 0..N {
        let request = locks.lock_all(["k", "l"]);
        leases.push(request.run_with(async |lease| lease).await.unwrap());
    }
    leases.try_into().unwrap()
}

async fn past_lease(locks: &Locks) -> Lease {
    let request = locks.lock("k");
    request.run_with(async |lease| lease).await.unwrap()
}

#[track_caller]
fn assert_fenced(outcome: Result<(), UpdateError>, by: i64) {
    let is_fenced = matches!(outcome, Err(UpdateError::Fenced { latest, .. }) if latest == by);
    assert!(is_fenced, "{outcome:?}");
}

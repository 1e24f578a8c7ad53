//! Faults after which no client can prevent two holders. The fence keeps the data right.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use lock_runtime::store::Dialect;
use lock_runtime::{Guard, Locks};
use lock_tests::{Folder, MySql, Postgres, Replicate, Replicated, Settings};

use crate::database::Db;
use crate::{assert_fenced, connect, past_lease};

/// Unrenewed, so that its holder does not hear from the store again.
const TTL: Duration = Duration::from_secs(600);

async fn acquire(locks: &Locks) -> Guard {
    locks.lock("k").ttl(TTL).acquire().await.unwrap()
}

/// The new holder commits, and then the old one tries to, while both leases stand.
async fn the_later_holder_wins(db: &Db, old: &Guard, locks: &Locks) {
    let new = acquire(locks).await;
    assert!(old.is_held() && new.is_held());
    db.write(&new, 2).await.unwrap();
    assert_fenced(db.write(old, 1).await, new.token());
    assert_eq!(db.value().await, 2);

    new.release().await.unwrap();
    db.write(&past_lease(locks).await, 3).await.unwrap();
}

async fn a_lagging_replica_is_promoted<S: Replicate>(dialect: Dialect) {
    let (db, store) = (Db::create(dialect).await, Replicated::<S>::start());
    let before = connect(&store.url()).await;
    past_lease(&before).await;
    store.lag();
    // More grants than Postgres logs ahead for a sequence.
    for _ in 0..50 {
        past_lease(&before).await;
    }
    let old = acquire(&before).await;
    db.write(&old, 1).await.unwrap();
    store.fail_over();
    the_later_holder_wins(&db, &old, &connect(&store.url()).await).await;
}

#[tokio::test]
async fn a_lagging_postgres_standby_is_promoted() {
    a_lagging_replica_is_promoted::<Postgres>(Dialect::Postgres).await;
}

#[tokio::test]
async fn a_lagging_mariadb_replica_is_promoted() {
    a_lagging_replica_is_promoted::<MySql>(Dialect::MySql).await;
}

#[tokio::test]
async fn the_servers_clock_steps_forward_and_back() {
    let folder = Folder::new();
    // The server runs as another user, and must never see half a file.
    fs::set_permissions(folder.path(), Permissions::from_mode(0o755)).unwrap();
    let step_to = |offset| {
        let (next, clock) = (folder.write("next", offset), folder.file("clock"));
        fs::set_permissions(&next, Permissions::from_mode(0o644)).unwrap();
        fs::rename(next, &clock).unwrap();
        clock
    };
    let server = Postgres::with(
        Settings::new()
            .env("LD_PRELOAD", "/usr/$LIB/faketime/libfaketime.so.1")
            .env("FAKETIME_TIMESTAMP_FILE", step_to("+0"))
            .env("FAKETIME_NO_CACHE", 1)
            .env("FAKETIME_DONT_FAKE_MONOTONIC", 1),
    );
    let db = Db::create(Dialect::Postgres).await;
    let (before, after) = (connect(&server.url()).await, connect(&server.url()).await);

    let old = acquire(&before).await;
    db.write(&old, 1).await.unwrap();
    step_to("+1h");
    the_later_holder_wins(&db, &old, &after).await;

    let ahead = past_lease(&after).await;
    step_to("+0");
    let behind = past_lease(&after).await;
    db.write(&behind, 4).await.unwrap();
    assert_fenced(db.write(&ahead, 5).await, behind.token());
}

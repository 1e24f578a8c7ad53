//! A lock that moves from one store to another.

use lock_runtime::UpdateError;
use lock_runtime::store::Dialect;
use lock_tests::{Folder, Redis, ZooKeeper};

use crate::database::{ALL, Db};
use crate::{assert_fenced, connect, past_lease};

#[tokio::test]
async fn tokens_of_stores_with_a_clock_compare() {
    let (redis, folder) = (Redis::start(), Folder::new());
    let mut stores = Vec::new();
    for url in [
        redis.url(),
        Db::create(Dialect::Postgres).await.url,
        format!("sqlite://{}", folder.file("locks.db")),
        Db::create(Dialect::MySql).await.url,
        "memory://".to_owned(),
    ] {
        stores.push(connect(&url).await);
    }
    for dialect in ALL {
        let db = Db::create(dialect).await;
        let mut stale = past_lease(&stores[0]).await;
        for locks in stores.iter().chain(&stores) {
            let lease = past_lease(locks).await;
            db.write(&lease, 1).await.unwrap();
            assert_fenced(db.write(&stale, 2).await, lease.token());
            stale = lease;
        }
    }
}

#[tokio::test]
async fn a_move_to_zookeeper_is_explained_and_a_reset_lets_it_commit() {
    let zookeeper = ZooKeeper::start();
    let moved = past_lease(&connect(&zookeeper.url()).await).await;
    for dialect in ALL {
        let db = Db::create(dialect).await;
        let before = past_lease(&connect(&db.url).await).await;
        db.write(&before, 1).await.unwrap();
        let error = db.write(&moved, 2).await.unwrap_err();
        assert!(
            error.to_string().contains("another kind of store"),
            "{error}"
        );
        let UpdateError::Fenced { key, latest, .. } = error else {
            panic!("{error:?}");
        };

        assert_eq!(db.number(&dialect.reset_fence(&key, latest + 1)).await, 0);
        assert_eq!(db.number(&dialect.reset_fence(&key, latest)).await, 1);
        db.write(&moved, 2).await.unwrap();
    }
}

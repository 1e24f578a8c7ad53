//! Rows and files that another transaction, or a frozen client, has locked.

use std::time::{Duration, Instant};

use futures_util::poll;
use lock_runtime::store::{Dialect, Mode, Operation, Reply, StoreErrorKind, WAITER_TTL};
use lock_tests::{Postgres, Settings, eventually, soon};
use sqlx::{Connection, Executor, MySqlConnection, PgConnection, SqliteConnection};

use crate::fixture::{Bare, Db, HOUR, RENEW, acquire, take, token};

/// Locks the row of the key `b`, until the result is dropped.
async fn lock_row_b(db: &Db) -> Box<dyn Send> {
    let lock = "BEGIN; SELECT 1 FROM lock_leases WHERE lock_key = 'b' FOR UPDATE";
    if db.dialect() == Dialect::Postgres {
        let direct = db.direct_url();
        let mut connection = PgConnection::connect(&direct).await.unwrap();
        connection.execute(lock).await.unwrap();
        Box::new(connection)
    } else {
        let mut connection = MySqlConnection::connect(&db.url).await.unwrap();
        connection.execute(lock).await.unwrap();
        Box::new(connection)
    }
}

on!(a_locked_row_fails_only_its_own_requests: postgres, pgbouncer, mysql);
async fn a_locked_row_fails_only_its_own_requests(db: Db) {
    let (client, keys) = (Bare::open(&db.url).await, ["a", "b", "c"]);
    client.ask_all(&keys, acquire(Mode::Exclusive, HOUR)).await;
    let outsider = lock_row_b(&db).await;

    for operation in [RENEW, RENEW, Operation::Release] {
        let answers = soon("the batch is answered", client.ask_all(&keys, operation)).await;
        let [Ok(a), Err(error), Ok(c)] = &answers[..] else {
            panic!("{answers:?}")
        };
        assert!(a == c && *a != Reply::Gone, "{answers:?}");
        assert_eq!(error.kind(), StoreErrorKind::Unavailable);
        assert!(
            error.to_string().contains("locked the key's row"),
            "{error}"
        );
    }

    drop(outsider);
    eventually("the row can be renewed", async || {
        matches!(
            client.ask_all(&keys, RENEW).await[1],
            Ok(Reply::Renewed { .. })
        )
    })
    .await;
}

on!(a_locked_row_does_not_stop_the_sweep: postgres, mysql);
async fn a_locked_row_does_not_stop_the_sweep(db: Db) {
    let (client, ask) = (
        Bare::open(&db.url).await,
        acquire(Mode::Exclusive, WAITER_TTL),
    );
    client.ask_all(&["a", "b", "c"], ask).await;
    let _outsider = lock_row_b(&db).await;
    eventually("only the locked row is left", async || db.rows().await <= 1).await;
}

on!(a_locked_file_is_an_error_that_passes: sqlite);
async fn a_locked_file_is_an_error_that_passes(db: Db) {
    let client = Bare::open(&db.url).await;
    let mut outsider = SqliteConnection::connect(&db.url).await.unwrap();
    outsider.execute("BEGIN IMMEDIATE").await.unwrap();
    let answers = client
        .ask_all(&["key"], acquire(Mode::Exclusive, HOUR))
        .await;
    let error = answers[0].as_ref().unwrap_err();
    assert_eq!(error.kind(), StoreErrorKind::Unavailable);
    assert!(error.to_string().contains("locked"), "{error}");

    outsider.execute("ROLLBACK").await.unwrap();
    token(client.ask("key", acquire(Mode::Exclusive, HOUR)).await);
}

on!(connecting_outwaits_a_locked_file: sqlite);
async fn connecting_outwaits_a_locked_file(db: Db) {
    let mut outsider = SqliteConnection::connect(&format!("{}?mode=rwc", db.url))
        .await
        .unwrap();
    outsider.execute("BEGIN EXCLUSIVE").await.unwrap();
    let unlock = async {
        // Longer than any one request waits.
        tokio::time::sleep(Duration::from_secs(3)).await;
        outsider.execute("ROLLBACK").await.unwrap();
    };
    let (locks, ()) = tokio::join!(db.locks(), unlock);
    take(&locks, "key").await;
}

/// The number that a query gives on MySQL, with what open transactions have written.
async fn uncommitted(db: &Db, query: &str) -> usize {
    let level = "SET SESSION TRANSACTION ISOLATION LEVEL READ UNCOMMITTED";
    db.number(&format!("{level}; {query}")).await
}

/// Runs a batch until its transaction has changed the query's number, and leaves it unanswered.
async fn poll_until_changed(batch: &mut (impl Future + Unpin), db: &Db, query: &str, from: usize) {
    while uncommitted(db, query).await == from {
        assert!(poll!(&mut *batch).is_pending());
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

on!(a_client_frozen_after_a_failed_script_is_hung_up_on: mysql);
async fn a_client_frozen_after_a_failed_script_is_hung_up_on(db: Db) {
    let (frozen, other) = (Bare::open(&db.url).await, Bare::open(&db.url).await);
    let ask = acquire(Mode::Shared, HOUR);
    other.ask("b", ask).await;
    let _outsider = lock_row_b(&db).await;
    // Row `a` is written before the script fails on `b`.
    let batch = [frozen.request("a", 0, ask), frozen.request("b", 1, ask)];
    let mut unread = frozen.store.execute(&batch);
    let written = "SELECT count(*) FROM lock_leases WHERE lock_key = 'a'";
    poll_until_changed(&mut unread, &db, written, 0).await;
    let started = Instant::now();
    eventually("it is granted", async || {
        other.ask_all(&["a"], ask).await[0].is_ok()
    })
    .await;
    assert!(started.elapsed() < Duration::from_secs(12));
}

on!(a_client_frozen_after_one_failed_append_frees_its_counter: mysql);
async fn a_client_frozen_after_one_failed_append_frees_its_counter(db: Db) {
    let (frozen, other) = (Bare::open(&db.url).await, Bare::open(&db.url).await);
    let ask = acquire(Mode::Shared, HOUR);
    other.ask("b", ask).await;
    let _outsider = lock_row_b(&db).await;
    let raised = "SELECT sum(counter) FROM lock_leases_tokens";
    let before = uncommitted(&db, raised).await;
    let batch = [frozen.request("b", 0, ask)];
    let mut unread = frozen.store.execute(&batch);
    poll_until_changed(&mut unread, &db, raised, before).await;
    let started = Instant::now();
    eventually("the counter is rolled back", async || {
        uncommitted(&db, raised).await == before
    })
    .await;
    assert!(started.elapsed() < Duration::from_secs(12));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_frozen_under_a_large_answer_keeps_no_row_locked() {
    let server = Postgres::with(Settings::new().set("unix_socket_directories", "."));
    let access = "local all postgres trust\nhost all postgres 127.0.0.1/32 trust\n";
    server.folder().write("hba.conf", access);
    server.restart();
    let (socket, port) = (server.folder().file("data"), server.port());
    let url = format!("postgres://postgres@/postgres?host={socket}&port={port}");
    let frozen = Bare::open(&url).await;
    let keys: Vec<_> = (0..512).map(|key| key.to_string()).collect();
    frozen.ask_all(&keys, acquire(Mode::Exclusive, HOUR)).await;
    // Each journal gains 2,000 bytes that mean nothing, for an answer of a megabyte.
    let pad = "UPDATE lock_leases SET journal = repeat(E'@1 1\\n', 400) || journal";
    server.sql("postgres", pad);
    let versions = || server.sql("postgres", "SELECT sum(version) FROM lock_leases");
    let before = versions();

    let requests = keys.iter().zip(0..);
    let batch: Vec<_> = requests
        .map(|(key, serial)| frozen.request(key, serial, RENEW))
        .collect();
    let mut unread = frozen.store.execute(&batch);
    // The sweep may have opened a second connection, which has yet to prepare the statement. So the
    // client freezes only once the server is running it.
    let running = "SELECT count(*) FROM pg_stat_activity
                   WHERE state = 'active' AND query LIKE 'WITH appended%'";
    eventually("the renewals are committed", async || {
        let is_running = server.sql("postgres", running).trim() != "0";
        let is_committed = versions() != before;
        if !is_running && !is_committed {
            assert!(poll!(&mut unread).is_pending());
        }
        is_committed
    })
    .await;
    let answers = unread.await.unwrap();
    assert!(
        answers
            .iter()
            .all(|answer| matches!(answer, Ok(Reply::Renewed { .. })))
    );
}

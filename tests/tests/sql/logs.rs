//! What the stores log. A blocked log must not stall renewals, so only the log thread may write.

use std::process::Command;
use std::time::Duration;

use lock_runtime::store::{Dialect, Mode, Reply, Wakeup};
use lock_tests::eventually;
use sqlx::postgres::PgConnectOptions;
use sqlx::{ConnectOptions, Connection, Executor, PgConnection};
use tracing::Level;

use crate::fixture::{Bare, Db, HOUR, acquire, child_input, connect, run_as_child, take};

/// Returns the log of a process that runs the calling test with `input`.
fn log_of_child(input: &str) -> String {
    run_as_child(&mut Command::new("env"), input)
}

fn print_log() {
    tracing_subscriber::fmt()
        .with_max_level(Level::TRACE)
        .init();
    tracing::info!("the log works");
}

#[tokio::test]
async fn sqlx_logs_no_statement_notice_or_lost_connection() {
    if let Some(urls) = child_input() {
        print_log();
        for url in urls.split(' ') {
            take(&connect(url).await.unwrap(), "key").await;
        }
        return lose_the_listener(urls.split(' ').next().unwrap()).await;
    }
    let dbs = [Db::postgres(), Db::pgbouncer(), Db::mysql(), Db::sqlite()];
    for postgres in &dbs[..2] {
        // Creating the other half of the schema draws a notice.
        postgres.sql("CREATE SEQUENCE lock_leases_tokens").await;
    }
    let log = log_of_child(&dbs.each_ref().map(|db| &*db.url).join(" "));
    // This one cannot be switched off. The runtime passes it to the log thread.
    let unavoidable = "not performing TLS upgrade";
    let is_sqlx = |line: &str| line.contains(" sqlx") && !line.contains(unavoidable);
    assert!(
        log.contains("the log works") && !log.lines().any(is_sqlx),
        "{log}"
    );
}

async fn lose_the_listener(url: &str) {
    let (holder, waiter) = (Bare::open(url).await, Bare::open(url).await);
    let ask = acquire(Mode::Exclusive, HOUR);
    holder.ask("key", ask).await;
    // Without a password, parsing would look for `.pgpass` and log that.
    let options: PgConnectOptions = url.replace('@', ":unused@").parse().unwrap();
    let options = options.disable_statement_logging();
    let mut operator = PgConnection::connect_with(&options).await.unwrap();
    for _ in 0..2 {
        eventually("the waiter listens", async || {
            matches!(
                waiter.ask("key", ask).await,
                Reply::Busy {
                    wakeup: Wakeup::Pushed,
                    ..
                }
            )
        })
        .await;
        let end = "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity
                   WHERE datname = current_database() AND query ~ '^LISTEN'";
        operator.execute(end).await.unwrap();
    }
}

#[tokio::test]
async fn a_role_that_may_not_raise_the_sequence_is_told_the_grant() {
    if let Some(url) = child_input() {
        print_log();
        take(&connect(&url).await.unwrap(), "key").await;
        // The log thread writes by itself.
        return tokio::time::sleep(Duration::from_secs(1)).await;
    }
    let db = Db::postgres();
    let role = db.role("secret").await;
    let schema = Dialect::Postgres.schema(Dialect::DEFAULT_TABLE).unwrap();
    db.sql(&(schema + &db.grants(&role))).await;
    let log = log_of_child(&db.url_as(&role, "secret"));
    let grant = format!(r#"GRANT UPDATE ON SEQUENCE "public"."lock_leases_tokens" TO {role}"#);
    assert_eq!(log.matches(&grant).count(), 1, "{log}");
}

//! What the stores log. A blocked log must not stall renewals, so only the log thread may write.

use std::process::Command;
use std::time::Duration;

use lock_runtime::store::Dialect;
use tracing::Level;

use crate::fixture::{Db, child_input, connect, run_as_child, take};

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

/// SQLite's statements run on a thread of sqlx's, which would call the subscriber directly.
#[tokio::test]
async fn no_statement_is_logged() {
    if let Some(url) = child_input() {
        print_log();
        take(&connect(&url).await.unwrap(), "key").await;
        return;
    }
    let db = Db::sqlite();
    let log = log_of_child(&db.url);
    assert!(
        log.contains("the log works") && !log.contains(" sqlx"),
        "{log}"
    );
}

on!(the_server_is_told_to_send_no_notices: postgres, pgbouncer);
async fn the_server_is_told_to_send_no_notices(db: Db) {
    let locks = db.locks().await;
    db.sql(
        "ALTER TABLE lock_leases
         ADD CHECK (current_setting('client_min_messages') = 'error') NOT VALID",
    )
    .await;
    take(&locks, "key").await;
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

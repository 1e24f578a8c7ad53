//! Postgres has one fence, whatever the role, the search path or the pooler.

use lock_runtime::store::Dialect;
use lock_runtime::{Lease, UpdateError};
use lock_tests::{PgBouncer, Settings};

use crate::database::{Db, POSTGRES};
use crate::{assert_fenced, holders};

/// As release 0.1 creates it, in the first schema of the search path.
const OLD_TABLE: &str =
    "CREATE TABLE lock_fences (lock_key bytea PRIMARY KEY, token bigint NOT NULL)";

async fn database() -> Db {
    let admin = Db::create(Dialect::Postgres).await;
    admin
        .run("REVOKE CREATE ON SCHEMA public FROM PUBLIC")
        .await;
    admin
}

/// A new role with a schema of its own, which comes first in its search path.
async fn role(admin: &Db, name: &str) -> Db {
    let sql = format!(
        "CREATE ROLE {name} LOGIN PASSWORD 'secret'; CREATE SCHEMA AUTHORIZATION {name};
         GRANT ALL ON cell TO {name}"
    );
    admin.run(&sql).await;
    admin.as_user(name).await
}

/// The fence of release 0.1. It passes if this returns the lease's own token.
async fn old_fence(db: &Db, lease: &Lease) -> i64 {
    let sql = format!(
        "INSERT INTO lock_fences VALUES ('lock:k', {}) ON CONFLICT (lock_key)
         DO UPDATE SET token = GREATEST(lock_fences.token, excluded.token) RETURNING token",
        lease.token()
    );
    db.number(&sql).await
}

#[track_caller]
fn assert_refused(outcome: Result<(), UpdateError>, advice: &str) {
    let is_refused =
        matches!(&outcome, Err(UpdateError::Database { reason, .. }) if reason.contains(advice));
    assert!(is_refused, "{outcome:?}");
}

#[tokio::test]
async fn roles_with_schemas_of_their_own_share_the_fence() {
    let (admin, [stale, newer]) = (database().await, holders().await);
    let (ann, bob) = (role(&admin, "ann").await, role(&admin, "bob").await);
    let rights = "GRANT CREATE ON SCHEMA public TO ann, bob;
                  ALTER DEFAULT PRIVILEGES FOR ROLE ann GRANT ALL ON TABLES TO bob";
    admin.run(rights).await;

    ann.write(&newer, 2).await.unwrap();
    assert_fenced(bob.write(&stale, 1).await, newer.token());
    assert_eq!(admin.value().await, 2);
}

#[tokio::test]
async fn a_role_that_cannot_reach_the_fence_is_refused_until_a_migration_shares_it() {
    let (admin, [stale, newer]) = (database().await, holders().await);
    let (cat, dan) = (role(&admin, "cat").await, role(&admin, "dan").await);
    cat.write(&newer, 2).await.unwrap();
    assert_refused(dan.write(&stale, 1).await, "lockctl schema");

    admin.run(Dialect::Postgres.fence_schema()).await;
    assert_refused(dan.write(&stale, 1).await, "GRANT SELECT, INSERT, UPDATE");
    admin
        .run("GRANT SELECT, INSERT, UPDATE ON lock_fences TO cat, dan")
        .await;
    assert_fenced(dan.write(&stale, 1).await, newer.token());
    cat.write(&newer, 3).await.unwrap();
}

#[tokio::test]
async fn an_old_table_counts_and_is_raised_on_and_off_the_search_path() {
    let (admin, [first, second, third]) = (database().await, holders().await);
    admin.run("CREATE SCHEMA \"an 'old' one\"").await;
    let old_client = admin.twin().await;
    old_client
        .run("SET search_path = \"an 'old' one\", public")
        .await;
    old_client.run(OLD_TABLE).await;
    old_fence(&old_client, &second).await;

    assert_fenced(admin.write(&first, 1).await, second.token());
    admin.run(OLD_TABLE).await;
    assert_fenced(admin.write(&first, 1).await, second.token());
    admin.write(&third, 3).await.unwrap();
    assert_eq!(old_fence(&old_client, &second).await, third.token());
    assert_eq!(old_fence(&admin, &second).await, third.token());
}

#[tokio::test]
async fn a_table_of_a_lesser_role_runs_no_code_with_our_rights() {
    let (admin, [lease]) = (database().await, holders().await);
    admin.run(Dialect::Postgres.fence_schema()).await;
    let eve = role(&admin, "eve").await;
    eve.run(OLD_TABLE).await;
    let trigger =
        "CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''ran''; END';
                   CREATE TRIGGER fail BEFORE INSERT ON lock_fences EXECUTE FUNCTION fail()";
    eve.run(trigger).await;
    admin.write(&lease, 1).await.unwrap();
}

#[tokio::test]
async fn a_web_apis_role_cannot_touch_a_new_table_or_an_old_one() {
    POSTGRES.sql("postgres", "CREATE ROLE anon");
    for is_old in [false, true] {
        let (admin, [lease]) = (database().await, holders().await);
        admin
            .run("ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT ALL ON TABLES TO anon")
            .await;
        if is_old {
            admin.run(OLD_TABLE).await;
        }
        admin.write(&lease, 1).await.unwrap();
        let error = admin
            .try_run("SET ROLE anon; DELETE FROM lock_fences")
            .await
            .unwrap_err();
        assert!(error.to_string().contains("permission denied"), "{error}");
    }
}

#[tokio::test]
async fn clients_that_share_one_server_connection_behind_pgbouncer_are_fenced() {
    let (admin, [first, second, third]) = (database().await, holders().await);
    let settings = Settings::new()
        .set("default_pool_size", 1)
        .set("ignore_startup_parameters", "extra_float_digits");
    let pooler = PgBouncer::with(&POSTGRES, settings);
    let url = pooler.url_of(admin.url.rsplit('/').next().unwrap());
    let (one, other) = (Db::open(&url).await, Db::open(&url).await);

    one.write(&second, 2).await.unwrap();
    assert_fenced(other.write(&first, 1).await, second.token());
    other.write(&third, 3).await.unwrap();
    assert_fenced(one.write(&second, 2).await, third.token());
    assert_eq!(admin.value().await, 3);
}

use lock_tests::{MySql, Postgres, Redis, Replicate, Replicated};

/// `add` stores a number, and `sum` adds up those that a server has.
fn only_lag_loses_writes<S: Replicate>(
    pair: &Replicated<S>,
    add: impl Fn(&S, u32),
    sum: impl Fn(&S) -> String,
) {
    add(pair.primary(), 1);
    pair.lag();
    add(pair.primary(), 10);
    pair.fail_over();
    assert_eq!(sum(pair.primary()), "1");

    pair.rejoin();
    add(pair.primary(), 100);
    pair.lag();
    add(pair.primary(), 1000);
    pair.fail_over_without_loss();
    assert_eq!(sum(pair.primary()), "1101");
}

#[test]
fn postgres_loses_only_what_a_lagging_standby_missed() {
    let pair = Replicated::<Postgres>::start();
    pair.primary().sql("postgres", "CREATE TABLE t (n int)");
    only_lag_loses_writes(
        &pair,
        |node, n| drop(node.sql("postgres", &format!("INSERT INTO t VALUES ({n})"))),
        |node| node.sql("postgres", "SELECT sum(n) FROM t"),
    );
}

#[test]
fn mariadb_loses_only_what_a_lagging_replica_missed() {
    let pair = Replicated::<MySql>::start();
    pair.primary().sql("test", "CREATE TABLE t (n int)");
    only_lag_loses_writes(
        &pair,
        |node, n| drop(node.sql("test", &format!("INSERT INTO t VALUES ({n})"))),
        |node| node.sql("test", "SELECT sum(n) FROM t"),
    );
}

#[test]
fn redis_loses_only_what_a_lagging_replica_missed() {
    only_lag_loses_writes(
        &Replicated::<Redis>::start(),
        |node, n| node.call(&["INCRBY", "sum", &n.to_string()]),
        |node| node.call(&["GET", "sum"]),
    );
}

#[test]
fn a_moved_address_leaves_open_connections_with_the_old_server() {
    let pair = Replicated::<Redis>::start();
    let client = redis::Client::open(pair.url()).unwrap();
    let port_of = |connection: &mut redis::Connection| {
        let reply = redis::cmd("CONFIG")
            .arg("GET")
            .arg("port")
            .query(connection);
        let (_, port): (String, u16) = reply.unwrap();
        port
    };
    let (old, new) = (pair.primary().port(), pair.replica().port());
    let mut open = client.get_connection().unwrap();
    assert_eq!(port_of(&mut open), old);
    pair.promote();
    assert_eq!(port_of(&mut open), old);
    assert_eq!(port_of(&mut client.get_connection().unwrap()), new);
}

//! The inventory example, run as its readers run it.

use lock_tests::{MySql, Postgres, Redis, example, run};

fn assert_only_the_first_two_schemes_oversell(output: &str) {
    let table = output
        .lines()
        .skip_while(|line| !line.starts_with("scheme"))
        .skip(1);
    let oversold = table.map_while(|row| row.split_whitespace().nth(2));
    let oversells: Vec<_> = oversold.map(|units| units != "0").collect();
    assert_eq!(
        oversells,
        [true, true, false, false, false, false, false, false],
        "{output}"
    );
}

#[test]
fn it_needs_no_server() {
    assert_only_the_first_two_schemes_oversell(&run(&mut example("inventory")));
}

#[test]
fn it_takes_a_database_and_a_lock_store() {
    let (postgres, mysql, redis) = (Postgres::start(), MySql::start(), Redis::start());
    for database in [postgres.url(), mysql.url()] {
        let output = run(example("inventory").args([database, redis.url()]));
        assert_only_the_first_two_schemes_oversell(&output);
    }
}

#[test]
fn it_fails_when_a_safe_scheme_oversells() {
    let postgres = Postgres::start();
    let unshared_locks = example("inventory")
        .args([&postgres.url(), "memory://"])
        .output()
        .unwrap();
    let error = String::from_utf8_lossy(&unshared_locks.stderr);
    assert!(!unshared_locks.status.success());
    assert!(
        error.contains("distributed-lock did not sell exactly its stock"),
        "{error}"
    );
}

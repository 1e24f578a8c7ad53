//! The accounts and the counters, in a Postgres of their own that no fault touches.

use std::time::Duration;

use lock_tests::{Deployment, Kind};

use crate::history::{self, CounterWrite, Payment, Time};

pub const ACCOUNTS: usize = 8;
pub const COUNTERS: usize = 2;
pub const OPENING_BALANCE: i64 = 1_000_000;

/// A payment's commit is slow, and records a moment in its middle. Every write of a counter is
/// logged. No constraint stops a double payment or a lost write, so that the checker sees them.
const SCHEMA: &str = "
    CREATE TABLE accounts (id int PRIMARY KEY, balance bigint NOT NULL);
    CREATE TABLE payments (call bigint, payer int, payee int, amount bigint, committing timestamptz);
    CREATE INDEX ON payments (call);
    CREATE FUNCTION slow_commit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        PERFORM pg_sleep(0.03);
        UPDATE payments SET committing = clock_timestamp() WHERE call = NEW.call;
        PERFORM pg_sleep(0.005);
        RETURN NULL;
    END $$;
    CREATE CONSTRAINT TRIGGER slow_commit AFTER INSERT ON payments INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION slow_commit();

    CREATE TABLE counters (id int PRIMARY KEY, n bigint NOT NULL, call bigint NOT NULL);
    CREATE TABLE counter_writes (call bigint, landed timestamptz, previous bigint, increase bigint);
    CREATE FUNCTION log_write() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO counter_writes VALUES (NEW.call, clock_timestamp(), OLD.call, NEW.n - OLD.n);
        RETURN NULL;
    END $$;
    CREATE TRIGGER log_write AFTER UPDATE ON counters FOR EACH ROW EXECUTE FUNCTION log_write()";

pub struct Bank(Deployment);

impl Bank {
    pub fn open() -> Self {
        let bank = Self(Deployment::start(Kind::Postgres));
        bank.query(SCHEMA);
        bank.query(&format!(
            "INSERT INTO accounts SELECT generate_series(0, {ACCOUNTS} - 1), {OPENING_BALANCE};
             INSERT INTO counters SELECT generate_series(0, {COUNTERS} - 1), 0, 0"
        ));
        bank
    }

    pub fn url(&self) -> String {
        self.0.url()
    }

    pub fn balances(&self) -> Vec<i64> {
        let rows = self.query("SELECT balance FROM accounts ORDER BY id");
        rows.into_iter().map(|row| row[0]).collect()
    }

    pub fn payments(&self) -> Vec<Payment> {
        let rows = self.query(
            "SELECT call, payer, payee, amount, (extract(epoch FROM committing) * 1e6)::bigint
             FROM payments",
        );
        let payment = |row: Vec<i64>| Payment {
            call: row[0],
            from: row[1] as usize,
            to: row[2] as usize,
            amount: row[3],
            committing: monotonic(row[4]),
        };
        rows.into_iter().map(payment).collect()
    }

    pub fn counter_writes(&self) -> Vec<CounterWrite> {
        let rows = self.query(
            "SELECT call, (extract(epoch FROM landed) * 1e6)::bigint, previous, increase
             FROM counter_writes",
        );
        let write = |row: Vec<i64>| CounterWrite {
            call: row[0],
            landed: monotonic(row[1]),
            previous_call: row[2],
            increase: row[3],
        };
        rows.into_iter().map(write).collect()
    }

    fn query(&self, statements: &str) -> Vec<Vec<i64>> {
        query_numbers(&self.0, statements)
    }
}

/// Runs statements whose rows hold only integers.
pub fn query_numbers(database: &Deployment, statements: &str) -> Vec<Vec<i64>> {
    let number = |text: &str| text.parse().expect("a number");
    let row = |row: &String| row.split('\t').map(number).collect();
    database.sql(statements).iter().map(row).collect()
}

/// Converts microseconds since 1970 to the history's clock.
fn monotonic(wall_micros: i64) -> Time {
    // Read in this order, the two clocks can only make the result too early, never too late.
    let monotonic = history::now();
    let wall = std::time::UNIX_EPOCH.elapsed().expect("it is after 1970");
    monotonic + Duration::from_micros(wall_micros as u64) - wall
}

//! The script of a round, sent in one packet from `BEGIN` to `COMMIT`.
//!
//! There are no sequences here. Each key belongs to one of a few counters, and a round that may
//! grant first raises its keys' counters, which locks them until the commit. Its token is the sum
//! of all counters. So the grants of a key draw their tokens one after another, whatever became
//! of its row in between, and small rounds on other counters still commit side by side.
//!
//! The sum also keeps up with the server's clock, so that tokens rise through a failover. A grant
//! adds what is missing to its own counter. Grants that run side by side each add it, so the sum
//! overshoots. A long way therefore goes to one extra counter instead, where they take turns.
//!
//! An error ends a script with its transaction open. The client rolls back at once, and in case it
//! is frozen, the script has first told the server to hang up after a second's silence.
//!
//! `read_only` does not bind a privileged user, so each script checks it: before it writes, and
//! again after its commit, since a server can be demoted at any moment.

use std::collections::BTreeSet;

use super::super::database::{Database, list};
use super::super::round::{Round, Stakes};
use super::{MySql, REST, WRITABLE};

/// How many counters the keys are spread over. Every release must use the same number.
const SLOTS: u32 = 17;

/// The counter that belongs to no key, and only makes up for time.
const CLOCK_SLOT: u32 = SLOTS;

/// The most microseconds that a key's counter makes up for. So the sum is never more than
/// [`SLOTS`] times this ahead of the clock.
const SHORT_WAY: u32 = 20_000;

impl MySql {
    pub(super) fn script(&self, round: &Round) -> String {
        let leases = &self.tables.leases;
        let mut statements = Vec::new();
        if round.stakes >= Stakes::Grant {
            let slots: BTreeSet<_> = round.appends.iter().map(|row| slot(&row.key)).collect();
            statements.push(self.raise(&slots));
        }
        if !round.appends.is_empty() {
            let keys = list(&round.appends, |row| bytes(&row.key));
            let rows = list(&round.appends, |row| {
                let (key, records) = (bytes(&row.key), bytes(&row.records));
                format!(
                    "({key},{},@now+{},CONCAT(@stamp,{records}))",
                    row.version, row.span
                )
            });
            statements.extend([
                self.stamp(),
                self.append(&rows),
                format!("SELECT version, journal FROM {leases} WHERE lock_key IN ({keys})"),
            ]);
        }
        for fold in &round.folds {
            let (key, seen, entries) = (bytes(&fold.key), bytes(&fold.seen), bytes(&fold.entries));
            let (length, end) = (fold.seen.len(), fold.expires_at);
            statements.push(format!(
                "UPDATE {leases} SET expires_at = IF(LENGTH(journal) = {length}, {end}, expires_at),
                     journal = CONCAT({entries}, SUBSTRING(journal, {length} + 1))
                 WHERE lock_key = {key} AND LEFT(journal, {length}) = {seen} AND {WRITABLE}"
            ));
        }
        if !round.deletes.is_empty() {
            let keys = list(&round.deletes, |row| bytes(&row.key));
            let versions = list(&round.deletes, |row| row.version.to_string());
            // Left to itself it scans a small table, and waits for every locked row in it. Only
            // the form for several tables takes the hint.
            let from = match round.deletes.len() {
                1 => format!("FROM {leases}"),
                _ => format!("{leases} FROM {leases} FORCE INDEX (PRIMARY)"),
            };
            statements.push(format!(
                "DELETE {from} WHERE lock_key IN ({keys}) AND version IN ({versions}) AND {WRITABLE}"
            ));
        }
        match &statements[..] {
            [only] if round.appends.is_empty() => only.clone(),
            all => format!(
                "SET wait_timeout = 1; BEGIN; {}; COMMIT;
                 SET wait_timeout = {REST}; SELECT 1 FROM DUAL WHERE NOT ({WRITABLE})",
                all.join(";")
            ),
        }
    }

    /// Raises and locks the counters, in order. There is at least one.
    fn raise(&self, slots: &BTreeSet<u32>) -> String {
        let (tokens, now) = (&self.tables.tokens, Self::NOW);
        let own = slots.first().expect("a grant is an append");
        let rows = list(slots, |slot| format!("({slot},1)"));
        format!(
            "SELECT {now} - COALESCE(SUM(counter), 0), COALESCE(SUM(counter * (slot = {own})), 0),
                 COALESCE(SUM(counter * (slot = {CLOCK_SLOT})), 0)
             INTO @behind, @own, @clock FROM {tokens};
             INSERT INTO {tokens} VALUES {rows}, (IF(@behind > {SHORT_WAY}, {CLOCK_SLOT}, {own}),
                 @behind + IF(@behind > {SHORT_WAY}, @clock, @own))
             ON DUPLICATE KEY UPDATE counter = GREATEST(counter + 1, VALUES(counter))"
        )
    }

    /// Sets `@now` and `@stamp`.
    fn stamp(&self) -> String {
        let (tokens, now) = (&self.tables.tokens, Self::NOW);
        format!(
            "SELECT {now}, CAST(CONCAT(IF({WRITABLE}, '@', NULL),
                 COALESCE(SUM(counter), 1), ' ', {now}, x'0a') AS BINARY)
             INTO @now, @stamp FROM {tokens}"
        )
    }

    fn append(&self, rows: &str) -> String {
        let leases = &self.tables.leases;
        format!(
            "INSERT INTO {leases} (lock_key, version, expires_at, journal) VALUES {rows}
             ON DUPLICATE KEY UPDATE version = VALUES(version),
                 expires_at = GREATEST(expires_at, VALUES(expires_at)),
                 journal = CONCAT(journal, VALUES(journal))"
        )
    }
}

/// The counter of a key. Every release must pick the same one.
fn slot(key: &str) -> u32 {
    let hash = |hash: u32, byte| hash.wrapping_mul(33).wrapping_add(u32::from(byte));
    key.bytes().fold(0, hash) % SLOTS
}

pub(super) fn bytes(text: &str) -> String {
    MySql::bytes(text.as_bytes())
}

//! Keeping the token sequence up with the server's clock, so that tokens rise through a failover.
//!
//! Postgres cannot raise a sequence atomically: `setval` also lowers it, if someone else has moved
//! it since we looked. Two kinds of client can do that.
//!
//! - One that raises it too. Raising takes an advisory lock, which is given back before any row is
//!   written, so that commits still overlap.
//! - One that only calls `nextval`, once in each statement. A raise jumps by at least
//!   [`least_jump`], so a thousand statements would have to fit between our look and our `setval`.
//!   In case the server process stalled there for that long, it looks again and repairs the value.

use super::Postgres;

/// The first half of the advisory lock's key, "lock" in ASCII. The second is the sequence's oid.
const LOCK_CLASS: i32 = 0x6c6f_636b;

/// In microseconds. It is also how far a token can be ahead of the clock.
///
/// A jump makes a new row that is being inserted at that moment draw its token again. Batches
/// mean a busy store, so they jump further, and so less often.
fn least_jump(appends: usize) -> u32 {
    if appends > 1 { 20_000 } else { 1_000 }
}

/// An expression for the sequence's last value. One that is new or was restarted has none.
pub(super) fn last_value(sequence: &str) -> String {
    format!("coalesce(pg_sequence_last_value('{sequence}'), nextval('{sequence}'))")
}

/// A condition that raises the sequence and is always true, for a session of our own. If its
/// statement fails, the session may still have the lock.
pub(super) fn raise_in_statement(sequence: &str, appends: usize) -> String {
    let (raise, key) = raise(sequence, appends, "pg_advisory_lock");
    format!("(SELECT CASE {raise} ELSE pg_advisory_unlock({key}) END)")
}

/// A transaction that raises the sequence, for a pooled session, in which no lock may stay behind.
/// The commit of the grant that follows takes it to the disk.
pub(super) fn raise_in_transaction(sequence: &str, appends: usize) -> String {
    let (raise, _) = raise(sequence, appends, "pg_advisory_xact_lock");
    format!("SET LOCAL synchronous_commit = off; SELECT CASE {raise} END; BEGIN; COMMIT;")
}

/// The arms of a `CASE`, which is the only way to order calls in an expression, and the lock's key.
fn raise(sequence: &str, appends: usize, lock: &str) -> (String, String) {
    let (last, now, jump) = (last_value(sequence), Postgres::CLOCK, least_jump(appends));
    let key = format!("{LOCK_CLASS}, '{sequence}'::regclass::int");
    let set = format!("setval('{sequence}', greatest({last} + {jump}, {now})) IS NULL");
    let arms = format!(
        "WHEN {last} >= {now} OR NOT has_sequence_privilege('{sequence}', 'UPDATE') THEN true
         WHEN {lock}({key}) IS NULL THEN NULL
         WHEN CASE WHEN {last} < {now} THEN {set} END THEN NULL
         WHEN CASE WHEN {last} + {jump} < {now} THEN {set} END THEN NULL"
    );
    (arms, key)
}

//! No plain write is lost while the writers keep within their leases, cancelled or not.

use std::collections::HashSet;
use std::time::Duration;

use super::losses::Losses;
use super::{Verdict, Violation};
use crate::history::{CounterWrite, History};

/// Others see a write only once it has committed, which is a little after the time in the log.
const COMMIT_TIME: Duration = Duration::from_millis(250);

pub fn check(history: &History, verdict: &mut Verdict) {
    let losses = Losses::new(history);
    let is_late = |write: &&CounterWrite| {
        let hold = history.calls[&write.call].hold.as_ref();
        hold.is_some_and(|hold| write.landed + COMMIT_TIME > hold.lease_ends)
    };
    let writes = history.counter_writes.iter();
    let late: HashSet<_> = writes
        .clone()
        .filter(is_late)
        .map(|write| write.call)
        .collect();
    for write in writes.filter(|write| write.increase != 1) {
        let (lost, by) = (write.previous_call, write.call);
        if late.contains(&lost) || late.contains(&by) {
            verdict.late_writes += 1;
        } else {
            verdict.add(
                Violation::WriteLost(lost, by),
                losses.excuse_overlap(lost, by),
            );
        }
    }
}

//! Waits end, locks come free, and the workers recover.

use std::collections::BTreeSet;
use std::time::Duration;

use lock_runtime::store::STORE_TIMEOUT;

use super::safety::key_holds;
use super::{RECOVERY, SLACK, Violation};
use crate::history::{Call, History, Outcome, Time};
use crate::nemesis::Fault;
use crate::workload::Workload;

pub fn check(history: &History, violations: &mut Vec<Violation>) {
    check_waits(history, violations);
    check_progress(history, violations);
}

fn end_of_wait(call: &Call) -> Option<Time> {
    let entered = call.hold.as_ref().map(|hold| hold.entered);
    entered.or(call.end.as_ref().map(|(time, _)| *time))
}

fn check_waits(history: &History, violations: &mut Vec<Violation>) {
    let key_holds = key_holds(history);
    // A sale records no hold. Its commit shows that the database was in use, and not left locked.
    let sales = history.calls.values().filter_map(|call| match call.end {
        Some((time, Outcome::Done | Outcome::SoldOut)) if call.workload == Workload::Sale => {
            Some(time)
        }
        _ => None,
    });
    let sales: Vec<_> = sales.collect();
    // Such a key may be held for a caller that still waits for its next key.
    let several = history.calls.values().filter(|call| call.keys.len() > 1);
    let taken_with_others: BTreeSet<_> = several.flat_map(|call| &call.keys).collect();
    for (&id, call) in &history.calls {
        let Some(end) = end_of_wait(call) else {
            continue;
        };
        let faults = history.faults.iter();
        let faults = faults.filter(|injection| injection.fault.reaches(call.workload));
        let frozen = faults.clone().any(|injection| {
            injection.fault == Fault::FreezeWorker && injection.overlaps(call.asked, end)
        });
        if !frozen && end > call.asked + call.workload.wait() + STORE_TIMEOUT + SLACK {
            violations.push(Violation::WaitOverrun(id));
        }
        if let [key] = &call.keys[..]
            && !taken_with_others.contains(key)
        {
            let holds = key_holds.get(key.as_str()).into_iter().flatten();
            let holds = holds.map(|hold| (hold.entered, hold.last.max(hold.entered)));
            let faults = faults.map(|injection| match injection.during.clone().into_inner() {
                // A killed worker is replaced at once, so a kill excuses no waiting.
                (start, _) if injection.fault == Fault::KillWorker => (start, start),
                during => during,
            });
            let sales = sales.iter().filter(|_| call.workload == Workload::Sale);
            let busy = holds.chain(sales.map(|&time| (time, time))).chain(faults);
            let idle = longest_gap(call.asked, end, busy);
            if idle > history.dead_holder_delay + SLACK {
                violations.push(Violation::NotFreedInTime(key.clone(), id, idle));
            }
        }
    }
}

/// The longest part of the time from `start` to `end` that none of the spans covers.
fn longest_gap(start: Time, end: Time, spans: impl Iterator<Item = (Time, Time)>) -> Duration {
    let mut spans: Vec<_> = spans
        .filter(|span| span.0 < end && span.1 > start)
        .collect();
    spans.sort();
    let (mut covered, mut longest) = (start, Duration::ZERO);
    for (from, to) in spans.into_iter().chain([(end, end)]) {
        longest = longest.max(from.saturating_sub(covered));
        covered = covered.max(to);
    }
    longest
}

/// Each survivor must have finished a call of each kind, and all of its last calls.
fn check_progress(history: &History, violations: &mut Vec<Violation>) {
    for &worker in &history.survivors {
        let calls = history.calls.values();
        let calls = calls.filter(|call| call.worker == worker && call.asked >= history.healed);
        let is_done = |call: &&Call| match call.end {
            Some((time, Outcome::Done)) => time <= history.healed + RECOVERY,
            _ => false,
        };
        let done: BTreeSet<_> = calls.filter(is_done).map(|call| call.workload).collect();
        for workload in Workload::ALL
            .into_iter()
            .filter(|kind| !done.contains(kind))
        {
            violations.push(Violation::NoProgress(worker, workload));
        }
    }
    violations.extend(
        history
            .unfinished
            .iter()
            .copied()
            .map(Violation::Unfinished),
    );
}

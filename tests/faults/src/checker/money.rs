//! Compares the bank with what the transfers reported. No fault excuses anything here.

use std::collections::HashMap;

use super::Violation;
use super::commits::{Mismatch, mismatch};
use crate::bank::OPENING_BALANCE;
use crate::history::{Call, History, Outcome};

pub fn check(history: &History, violations: &mut Vec<Violation>) {
    let mut applied = HashMap::<_, u32>::new();
    let mut expected = vec![OPENING_BALANCE; history.balances.len()];
    for payment in &history.payments {
        *applied.entry(payment.call).or_default() += 1;
        expected[payment.from] -= payment.amount;
        expected[payment.to] += payment.amount;
    }
    for (&id, call) in &history.calls {
        if !call.workload.is_transfer() {
            continue;
        }
        if failed_within_its_lease(history, call) {
            violations.push(Violation::UnexplainedFailure(id));
        }
        let times = applied.get(&id).copied().unwrap_or(0);
        violations.extend(mismatch(call, times).map(|mismatch| match mismatch {
            Mismatch::Lost => Violation::TransferLost(id),
            Mismatch::Repeated => Violation::TransferRepeated(id),
            Mismatch::FailedButStored => Violation::FailedTransferApplied(id),
        }));
    }
    for (account, (found, expected)) in history.balances.iter().zip(expected).enumerate() {
        if *found != expected {
            violations.push(Violation::WrongBalance(account, found - expected));
        }
    }
}

/// The fence may end the session of a holder that has a successor, and of no other.
fn failed_within_its_lease(history: &History, transfer: &Call) -> bool {
    let (Some(hold), Some((end, Outcome::Unavailable))) = (&transfer.hold, &transfer.end) else {
        return false;
    };
    let mut faults = history.faults.iter();
    *end < hold.lease_ends
        && !faults.any(|fault| fault.loss.is_some() && fault.overlaps(transfer.asked, *end))
}

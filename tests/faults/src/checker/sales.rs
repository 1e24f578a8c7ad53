//! Compares the shop with what the sales reported. No fault excuses a wrong order or stock.

use std::collections::{BTreeMap, HashMap};

use super::Violation;
use super::commits::{Mismatch, mismatch};
use crate::history::{Call, History, Outcome};
use crate::shop::OPENING_STOCK;
use crate::workload::Workload;

pub fn check(history: &History, violations: &mut Vec<Violation>) {
    let stock = |key: &String| *history.sales.stock.get(key).unwrap_or(&OPENING_STOCK);
    let mut stored = HashMap::<_, u32>::new();
    let products = history.sales.stock.keys();
    let mut expected: BTreeMap<_, _> = products.map(|key| (key, OPENING_STOCK)).collect();
    for (id, key) in &history.sales.orders {
        *stored.entry(id).or_default() += 1;
        *expected.entry(key).or_insert(OPENING_STOCK) -= 1;
        let call = history.calls.get(id);
        if !call.is_some_and(|call| call.keys.contains(key)) {
            violations.push(Violation::StrayOrder(*id));
        }
    }
    for (key, expected) in expected {
        if stock(key) != expected {
            violations.push(Violation::WrongStock(key.clone(), stock(key) - expected));
        } else if expected < 0 {
            violations.push(Violation::Oversold(key.clone(), -expected));
        }
    }

    let calls = history.calls.iter();
    for (&id, call) in calls.filter(|(_, call)| call.workload == Workload::Sale) {
        let times = stored.get(&id).copied().unwrap_or(0);
        violations.extend(mismatch(call, times).map(|mismatch| match mismatch {
            Mismatch::Lost => Violation::OrderLost(id),
            Mismatch::Repeated => Violation::OrderRepeated(id),
            Mismatch::FailedButStored => Violation::FailedOrderStored(id),
        }));
        // Stock never rises, so this result must have rested on sales that were not committed.
        if call.outcome() == Some(&Outcome::SoldOut) && stock(&call.keys[0]) > 0 {
            violations.push(Violation::NotSoldOut(id));
        }
        if failed_without_a_fault(history, call) {
            violations.push(Violation::UnexplainedFailure(id));
        }
    }
}

fn failed_without_a_fault(history: &History, sale: &Call) -> bool {
    let Some((end, Outcome::Unavailable | Outcome::CommitUnknown)) = sale.end else {
        return false;
    };
    !history.faults.iter().any(|injection| {
        injection.fault.reaches(Workload::Sale) && injection.overlaps(sale.asked, end)
    })
}

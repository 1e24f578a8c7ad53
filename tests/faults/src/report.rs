//! What a run prints and keeps.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::mem::discriminant;

use crate::checker::{Violation, check};
use crate::history::History;
use crate::store::Store;
use crate::workload::Workload;

const SHOWN_OF_EACH_KIND: usize = 4;

/// Checks a history, prints the result, and says whether it passed. A failed one is saved as JSON.
pub fn publish(store: Store, seed: u64, history: &History) -> bool {
    let verdict = check(history);
    let (sales, calls): (Vec<_>, Vec<_>) = history
        .calls
        .values()
        .partition(|call| call.workload == Workload::Sale);
    let calls = calls.into_iter();
    let bodies = calls.clone().filter(|call| call.hold.is_some());
    let killed = calls.clone().filter(|call| call.end.is_none());
    let killed = killed.map(|call| {
        if call.hold.is_some() {
            Role::Holder
        } else {
            Role::Waiter
        }
    });
    let mut lines = vec![
        format!("\n{store}"),
        tally(
            "faults",
            history.faults.iter().map(|injection| injection.fault),
        ),
        tally("calls", calls.filter_map(|call| call.outcome())),
        tally("killed", killed),
        tally("bodies", bodies.map(|call| call.workload)),
        format!("  payments    {}", history.payments.len()),
        tally("sales", sales.iter().filter_map(|call| call.outcome())),
        format!(
            "  orders      {} ({} batches, on {:?})",
            history.sales.orders.len(),
            history.sales.batches,
            store.shop()
        ),
        format!("  late writes {}", verdict.late_writes),
        tally("forgotten", verdict.forgotten.iter()),
        format!("  violations  {}", verdict.violations.len()),
    ];
    lines.extend(examples(&verdict.violations));

    let passed = verdict.violations.is_empty();
    if !passed {
        let program = std::env::current_exe().expect("this program has a path");
        let path = program.with_file_name(format!("faults-{store}-{seed}.json"));
        let json = serde_json::to_string_pretty(history).expect("a history is plain data");
        std::fs::write(&path, json).expect("the build folder is writable");
        lines.push(format!("  history     {}", path.display()));
    }
    println!("{}", lines.join("\n"));
    passed
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    Holder,
    Waiter,
}

/// The first few violations of each kind, so that a common kind does not hide a rare one.
fn examples(violations: &[Violation]) -> Vec<String> {
    let mut rest: Vec<_> = violations.iter().collect();
    let mut lines = Vec::new();
    while let Some(kind) = rest.first().map(|&violation| discriminant(violation)) {
        let mut alike = rest.extract_if(.., |violation| discriminant(*violation) == kind);
        let shown = alike.by_ref().take(SHOWN_OF_EACH_KIND);
        lines.extend(shown.map(|violation| format!("    {violation}")));
        match alike.count() {
            0 => {}
            more => lines.push(format!("    and {more} more like these")),
        }
    }
    lines
}

fn tally<T: Debug + Ord>(title: &str, items: impl Iterator<Item = T>) -> String {
    let mut counts = BTreeMap::<T, usize>::new();
    items.for_each(|item| *counts.entry(item).or_default() += 1);
    let total: usize = counts.values().sum();
    let parts = counts
        .iter()
        .map(|(item, count)| format!("{item:?} {count}"));
    match parts.collect::<Vec<_>>().join(", ") {
        parts if parts.is_empty() => format!("  {title:<12}0"),
        parts => format!("  {title:<12}{total} ({parts})"),
    }
}

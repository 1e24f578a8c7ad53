//! The time of an uncontended call on the memory store, with no harness around it.

use std::hint::black_box;
use std::time::Instant;

use anyhow::Result;
use lock_runtime::{LockError, Locks, distributed_lock};

use crate::race::Pace;
use crate::report::{Finding, Section, Target, Unit, median};
use crate::sites::connect;

#[distributed_lock(key = "seat:{seat}", locks = locks)]
async fn book(locks: &Locks, seat: u32) -> Result<u32, LockError> {
    Ok(seat)
}

#[distributed_lock(key = "seat:{seat}", locks = locks)]
fn book_plainly(locks: &Locks, seat: u32) -> Result<u32, LockError> {
    Ok(seat)
}

pub async fn run(pace: Pace) -> Result<Section> {
    let locks = connect("memory://").await?;
    let calls = pace.pick(2_000_000, 100_000);
    let (mut of_async, mut of_plain) = (Vec::new(), Vec::new());
    for _ in 0..pace.rounds() {
        let start = Instant::now();
        for call in 0..calls {
            black_box(book(&locks, call % 1000).await?);
        }
        of_async.push((start.elapsed().as_secs_f64()) / f64::from(calls));
        let start = Instant::now();
        for call in 0..calls {
            black_box(book_plainly(&locks, call % 1000)?);
        }
        of_plain.push((start.elapsed().as_secs_f64()) / f64::from(calls));
    }
    let findings = [("async function", of_async), ("plain function", of_plain)];
    let findings = findings.map(|(form, times)| {
        Finding::new(format!("{form}: time a call"), Unit::Seconds, median(times))
            .aiming(Target::AtMost(2e-6))
    });
    Ok(Section::of(findings))
}

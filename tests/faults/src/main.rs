//! The fault run. Worker processes call guarded functions and record what happens. A nemesis (the
//! word is Jepsen's) injects faults into them, their links and the store. A checker then compares
//! the recorded history with the guarantees.

mod bank;
mod checker;
mod history;
mod link;
mod nemesis;
mod report;
mod run;
mod shop;
mod store;
mod supervisor;
mod worker;
mod workload;

use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, ValueEnum};

use crate::store::Store;

/// Runs every lock mode, plain writes, fenced transfers and batched sales under faults, and checks the history.
#[derive(Parser)]
#[command(name = "tests/faults.sh", bin_name = "tests/faults.sh")]
struct Arguments {
    /// Decides the faults and the calls, but not their timing [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// How long the faults go on, on each store
    #[arg(long, default_value_t = 60)]
    seconds: u32,
    /// Only this store; may be repeated
    #[arg(long, value_name = "NAME")]
    store: Vec<Store>,
    /// Run all the stores at once, not two at a time
    #[arg(long)]
    together: bool,
}

fn main() -> ExitCode {
    if let Some(config) = worker::Config::from_environment() {
        worker::main(config);
    }
    let mut arguments = Arguments::parse();
    if arguments.store.is_empty() {
        arguments.store = Store::value_variants().to_vec();
    }
    let seed = arguments.seed.unwrap_or_else(|| fastrand::u64(..1_000_000));
    let length = Duration::from_secs(arguments.seconds.into());
    println!("seed {seed}, {length:?} on each store");

    let at_once = if arguments.together {
        arguments.store.len()
    } else {
        2
    };
    // A core keeps up with about one and a half stores at full pace. Beyond that, a grant would
    // take longer to arrive than the brief leases last.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let slowdown = (at_once * 2).div_ceil(cores * 3) as u32;
    let passes =
        move |store| report::publish(store, seed, &run::run(store, seed, length, slowdown));
    let mut failures = 0;
    for stores in arguments.store.chunks(at_once) {
        let start = |&store| std::thread::spawn(move || passes(store));
        for run in stores.iter().map(start).collect::<Vec<_>>() {
            failures += u32::from(!run.join().unwrap_or(false));
        }
    }
    if failures > 0 {
        println!("\nseed {seed} FAILED on {failures} of the stores");
        return ExitCode::FAILURE;
    }
    println!("\nseed {seed} passed");
    ExitCode::SUCCESS
}

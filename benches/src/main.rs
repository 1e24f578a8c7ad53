//! Runs each workload on each store, beside the peers, and reports the ratios.
//!
//! `workload` says what is compared with what, `contenders` holds our side and the peers, `load`
//! drives and checks them, `sites` starts the servers, and `report` writes the results.

mod build_cost;
mod contenders;
mod load;
mod memory;
mod race;
mod report;
mod scale;
mod sites;
mod usage;
mod workload;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Parser;

use self::race::Pace;
use self::report::{Report, Section};
use self::sites::{Sites, Store};
use self::workload::{Plan, Workload};

/// Benchmarks the attributes beside their peers, on servers of its own.
#[derive(Parser)]
#[command(name = "benches/run.sh", after_help = workload::GROUPS)]
struct Options {
    /// Workloads, or groups of them
    #[arg(default_values = ["sale", "paced", "locks"], value_parser = Workload::select)]
    workloads: Vec<std::vec::Vec<Workload>>,
    /// Only these stores [default: all, but Redis alone for `held` and `churn`]
    #[arg(long, value_delimiter = ',')]
    store: Vec<Store>,
    /// One brief round of each, to see that it works
    #[arg(long)]
    short: bool,
    /// Where to write results.md and chart.svg
    #[arg(long, default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/target/results"))]
    out: PathBuf,
    /// Runs one scale job, in a process whose memory nothing else has used
    #[arg(long, hide = true)]
    job: Option<String>,
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    if let Some(job) = &options.job {
        return scale::work(job).await;
    }
    let pace = if options.short {
        Pace::Short
    } else {
        Pace::Full
    };
    let mut workloads = options.workloads.concat();
    workloads.sort();
    workloads.dedup();

    let mut plans = Vec::new();
    for store in Store::ALL {
        for &workload in &workloads {
            let wanted = match options.store.is_empty() {
                true => workload.runs_by_default_on(store),
                false => options.store.contains(&store),
            };
            let plan = workload.plan(store).filter(|_| wanted);
            plans.extend(plan.map(|plan| (store, workload, plan)));
        }
    }
    ensure!(
        !plans.is_empty(),
        "none of those workloads runs on those stores"
    );

    let (mut report, mut sites) = (Report::new(pace)?, Sites::default());
    for (number, (store, workload, plan)) in (1..).zip(&plans) {
        eprintln!("[{number}/{}] {workload} on {store}", plans.len());
        let outcome = run(plan, *store, &mut sites, pace).await;
        report.add(*store, *workload, outcome);
        report.write(&options.out)?;
    }
    println!("{}", report.markdown());
    eprintln!("wrote {}", options.out.display());
    ensure!(report.is_complete(), "some workloads failed");
    Ok(())
}

async fn run(plan: &Plan, store: Store, sites: &mut Sites, pace: Pace) -> Result<Section> {
    match plan {
        Plan::Race(race) => race.run(sites.get(store, race.setup), pace).await,
        Plan::Memory => memory::run(pace).await,
        Plan::Held => scale::held(store, pace),
        Plan::Churn => scale::churn(store, pace).await,
        Plan::Build => build_cost::run(pace),
    }
}

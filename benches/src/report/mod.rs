//! The results, as Markdown tables and a chart.

mod chart;
mod figures;

use std::fs;
use std::path::Path;

use anyhow::Result;
use procfs::{CpuInfo, Current, Meminfo};

pub use self::figures::{Finding, Measure, Sample, Target, Unit, median};
use crate::race::Pace;
use crate::sites::Store;
use crate::workload::Workload;

/// What one workload showed on one store.
pub struct Section {
    pub findings: Vec<Finding>,
    /// Each contender's medians.
    pub samples: Vec<(String, Sample)>,
}

impl Section {
    pub fn of(findings: impl Into<Vec<Finding>>) -> Self {
        Self {
            findings: findings.into(),
            samples: Vec::new(),
        }
    }
}

pub struct Report {
    preface: String,
    sections: Vec<(Store, Workload, Section)>,
    failures: Vec<String>,
}

impl Report {
    pub fn new(pace: Pace) -> Result<Self> {
        let (cpu, memory) = (CpuInfo::current()?, Meminfo::current()?.mem_total >> 30);
        let model = cpu.model_name(0).unwrap_or("an unnamed processor");
        let method = pace.pick(
            "A ratio is ours to the rival's, as the median of three interleaved rounds.",
            "A short run: its figures show only that the workloads work.",
        );
        let cores = std::thread::available_parallelism()?;
        Ok(Self {
            preface: format!(
                "Clients and servers share {cores} cores of {model} and {memory} GiB. {method}\n"
            ),
            sections: Vec::new(),
            failures: Vec::new(),
        })
    }

    pub fn add(&mut self, store: Store, workload: Workload, outcome: Result<Section>) {
        match outcome {
            Ok(section) => {
                self.sections.push((store, workload, section));
                self.sections.sort_by_key(|&(_, workload, _)| workload);
            }
            Err(error) => {
                eprintln!("  failed: {error:#}");
                self.failures
                    .push(format!("- {workload} on {store}: {error:#}\n"));
            }
        }
    }

    pub fn is_complete(&self) -> bool {
        self.failures.is_empty()
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        fs::create_dir_all(folder)?;
        fs::write(folder.join("results.md"), self.markdown())?;
        Ok(fs::write(
            folder.join("chart.svg"),
            chart::draw(&self.sections)?,
        )?)
    }

    pub fn markdown(&self) -> String {
        let mut text = self.preface.clone();
        if !self.is_complete() {
            text += &format!("\n## Failed\n\n{}", self.failures.concat());
        }
        for group in self.sections.chunk_by(|a, b| a.1.group() == b.1.group()) {
            text += &format!("\n## {}\n\n", group[0].1.group());
            text +=
                "| Workload | Store | Measure | Ours | Rival | Theirs | Ratio | Target | Met |\n";
            text += "|---|---|---|--:|---|--:|--:|--:|---|\n";
            for (store, workload, section) in group {
                for finding in &section.findings {
                    text += &format!("| {workload} | {store} | {} |\n", cells(finding));
                }
            }
        }
        if self.sections.iter().any(|it| !it.2.samples.is_empty()) {
            text += "\n## Every contender\n\nWaits and CPU times are for one call.\n\n";
            text += "| Workload | Store | Contender | Calls/s | Failed | Median wait | p99 wait | Longest wait ";
            text += "| Server CPU | Client CPU |\n|---|---|---|--:|--:|--:|--:|--:|--:|--:|\n";
        }
        for (store, workload, section) in &self.sections {
            for (name, it) in &section.samples {
                let counts = [it.rate, it.gave_up].map(|count| Unit::Count.show(count));
                let times = [it.median, it.p99, it.longest, it.server_cpu, it.client_cpu];
                let times = times.map(|time| Unit::Seconds.show(time));
                let (counts, times) = (counts.join(" | "), times.join(" | "));
                text += &format!("| {workload} | {store} | {name} | {counts} | {times} |\n");
            }
        }
        text
    }
}

fn cells(finding: &Finding) -> String {
    let Finding { what, unit, .. } = finding;
    let (rival, target_unit) = match &finding.rival {
        Some(it) => {
            let cells = [
                it.name.clone(),
                unit.show(it.value),
                Unit::Times.show(it.ratio),
            ];
            (cells, Unit::Times)
        }
        None => (Default::default(), *unit),
    };
    let target = match finding.target {
        Some(Target::AtLeast(bound)) => format!("≥ {}", target_unit.show(bound)),
        Some(Target::AtMost(bound)) => format!("≤ {}", target_unit.show(bound)),
        None => String::new(),
    };
    let met = finding
        .is_met()
        .map_or("", |met| if met { "yes" } else { "**no**" });
    let (ours, rival) = (unit.show(finding.ours), rival.join(" | "));
    format!("{what} | {ours} | {rival} | {target} | {met}")
}

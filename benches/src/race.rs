//! Contenders take turns in rounds, and are compared round by round.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::contenders::{Contender, Runner};
use crate::load::Load;
use crate::report::{Finding, Measure, Sample, Section, Target, median};
use crate::sites::{Setup, Site, Store};
use crate::usage;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    Full,
    Short,
}

impl Pace {
    pub fn rounds(self) -> usize {
        self.pick(3, 1)
    }

    pub fn pick<T>(self, full: T, short: T) -> T {
        if self == Self::Full { full } else { short }
    }
}

pub struct Race {
    pub setup: Setup,
    pub load: Load,
    /// The load of a [`Contender::Baseline`].
    pub baseline_load: Option<Load>,
    /// The length of each contender's turn.
    pub window: Duration,
    pub comparisons: Vec<Comparison>,
}

pub struct Comparison {
    pub ours: Contender,
    /// The best of these counts. Without any, the target is for our own figure.
    pub against: Vec<Contender>,
    pub measure: Measure,
    pub target: Option<Target>,
}

type Rounds = Vec<(Contender, Vec<Sample>)>;

impl Race {
    pub async fn run(&self, site: &Site, pace: Pace) -> Result<Section> {
        let window = pace.pick(self.window, Duration::from_millis(200));
        // ZooKeeper compiles its code as it runs.
        let warm_up = if site.store == Store::Zookeeper {
            window
        } else {
            window / 3
        };
        let (mut runners, mut rounds) = (Vec::new(), Rounds::new());
        for comparison in &self.comparisons {
            for &contender in [comparison.ours].iter().chain(&comparison.against) {
                if rounds.iter().all(|(entered, _)| *entered != contender) {
                    let load = match (contender, self.baseline_load) {
                        (Contender::Baseline(..), Some(load)) => load,
                        _ => self.load,
                    };
                    let runner = contender.connect(site, load, pace).await;
                    let runner = runner.with_context(|| contender)?;
                    runner.reset().await?;
                    let tally = runner.run(warm_up).await.with_context(|| contender)?;
                    runner.check(&tally).await.with_context(|| contender)?;
                    runners.push(runner);
                    rounds.push((contender, Vec::new()));
                }
            }
        }
        for round in 0..pace.rounds() {
            for turn in 0..runners.len() {
                // Each round starts with another, so that none always follows the same one.
                let at = (round + turn) % runners.len();
                let (contender, samples) = &mut rounds[at];
                let sample = take_turn(&runners[at], site, window).await;
                let sample = sample.with_context(|| *contender)?;
                let rate = Measure::Rate.unit().show(sample.rate);
                eprintln!("  round {}: {contender}: {rate} calls/s", round + 1);
                samples.push(sample);
            }
        }
        let findings = self.comparisons.iter().map(|it| it.judge(&rounds));
        let medians = rounds
            .iter()
            .map(|(it, samples)| (it.to_string(), Sample::median(samples)));
        Ok(Section {
            findings: findings.collect(),
            samples: medians.collect(),
        })
    }
}

async fn take_turn(runner: &Runner<'_>, site: &Site, window: Duration) -> Result<Sample> {
    runner.reset().await?;
    let before = usage::cpu_of(&site.pids)?;
    let mut tally = runner.run(window).await?;
    let server_cpu = usage::cpu_of(&site.pids)?.saturating_sub(before);
    runner.check(&tally).await?;
    let calls = tally.successes() as f64;
    ensure!(calls > 0.0, "no call succeeded");
    tally.waits.sort_unstable();
    let wait = |share: f64| tally.waits[(share * (tally.waits.len() - 1) as f64) as usize];
    // The first rate wrongs a crowd whose calls outlast the window, and the second one whose last
    // callers sleep between tries.
    let in_window = tally.in_time as f64 / window.as_secs_f64();
    let overall = calls / tally.elapsed.as_secs_f64();
    Ok(Sample {
        rate: in_window.max(overall),
        median: wait(0.5).as_secs_f64(),
        p99: wait(0.99).as_secs_f64(),
        longest: wait(1.0).as_secs_f64(),
        gave_up: tally.gave_up as f64,
        server_cpu: server_cpu.as_secs_f64() / calls,
        client_cpu: tally.client_cpu.as_secs_f64() / calls,
    })
}

impl Comparison {
    fn judge(&self, rounds: &Rounds) -> Finding {
        let measure = self.measure;
        let values = |of: Contender| {
            let own = rounds.iter().filter(move |(contender, _)| *contender == of);
            own.flat_map(|(_, samples)| samples)
                .map(move |sample| measure.of(sample))
        };
        let ours = match measure {
            // One call that gave up in any round misses the target.
            Measure::GaveUp => values(self.ours).sum(),
            _ => median(values(self.ours)),
        };
        let finding = Finding::new(format!("{}: {measure}", self.ours), measure.unit(), ours);
        let merit = |peer: &&Contender| match measure {
            Measure::Rate => median(values(**peer)),
            _ => -median(values(**peer)),
        };
        let best = self
            .against
            .iter()
            .max_by(|a, b| merit(a).total_cmp(&merit(b)));
        let finding = match best {
            Some(&peer) => {
                let ratios = values(self.ours).zip(values(peer)).map(|(a, b)| a / b);
                finding.against(peer, median(values(peer)), median(ratios))
            }
            None => finding,
        };
        finding.aiming(self.target)
    }
}

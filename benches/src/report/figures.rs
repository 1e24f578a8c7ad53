//! Measurements, their units, and their targets.

use std::fmt;

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// One contender's round. Times are in seconds, and CPU times are for each call.
pub struct Sample {
    pub rate: f64,
    pub median: f64,
    pub p99: f64,
    pub longest: f64,
    pub gave_up: f64,
    pub server_cpu: f64,
    pub client_cpu: f64,
}

impl Sample {
    pub fn median(samples: &[Self]) -> Self {
        let of = |field: fn(&Self) -> f64| median(samples.iter().map(field));
        Self {
            rate: of(|it| it.rate),
            median: of(|it| it.median),
            p99: of(|it| it.p99),
            longest: of(|it| it.longest),
            gave_up: of(|it| it.gave_up),
            server_cpu: of(|it| it.server_cpu),
            client_cpu: of(|it| it.client_cpu),
        }
    }
}

#[derive(Clone, Copy)]
pub enum Measure {
    Rate,
    Cost,
    P99,
    Longest,
    GaveUp,
    /// What the median call of a paced load took, besides its body.
    AddedTime,
    ClientCpu,
    /// The server's CPU time for one second's calls.
    ServerLoad,
}

impl Measure {
    pub fn of(self, sample: &Sample) -> f64 {
        match self {
            Self::Rate => sample.rate,
            Self::Cost => sample.rate.recip(),
            Self::P99 => sample.p99,
            Self::Longest => sample.longest,
            Self::GaveUp => sample.gave_up,
            Self::AddedTime => sample.median,
            Self::ClientCpu => sample.client_cpu,
            Self::ServerLoad => sample.server_cpu * sample.rate,
        }
    }

    pub fn unit(self) -> Unit {
        match self {
            Self::Rate | Self::GaveUp => Unit::Count,
            Self::Cost
            | Self::P99
            | Self::Longest
            | Self::AddedTime
            | Self::ClientCpu
            | Self::ServerLoad => Unit::Seconds,
        }
    }
}

impl fmt::Display for Measure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Rate => "calls/s",
            Self::Cost => "time a call",
            Self::P99 => "p99",
            Self::Longest => "longest wait",
            Self::GaveUp => "calls that gave up",
            Self::AddedTime => "added time",
            Self::ClientCpu => "client CPU a call",
            Self::ServerLoad => "server CPU",
        })
    }
}

#[derive(Clone, Copy)]
pub enum Unit {
    Count,
    Seconds,
    Bytes,
    Times,
}

impl Unit {
    pub fn show(self, value: f64) -> String {
        let (value, suffix) = match self {
            Self::Count => return format!("{value:.0}"),
            Self::Times => (value, "x"),
            Self::Seconds if value < 1e-3 => (value * 1e6, " µs"),
            Self::Seconds if value < 1.0 => (value * 1e3, " ms"),
            Self::Seconds => (value, " s"),
            Self::Bytes if value < 1e5 => (value, " B"),
            Self::Bytes => (value / 1024.0 / 1024.0, " MiB"),
        };
        let decimals = [100.0, 10.0, 0.1].iter().filter(|&&step| value < step);
        format!(
            "{value:.*}{suffix}",
            decimals.count().min(if value == 0.0 { 0 } else { 3 })
        )
    }
}

#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
}

/// A figure of ours. The target is for the ratio where there is a rival.
pub struct Finding {
    pub what: String,
    pub unit: Unit,
    pub ours: f64,
    pub rival: Option<Rival>,
    pub target: Option<Target>,
}

pub struct Rival {
    pub name: String,
    pub value: f64,
    /// The median of the rounds' ratios, ours to theirs.
    pub ratio: f64,
}

impl Finding {
    pub fn new(what: impl Into<String>, unit: Unit, ours: f64) -> Self {
        Self {
            what: what.into(),
            unit,
            ours,
            rival: None,
            target: None,
        }
    }

    pub fn against(mut self, name: impl ToString, value: f64, ratio: f64) -> Self {
        let name = name.to_string();
        self.rival = Some(Rival { name, value, ratio });
        self
    }

    pub fn aiming(mut self, target: impl Into<Option<Target>>) -> Self {
        self.target = target.into();
        self
    }

    pub fn is_met(&self) -> Option<bool> {
        let figure = self.rival.as_ref().map_or(self.ours, |rival| rival.ratio);
        Some(match self.target? {
            Target::AtLeast(bound) => figure >= bound,
            Target::AtMost(bound) => figure <= bound,
        })
    }
}

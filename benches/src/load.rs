//! The callers, and the checks that no lock lets in too many and no update is lost.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::FutureExt;
use tokio::task::{JoinSet, spawn_blocking};

use crate::contenders::Client;
use crate::usage;

/// Who calls, on which keys, to do what.
#[derive(Clone, Copy)]
pub struct Load {
    pub clients: usize,
    /// In each client.
    pub callers: usize,
    pub arrivals: Arrivals,
    pub keys: Keys,
    pub key_bytes: usize,
    pub body: Body,
}

#[derive(Clone, Copy)]
pub enum Arrivals {
    /// Each caller calls again as soon as its call has ended.
    BackToBack,
    /// Calls start at even intervals, however long they take. The callers make them in rotation.
    PerSecond(u32),
}

#[derive(Clone, Copy)]
pub enum Keys {
    /// Each caller has its own.
    Own,
    /// Each call draws one. The nth is drawn in proportion to 1 / n^skew.
    Drawn { count: usize, skew: f64 },
}

#[derive(Clone, Copy, Debug)]
pub enum Body {
    Empty,
    Yield,
    /// For 1 ms.
    Sleep,
    /// Awaits a 2 ms timer, as a request awaits another service.
    Request,
    /// Holds for a second, so that a round's paced calls pile up.
    Hold,
}

impl Load {
    pub fn key_count(&self) -> usize {
        match self.keys {
            Keys::Own => self.clients * self.callers,
            Keys::Drawn { count, .. } => count,
        }
    }
}

pub struct Key {
    pub number: i64,
    pub name: String,
    inside: AtomicUsize,
    most_inside: AtomicUsize,
    /// How long the last [`Body::Request`] took.
    body_nanos: AtomicU64,
}

/// What one call is to do.
#[derive(Clone, Copy)]
pub struct Work<'a> {
    pub key: &'a Key,
    body: Body,
}

impl Work<'_> {
    /// The guarded body. It returns when it began.
    pub async fn run(self) -> Instant {
        let began = Instant::now();
        let inside = self.key.inside.fetch_add(1, SeqCst) + 1;
        self.key.most_inside.fetch_max(inside, SeqCst);
        match self.body {
            Body::Empty => {}
            Body::Yield => tokio::task::yield_now().await,
            // Tokio's own timer would take twice as long as Curator's body does.
            Body::Sleep => {
                let sleep = || std::thread::sleep(Duration::from_millis(1));
                let _ = spawn_blocking(sleep).await;
            }
            Body::Hold => tokio::time::sleep(Duration::from_secs(1)).await,
            Body::Request => {
                tokio::time::sleep(Duration::from_millis(2)).await;
                let nanos = began.elapsed().as_nanos() as u64;
                self.key.body_nanos.store(nanos, SeqCst);
            }
        }
        self.key.inside.fetch_sub(1, SeqCst);
        began
    }
}

/// What one contender's callers did in one round.
#[derive(Default)]
pub struct Tally {
    /// For each call, the time until its body began, or until its update ended. For a paced
    /// call, all its time outside the body.
    pub waits: Vec<Duration>,
    /// The calls that succeeded before the round's end.
    pub in_time: usize,
    pub gave_up: usize,
    /// Until the last call ended.
    pub elapsed: Duration,
    pub client_cpu: Duration,
}

impl Tally {
    pub fn successes(&self) -> usize {
        self.waits.len() - self.gave_up
    }
}

/// A load with its keys, on connected clients.
pub struct Crowd {
    load: Load,
    clients: Vec<Box<dyn Client>>,
    keys: Vec<Key>,
    /// For each key, its weight and that of all before it.
    weights: Vec<f64>,
}

impl Crowd {
    pub fn new(load: Load, clients: Vec<Box<dyn Client>>) -> Arc<Self> {
        // No two crowds share a key, whatever the earlier one left behind.
        static CROWDS: AtomicUsize = AtomicUsize::new(0);
        let crowd = CROWDS.fetch_add(1, SeqCst);
        let key = |number| Key {
            number,
            name: format!("{:k>1$}", format!("{crowd}-{number}"), load.key_bytes),
            inside: AtomicUsize::new(0),
            most_inside: AtomicUsize::new(0),
            body_nanos: AtomicU64::new(0),
        };
        let mut total = 0.0;
        let weights = match load.keys {
            Keys::Own => Vec::new(),
            Keys::Drawn { count, skew } => Vec::from_iter((1..=count).map(|rank| {
                total += (rank as f64).powf(-skew);
                total
            })),
        };
        Arc::new(Self {
            load,
            clients,
            keys: (0..).take(load.key_count()).map(key).collect(),
            weights,
        })
    }

    pub async fn reset(&self) -> Result<()> {
        self.clients[0].reset().await
    }

    /// Starts calls for `window`, and waits for the last, so that a starved caller's wait counts.
    pub async fn run(self: &Arc<Self>, window: Duration) -> Result<Tally> {
        let (start, cpu) = (Instant::now(), usage::own_cpu()?);
        let crowd = self.clone();
        let callers = match self.load.arrivals {
            Arrivals::BackToBack => crowd.start_callers(start + window),
            Arrivals::PerSecond(rate) => spawn_blocking(move || crowd.pace(rate, window)).await?,
        };
        let tallies = callers.join_all().await;
        let mut all = Tally {
            elapsed: start.elapsed(),
            client_cpu: usage::own_cpu()? - cpu,
            ..Tally::default()
        };
        for tally in tallies {
            let tally = tally?;
            all.waits.extend(tally.waits);
            all.in_time += tally.in_time;
            all.gave_up += tally.gave_up;
        }
        Ok(all)
    }

    pub async fn check(&self, tally: &Tally) -> Result<()> {
        let first = &self.clients[0];
        let most = self.keys.iter().map(|key| key.most_inside.load(SeqCst));
        let most = most.max().unwrap_or(0);
        ensure!(
            most <= first.capacity(),
            "{most} callers held one key at once"
        );
        if let Some(stored) = first.committed().await? {
            let reported = tally.successes();
            ensure!(
                stored == reported,
                "{reported} updates succeeded, but {stored} are stored"
            );
        }
        Ok(())
    }

    fn start_callers(self: Arc<Self>, end: Instant) -> JoinSet<Result<Tally>> {
        let mut callers = JoinSet::new();
        for caller in 0..self.load.clients * self.load.callers {
            let calls = self.clone().call_until(caller, end);
            if self.clients[0].blocks() {
                callers.spawn_blocking(|| calls.now_or_never().context("a plain call yielded")?);
            } else {
                callers.spawn(calls);
            }
        }
        callers
    }

    /// This sleeps on its thread, because Tokio's timer would start a millisecond's calls together.
    fn pace(self: Arc<Self>, per_second: u32, window: Duration) -> JoinSet<Result<Tally>> {
        let (start, mut calls) = (Instant::now(), JoinSet::new());
        let times = (0..).map(|call| Duration::from_secs(call) / per_second);
        let callers = (0..self.keys.len()).cycle();
        for (time, caller) in times.take_while(|&time| time < window).zip(callers) {
            std::thread::sleep(time.saturating_sub(start.elapsed()));
            calls.spawn(self.clone().call_once(caller));
        }
        calls
    }

    async fn call_once(self: Arc<Self>, caller: usize) -> Result<Tally> {
        let (key, body) = (&self.keys[caller], self.load.body);
        let start = Instant::now();
        let client = &self.clients[caller / self.load.callers];
        client
            .call(Work { key, body })
            .await?
            .context("a paced call gave up")?;
        let in_body = Duration::from_nanos(key.body_nanos.load(SeqCst));
        Ok(Tally {
            waits: vec![start.elapsed().saturating_sub(in_body)],
            in_time: 1,
            ..Tally::default()
        })
    }

    async fn call_until(self: Arc<Self>, caller: usize, end: Instant) -> Result<Tally> {
        let client = &self.clients[caller / self.load.callers];
        let mut tally = Tally::default();
        let mut now = Instant::now();
        while now < end {
            let work = Work {
                key: &self.keys[self.draw().unwrap_or(caller)],
                body: self.load.body,
            };
            let served = client.call(work).await?;
            let start = std::mem::replace(&mut now, Instant::now());
            tally.waits.push(served.unwrap_or(now) - start);
            tally.gave_up += usize::from(served.is_none());
            tally.in_time += usize::from(served.is_some() && now < end);
        }
        Ok(tally)
    }

    fn draw(&self) -> Option<usize> {
        let point = self.weights.last()? * fastrand::f64();
        Some(self.weights.partition_point(|&weight| weight < point))
    }
}

#[cfg(test)]
mod tests {
    use async_trait::async_trait;

    use super::*;

    struct NoLock;

    #[async_trait]
    impl Client for NoLock {
        async fn call(&self, work: Work<'_>) -> Result<Option<Instant>> {
            Ok(Some(work.run().await))
        }
    }

    #[tokio::test]
    async fn a_lock_that_excludes_nobody_is_caught() {
        let load = Load {
            clients: 1,
            callers: 2,
            arrivals: Arrivals::BackToBack,
            keys: Keys::Drawn {
                count: 1,
                skew: 0.0,
            },
            key_bytes: 16,
            body: Body::Yield,
        };
        let crowd = Crowd::new(load, vec![Box::new(NoLock)]);
        let tally = crowd.run(Duration::from_secs(1)).await.unwrap();
        let error = crowd.check(&tally).await.unwrap_err();
        assert_eq!(error.to_string(), "2 callers held one key at once");
    }
}

//! Acquires all of a call's keys, and gives them back.
//!
//! Keys are awaited one at a time, in byte order, holding only those before, so that two calls
//! cannot deadlock. As a short cut, a run of keys is tried in one batch, without waiting. All that
//! was won beyond the first busy key is given back before that key is awaited.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use compact_str::CompactString;
use smallvec::SmallVec;

use super::Rules;
use super::lease::Waiters;
use crate::clock::Moment;
use crate::engine::{Engine, Event, Intent, RenewalPolicy, Stage, Waiter};
use crate::error::{ErrorKind, LockError};
use crate::store::StoreError;

pub(crate) type Keys = SmallVec<[CompactString; 1]>;

/// A request that has passed its checks.
pub(crate) struct Plan {
    pub engine: Arc<Engine>,
    /// In byte order, without repeats.
    pub keys: Keys,
    pub intent: Intent,
    pub rules: Rules,
    pub started: Moment,
}

/// The keys that a call holds or awaits. Dropping it leaves the queue or releases, in the
/// background, which makes every await of an acquire safe to cancel.
pub(super) struct HeldKeys {
    pub engine: Arc<Engine>,
    pub waiters: Waiters,
    /// When to show the engine next that the caller is still being polled.
    heartbeat_at: Moment,
}

impl HeldKeys {
    /// Returns `keys` with leases that were just seen to stand.
    pub async fn acquire(plan: &Plan, keys: &Keys) -> Result<Self, LockError> {
        let (mut intent, mut is_last_try, mut started) = (plan.intent, false, plan.started);
        loop {
            let mut held = Self {
                engine: Arc::clone(&plan.engine),
                waiters: Waiters::new(),
                heartbeat_at: Moment::PAST,
            };
            let outcome = match keys.len() {
                0 | 1 => held.add(keys, &intent).await,
                _ => Box::pin(held.add_in_order(keys, intent)).await,
            };
            let now = Moment::now();
            match outcome.and_then(|()| held.pick_up(now)) {
                Ok(()) => return Ok(held),
                // No body has run, so nothing is lost. A slow runtime gets longer each time.
                Err(LockError::Lost { .. }) if now >= started + intent.pickup_time => {
                    intent.pickup_time *= 2;
                }
                Err(LockError::Lost { .. }) if is_last_try => {
                    let cause = StoreError::unavailable("the lease ended before the body began");
                    return Err(ErrorKind::Store(cause).at(&keys[0], &plan.engine.name));
                }
                // A caller whose wait is over still gets one more try.
                Err(LockError::Lost { .. }) => is_last_try = intent.wait_until <= now,
                Err(error) => return Err(error),
            }
            (intent.wait_until, started) = (intent.wait_until.max(now), now);
        }
    }

    /// Releases, and waits until the store knows or has failed. A failed release is retried.
    pub async fn release(mut self) -> Result<(), LockError> {
        let (waiters, mut outcome) = (mem::take(&mut self.waiters), Ok(()));
        self.engine.handle(Event::Leave(&waiters));
        for waiter in &waiters {
            if let Err(error) = waiter.watch(|status| status.release.clone()).await {
                outcome = Err(self.error(ErrorKind::Store(error), waiter));
            }
        }
        outcome
    }

    pub fn error(&self, kind: ErrorKind, waiter: &Waiter) -> LockError {
        kind.at(waiter.name(), &self.engine.name)
    }

    async fn add_in_order(&mut self, keys: &Keys, wanted: Intent) -> Result<(), LockError> {
        let mut intent = wanted;
        if intent.terms.policy != RenewalPolicy::Unbounded {
            intent.terms.policy = RenewalPolicy::Provisional;
        }
        // After a failed try the next run is kept short, so that the work stays linear in the keys.
        let mut run = keys.len();
        while let rest @ [_, ..] = &keys[self.waiters.len()..] {
            let (now, before) = (Moment::now(), self.waiters.len());
            let namespace = self.engine.client.namespace();
            // A key that this process already holds or awaits is left to its local queue.
            let unknown = self.engine.read(|state| {
                let keys = rest.iter().take(run).map(|key| [namespace, key].concat());
                keys.take_while(|key| !state.knows(key)).count()
            });
            if unknown > 1 {
                let wait_until = now.min(intent.wait_until);
                let at_once = Intent {
                    wait_until,
                    ..intent
                };
                match self.add(&rest[..unknown], &at_once).await {
                    Ok(()) => {
                        run = keys.len().min(2 * run);
                        continue;
                    }
                    Err(error) if intent.wait_until <= now => return Err(error),
                    Err(_) => run = 2 * (self.waiters.len() - before) + 2,
                }
            }
            self.add(&keys[self.waiters.len()..][..1], &intent).await?;
        }
        if intent.terms.policy == RenewalPolicy::Provisional {
            let now = Moment::now();
            let limit = wanted.terms.limit(now, now);
            self.engine.handle(Event::Limit(&self.waiters, limit));
        }
        Ok(())
    }

    /// Asks for `keys` together. At the first refusal, it keeps only those before.
    async fn add(&mut self, keys: &[CompactString], intent: &Intent) -> Result<(), LockError> {
        let (first, namespace) = (self.waiters.len(), self.engine.client.namespace());
        let waiters = keys.iter().map(|key| Waiter::new(namespace, key, *intent));
        self.waiters.extend(waiters);
        self.engine.handle(Event::Enter(&self.waiters[first..]));
        for place in first..self.waiters.len() {
            let outcome = match self.waiters.len() {
                1 => self.waiters[0].outcome().await,
                _ => Box::pin(self.await_one(place, intent.pickup_time)).await,
            };
            if let Err(refusal) = outcome {
                let error = self.error(refusal, &self.waiters[place]);
                self.engine.handle(Event::Leave(&self.waiters[place..]));
                self.waiters.truncate(place);
                return Err(error);
            }
        }
        Ok(())
    }

    /// Waits for one key, and meanwhile keeps the call's other keys from being taken back.
    async fn await_one(&mut self, place: usize, pickup: Duration) -> Result<i64, ErrorKind> {
        loop {
            let now = Moment::now();
            if self.heartbeat_at <= now {
                self.heartbeat_at = now + pickup / 4;
                for waiter in &self.waiters {
                    waiter.status().stage = Stage::PickUpBy(now + pickup);
                }
            }
            let pause = async { self.engine.io.sleep(self.heartbeat_at - now).await };
            tokio::select! {
                biased;
                outcome = self.waiters[place].outcome() => return outcome,
                () = pause => {}
            }
        }
    }

    fn pick_up(&self, now: Moment) -> Result<(), LockError> {
        self.waiters.iter().try_for_each(|waiter| {
            let mut status = waiter.status();
            status.stage = Stage::PickedUp;
            match (status.is_stopped, status.is_held(now)) {
                (false, true) => Ok(()),
                (false, false) => Err(self.error(ErrorKind::Lost, waiter)),
                (true, _) => Err(self.error(ErrorKind::Closed, waiter)),
            }
        })
    }
}

impl Drop for HeldKeys {
    fn drop(&mut self) {
        if !self.waiters.is_empty() {
            self.engine.handle(Event::Leave(&self.waiters));
        }
    }
}

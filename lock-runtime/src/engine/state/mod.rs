//! The state machine: every key that this process holds or awaits in one store, and its timer.
//!
//! It knows no store, logs nothing and reads no clock. It takes an [`Event`] and the time, and
//! returns [`Effects`], so the simulation can play any order of events against it.

mod effects;
mod grant;
mod key;
mod local_queue;
mod pending;
#[cfg(test)]
mod simulation;
mod terms;
mod waiter;

use std::collections::BTreeSet;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use hashbrown::HashMap;

pub(super) use self::effects::Requests;
use self::effects::{Context, Effects};
use self::key::KeyState;
pub(crate) use self::terms::{RenewalPolicy, Terms};
pub(crate) use self::waiter::{Intent, PICKUP_TIME, Stage, Status, Waiter};
use crate::clock::Moment;
use crate::error::ErrorKind;
use crate::store::{Answer, ClientId, Operation, Request, Signal, StoreError};

/// The most timers that one tick serves, so that callers do not wait long for the mutex.
const TIMERS_PER_TICK: usize = 512;
/// Most keys are released long before they are due, so a key gets a timer only if it is due before
/// the next scan of all keys. This is the time between scans.
const SCAN_EVERY: Duration = Duration::from_millis(250);
/// Room for so few keys is kept for reuse: allocating on one thread and freeing on another is slow.
const FEW_KEYS: usize = 1024;

pub(crate) enum Event<'a> {
    /// Callers ask for their keys. Each must `Leave` later, whatever its outcome.
    Enter(&'a [Arc<Waiter>]),
    /// Callers stop waiting, or release.
    Leave(&'a [Arc<Waiter>]),
    /// Sets the end of holds that were [`RenewalPolicy::Provisional`].
    Limit(&'a [Arc<Waiter>], Moment),
    /// The store's answer to each request, and when they were sent.
    Answered(&'a [Request], &'a [Answer], Moment),
    /// These have had no answer for a while. One may still come.
    Stalled(&'a [Request]),
    /// These were dropped before sending, as [`State::wants`] allowed.
    Unsent(&'a [Request]),
    Signal(&'a Signal),
    /// The time of [`State::due`] has come.
    Tick,
    /// Shutdown turns callers away, except those that a holder's body waits for.
    Close,
    /// Shutdown turns everyone away, ends renewal, and tells bodies to stop.
    Stop,
    /// No request will be sent or answered any more.
    DriverDied,
}

pub(crate) struct State {
    /// Each with the time at which it is next due.
    keys: HashMap<Arc<str>, (Moment, Box<KeyState>)>,
    #[expect(clippy::vec_box, reason = "the boxes are what is reused")]
    spare: Vec<Box<KeyState>>,
    timers: BTreeSet<(Moment, Arc<str>)>,
    next_scan: Moment,
    admission: Admission,
    cx: Context,
}

/// Who may still wait for a lock.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Admission {
    All,
    NestedCalls,
    Closed,
    Failed,
}

impl State {
    pub fn new(client: ClientId, random: Rng) -> Self {
        Self {
            keys: HashMap::new(),
            timers: BTreeSet::new(),
            spare: Vec::new(),
            next_scan: Moment::PAST,
            admission: Admission::All,
            cx: Context::new(client, random),
        }
    }

    pub fn handle(&mut self, event: Event<'_>, now: Moment) -> Effects {
        // Threads read the clock before they take the mutex, so their times can be out of order.
        self.cx.now = self.cx.now.max(now);
        match event {
            Event::Enter(waiters) => waiters.iter().for_each(|waiter| self.enter(waiter)),
            Event::Leave(waiters) => waiters.iter().for_each(|waiter| self.leave(waiter)),
            Event::Limit(waiters, limit) => waiters.iter().for_each(|waiter| {
                self.update(&waiter.key, |key, cx| key.limit(waiter, limit, cx));
            }),
            Event::Answered(requests, answers, sent) => {
                for (request, answer) in requests.iter().zip(answers) {
                    let answer = answer.clone();
                    self.update(&request.key, |k, cx| k.answered(request, answer, sent, cx));
                }
            }
            Event::Stalled(requests) => requests.iter().for_each(|request| {
                self.update(&request.key, |key, cx| key.stalled(request, cx));
            }),
            Event::Unsent(requests) => requests.iter().for_each(|request| {
                self.update(&request.key, |key, _| key.acquire_unsent());
            }),
            Event::Signal(Signal::Wake(key)) => self.update(key, |key, _| key.ask_again()),
            Event::Signal(Signal::Reconnected) => self.update_all(|key, _| key.reconnected()),
            Event::Tick => self.tick(),
            Event::Close => self.restrict(Admission::NestedCalls),
            Event::Stop => {
                self.restrict(Admission::Closed);
                self.update_all(KeyState::stop_holders);
            }
            Event::DriverDied => {
                self.restrict(Admission::Failed);
                self.update_all(KeyState::abandon);
            }
        }
        mem::take(&mut self.cx.effects)
    }

    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    /// When the next [`Event::Tick`] is needed.
    pub fn due(&self) -> Moment {
        self.timers.first().map_or(self.next_scan, |&(due, _)| due)
    }

    /// Whether anyone in this process holds or awaits the key.
    pub fn knows(&self, key: &str) -> bool {
        self.keys.contains_key(key)
    }

    /// False for an acquire whose callers have all left. An outage can queue up many of those.
    pub fn wants(&self, request: &Request) -> bool {
        let has_waiters = || {
            self.keys
                .get(&request.key)
                .is_some_and(|(_, k)| k.queue.first().is_some())
        };
        !matches!(request.operation, Operation::Acquire(_)) || has_waiters()
    }

    /// `Some` while shutdown has a request, a lock delay or an awaited holder to wait for. The time
    /// is the end of the last such delay. One that lasts as long as its lease is left to the store.
    pub fn unfinished(&self, is_awaited: fn(&Waiter) -> bool) -> Option<Moment> {
        let keys = self.keys.values();
        keys.filter_map(|(_, key)| key.unfinished(is_awaited)).max()
    }

    fn enter(&mut self, waiter: &Arc<Waiter>) {
        if let Some(refusal) = self.admission.refusal(waiter) {
            return self.cx.refuse(waiter, refusal);
        }
        let new = || (Moment::NEVER, self.spare.pop().unwrap_or_default());
        self.keys.entry(Arc::clone(&waiter.key)).or_insert_with(new);
        self.update(&waiter.key, |key, cx| key.enter(waiter, cx));
    }

    fn leave(&mut self, waiter: &Arc<Waiter>) {
        let mut awaits_store = false;
        self.update(&waiter.key, |key, cx| awaits_store = key.leave(waiter, cx));
        self.cx.tell(waiter, |status| {
            status.deadline = Moment::PAST;
            if !awaits_store {
                status.release = Some(Ok(()));
            }
        });
    }

    fn tick(&mut self) {
        if self.next_scan <= self.cx.now {
            self.next_scan = self.cx.now + SCAN_EVERY;
            let soon = self
                .keys
                .iter()
                .filter(|(_, (due, _))| *due < self.next_scan);
            self.timers
                .extend(soon.map(|(key, (due, _))| (*due, Arc::clone(key))));
            self.keys.shrink_to(FEW_KEYS.max(4 * self.keys.len()));
        }
        for _ in 0..TIMERS_PER_TICK {
            match self.timers.first() {
                Some((due, key)) if *due <= self.cx.now => self.update(&Arc::clone(key), |_, _| ()),
                _ => break,
            }
        }
    }

    fn restrict(&mut self, admission: Admission) {
        let admission = self.admission.max(admission);
        self.admission = admission;
        self.update_all(|key, cx| key.queue.refuse(|waiter| admission.refusal(waiter), cx));
    }

    fn update_all(&mut self, change: impl Fn(&mut KeyState, &mut Context)) {
        for key in self.keys.keys().cloned().collect::<Vec<_>>() {
            self.update(&key, &change);
        }
    }

    /// Changes a key's state, if it has one, and then does whatever has become due.
    fn update(&mut self, name: &str, change: impl FnOnce(&mut KeyState, &mut Context)) {
        let Some((key, (due, state))) = self.keys.get_key_value_mut(name) else {
            return;
        };
        change(state, &mut self.cx);
        let before = mem::replace(due, state.advance(key, &mut self.cx));
        if before != *due && before < self.next_scan {
            self.timers.remove(&(before, Arc::clone(key)));
        }
        if before != *due && *due < self.next_scan {
            self.timers.insert((*due, Arc::clone(key)));
        }
        if state.is_empty()
            && let Some((_, state)) = self.keys.remove(name)
            && self.spare.len() < FEW_KEYS
            && state.queue.is_small()
        {
            self.spare.push(state);
        }
    }
}

impl Admission {
    fn refusal(self, waiter: &Waiter) -> Option<ErrorKind> {
        match self {
            Self::All => None,
            Self::NestedCalls if waiter.intent.is_nested => None,
            Self::NestedCalls | Self::Closed => Some(ErrorKind::Closed),
            Self::Failed => Some(ErrorKind::Store(StoreError::panicked())),
        }
    }
}

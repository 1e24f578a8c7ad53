//! When a partition sends. Times are in microseconds.

use std::time::Duration;

use super::*;
use crate::clock::Nanos;
use crate::store::{ClientId, MemoryStore, Operation, Owner};

const ROUND_TRIP: u64 = 200;
const RENEW: Operation = Operation::Renew {
    lease: Duration::from_secs(1),
};

#[derive(Default)]
struct Callers {
    partition: Partition,
    now: Moment,
    serial: u64,
}

impl Callers {
    /// Callers that have long been coming back at once.
    fn busy(callers: usize) -> Self {
        let mut busy = Self::default();
        assert_eq!(busy.steady(callers, 10), [callers]);
        busy
    }

    fn pass(&mut self, time: u64) {
        self.now = self.now + Nanos(1000 * time);
    }

    fn ask(&mut self, operation: Operation) -> Option<Arc<[Request]>> {
        self.serial += 1;
        let (client, serial) = (ClientId(1), self.serial);
        let request = Request {
            key: "key".into(),
            owner: Owner { client, serial },
            operation,
        };
        self.partition.push(request, self.now);
        self.partition.next_batch(self.now)
    }

    /// Answers `answered` callers, of whom `back` ask again, `gap` apart.
    fn cycle(&mut self, answered: usize, back: usize, gap: u64) -> Vec<Arc<[Request]>> {
        let sent = self.now;
        self.pass(ROUND_TRIP);
        self.partition.muster.answered(answered, sent, self.now);
        let ask = |_| {
            self.pass(gap);
            self.ask(Operation::Release)
        };
        (0..back).filter_map(ask).collect()
    }

    /// The sizes of the batches in the last of many cycles.
    fn steady(&mut self, callers: usize, gap: u64) -> Vec<usize> {
        let cycles = (0..20).map(|_| self.cycle(callers, callers, gap));
        let last = cycles.fold(Vec::new(), |_, last| last);
        last.iter().map(|batch| batch.len()).collect()
    }

    /// Leaves a batch of all the callers unanswered.
    fn fly(&mut self, callers: usize) {
        let store: Arc<dyn Store> = Arc::new(MemoryStore::new());
        let batch = self.cycle(callers, callers, 10).remove(0);
        let flight = Flight::new(&store, batch, self.now);
        self.partition.flights.push(flight);
    }
}

#[test]
fn only_callers_that_keep_coming_back_at_once_are_waited_for() {
    assert_eq!(Callers::default().cycle(5, 5, 10).len(), 5);
    assert_eq!(Callers::busy(5).steady(5, 100), [1; 5]);
}

#[test]
fn a_caller_that_stays_away_delays_the_others_by_one_round_trip_at_most() {
    let mut callers = Callers::busy(5);
    assert!(callers.cycle(5, 4, 10).is_empty());
    let end = callers.now + Nanos(1000 * (ROUND_TRIP - 40));
    assert_eq!(callers.partition.waits_until(callers.now), Some(end));
    assert_eq!(callers.partition.next_batch(end).unwrap().len(), 4);
}

#[test]
fn nothing_waits_while_nothing_is_asked() {
    let mut callers = Callers::busy(5);
    callers.cycle(5, 0, 10);
    assert_eq!(callers.partition.waits_until(callers.now), None);
}

#[test]
fn a_crowd_is_not_waited_for() {
    let mut callers = Callers::busy(5);
    callers.partition.crowd = 256;
    assert_eq!(callers.cycle(5, 5, 10).len(), 5);
}

#[test]
fn a_renewal_ends_the_wait() {
    let mut callers = Callers::busy(5);
    callers.cycle(5, 2, 10);
    assert_eq!(callers.ask(RENEW).unwrap().len(), 3);

    let mut callers = Callers::busy(2);
    callers.fly(2);
    assert!((0..2).all(|_| callers.ask(Operation::Release).is_none()));
    assert_eq!(callers.ask(RENEW).unwrap().len(), 3);
}

#[test]
fn a_lone_busy_caller_holds_nobody_up() {
    for operation in [RENEW, Operation::Release] {
        let mut callers = Callers::busy(1);
        callers.fly(1);
        assert!(callers.ask(operation).is_some());
    }
}

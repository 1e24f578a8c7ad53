//! What a client remembers of the rows in which it holds or waits, or has just left to a waiter.
//!
//! A memo only picks the cheapest statement. One that is stale or missing costs a round trip.

use std::time::Duration;

use tokio::time::Instant;

use super::journal::Stamp;
use super::round::Version;
use crate::store::{ClientId, Entry, Operation, Queue, Request, WAITER_TTL, Wakeup};

/// A waiter writes again when its entry has less than this left.
pub(super) const REFRESH_AT: Duration = WAITER_TTL.checked_div(2).unwrap();

/// A waiter that gets wake-ups asks again within this time only because it was woken.
const WOKEN_WITHIN: Duration = Duration::from_millis(200);

/// Another client's waiter is unlikely to have come and gone within this time.
const STILL_QUEUED_FOR: Duration = Duration::from_millis(10);

/// A row as this client's last append left it.
pub(super) struct Memo {
    pub version: Version,
    queue: Queue<()>,
    stamp: Stamp,
    /// No later than the stamp.
    sent: Instant,
    /// Whether the client has anything more to ask about an entry of its own.
    has_stake: bool,
}

impl Memo {
    /// `None` when there is nothing to learn from it.
    pub fn new(
        client: ClientId,
        version: Version,
        queue: &Queue<&str>,
        stamp: Stamp,
        sent: Instant,
    ) -> Option<Self> {
        let entries = queue.entries().iter();
        let mut own = entries.clone().filter(|entry| entry.owner.client == client);
        let has_stake = own.any(|entry| entry.hold.is_none_or(|hold| hold.renewable));
        let has_waiter = entries.clone().any(|entry| entry.hold.is_none());
        let unlabelled = entries.map(|entry| Entry {
            owner: entry.owner,
            mode: entry.mode,
            expires: entry.expires,
            hold: entry.hold,
            label: (),
        });
        (has_stake || has_waiter).then(|| Self {
            has_stake,
            version,
            queue: unlabelled.collect(),
            stamp,
            sent,
        })
    }

    /// What those of the requests that end entries would leave of the queue.
    pub fn after<'a>(&self, requests: impl Iterator<Item = &'a Request>) -> Queue<()> {
        let (mut queue, Stamp { token, time }) = (self.queue.clone(), self.stamp);
        for request in requests.filter(|request| ends_entry(request)) {
            queue.apply(request.owner, &request.operation, time, token, |_| ());
        }
        queue
    }

    /// Whether the request is from a waiter that is likely still kept out, and needs no write yet.
    pub fn is_poll(&self, request: &Request, wakeup: Wakeup) -> bool {
        (wakeup == Wakeup::Polled || self.sent.elapsed() > WOKEN_WITHIN)
            && waits_beyond(&self.queue, request, self.now() + REFRESH_AT)
    }

    /// Whether the request is from a waiter that is due to write in order to keep its place, or
    /// from a new owner that is likely to be kept out.
    pub fn only_queues(&self, request: &Request) -> bool {
        let (Operation::Acquire(terms), entries) = (request.operation, self.queue.entries()) else {
            return false;
        };
        let age = self.sent.elapsed();
        match entries.iter().find(|entry| entry.owner == request.owner) {
            Some(own) => own.hold.is_none() && age >= REFRESH_AT,
            None => age < STILL_QUEUED_FOR && !terms.mode.admits(entries.iter().map(|e| e.mode)),
        }
    }

    pub fn is_over(&self) -> bool {
        let now = self.now();
        !self.has_stake || self.queue.entries().iter().all(|entry| entry.expires < now)
    }

    fn now(&self) -> Duration {
        self.stamp.time + self.sent.elapsed()
    }
}

pub(super) fn ends_entry(request: &Request) -> bool {
    matches!(request.operation, Operation::Release | Operation::Withdraw)
}

/// Whether the request is an acquire by an owner whose waiting entry lasts beyond `time`.
pub(super) fn waits_beyond<L>(queue: &Queue<L>, request: &Request, time: Duration) -> bool {
    let mut entries = queue.entries().iter();
    matches!(request.operation, Operation::Acquire(_))
        && entries
            .find(|entry| entry.owner == request.owner)
            .is_some_and(|entry| entry.hold.is_none() && entry.expires > time)
}

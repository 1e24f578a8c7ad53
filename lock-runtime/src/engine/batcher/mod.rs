//! Turns requests into batches, without a timer.
//!
//! An idle partition sends at once, or after a short [muster](super::muster), and whatever arrives
//! meanwhile goes into its next batch. A batch that takes long counts as stalled and no longer holds
//! up the others, so one dead connection costs no lease.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::task::{Context, Poll};

use hashbrown::HashSet;

use super::flight::{Flight, Progress, is_renewal};
use super::muster::Muster;
use super::vigil::Awaited;
use crate::clock::Moment;
use crate::store::{Request, Store};

const LARGEST_BATCH: usize = 512;
/// Half of a smaller crowd is not worth a round trip.
const SMALLEST_HALF: usize = 64;
/// Over about how many batches a crowd that has left is forgotten.
const CROWD_MEMORY: usize = 64;
const MOST_IN_FLIGHT: usize = 6;
/// The rest are kept for renewals, which nothing else that hangs may hold up.
const MOST_MIXED_IN_FLIGHT: usize = 4;

pub(super) struct Batcher {
    store: Arc<dyn Store>,
    partitions: BTreeMap<u16, Partition>,
}

#[derive(Default)]
struct Partition {
    /// These go first: a crowd of new callers must not cost a holder its lease.
    renewals: VecDeque<Request>,
    others: VecDeque<Request>,
    flights: Vec<Flight>,
    /// The most requests that were under way at once lately.
    crowd: usize,
    muster: Muster,
}

impl Batcher {
    pub fn new(store: Arc<dyn Store>) -> Self {
        let partitions = BTreeMap::new();
        Self { store, partitions }
    }

    pub fn push(&mut self, request: Request, now: Moment) {
        let partition = self.store.partition(&request.key);
        let partition = self.partitions.entry(partition).or_default();
        partition.push(request, now);
    }

    /// When a batch will stall or time out.
    pub fn due(&self) -> Moment {
        let flights = self.partitions.values().flat_map(|p| &p.flights);
        flights.map(Flight::due).min().unwrap_or(Moment::NEVER)
    }

    /// When the first batch that waits for more requests must go. That is too soon for a timer.
    pub fn waits_until(&self, now: Moment) -> Option<Moment> {
        let ends = self.partitions.values().filter_map(|p| p.waits_until(now));
        ends.min()
    }

    pub fn awaited(&self) -> Awaited {
        let flights = self.partitions.values().flat_map(|p| &p.flights);
        match flights.map(|flight| flight.batch.len()).sum() {
            0 => Awaited::Request,
            1 => Awaited::LoneAnswer,
            _ => Awaited::SeveralAnswers,
        }
    }

    /// Starts every batch that may go.
    pub fn send(&mut self, now: Moment) {
        for partition in self.partitions.values_mut() {
            while let Some(batch) = partition.next_batch(now) {
                partition.flights.push(Flight::new(&self.store, batch, now));
            }
        }
    }

    /// The first news of any batch. The caller polls again when [`due`](Self::due).
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Progress> {
        let now = Moment::now();
        for partition in self.partitions.values_mut() {
            for (place, flight) in partition.flights.iter_mut().enumerate() {
                let progress = flight.poll(now, cx);
                if let Poll::Ready(Progress::Answered { batch, sent, .. }) = &progress {
                    let callers = batch.iter().filter(|request| !is_renewal(request));
                    partition.muster.answered(callers.count(), *sent, now);
                    partition.flights.remove(place);
                    return progress;
                } else if progress.is_ready() {
                    return progress;
                }
            }
        }
        Poll::Pending
    }
}

impl Partition {
    fn push(&mut self, request: Request, now: Moment) {
        if is_renewal(&request) {
            return self.renewals.push_back(request);
        }
        self.muster.asked(now);
        self.others.push_back(request);
    }

    fn moving(&self) -> impl Iterator<Item = &Flight> {
        self.flights.iter().filter(|flight| !flight.stalled)
    }

    /// Whether its callers are so few, and back so soon, that they are best kept in one batch.
    /// No renewal waits for that.
    fn musters(&self) -> bool {
        self.crowd <= SMALLEST_HALF && self.muster.is_worthwhile() && self.renewals.is_empty()
    }

    fn waits_until(&self, now: Moment) -> Option<Moment> {
        let waits = self.musters() && !self.others.is_empty() && self.moving().next().is_none();
        self.muster.until().filter(|&until| waits && until > now)
    }

    /// How large a batch must be to go now, if any may. A second batch keeps the server busy while
    /// the client works on the first, and is worth its round trip once it is as large.
    fn smallest(&self, largest: usize, now: Moment) -> Option<usize> {
        let mut moving = self.moving();
        match (moving.next(), moving.next()) {
            (None, _) if self.waits_until(now).is_some() => Some(largest),
            (None, _) => Some(1),
            (Some(first), None) if self.musters() && first.batch.len() > 1 => Some(largest),
            (Some(first), None) => Some(first.batch.len().min(largest)),
            (Some(_), Some(_)) => None,
        }
    }

    /// Takes the next batch, if one may go. Callers that went in one batch come back together, so a
    /// crowd is halved, or it would leave the client and the server idle in turn.
    fn next_batch(&mut self, now: Moment) -> Option<Arc<[Request]>> {
        let mixed = self.flights.iter().filter(|flight| !flight.only_renews());
        let others = if mixed.count() < MOST_MIXED_IN_FLIGHT {
            self.others.len()
        } else {
            0
        };
        let waiting = self.renewals.len() + others;
        let flying: usize = self.flights.iter().map(|flight| flight.batch.len()).sum();
        self.crowd = self.crowd.max(waiting + flying);
        let largest = self.crowd.div_ceil(2).clamp(SMALLEST_HALF, LARGEST_BATCH);
        let size = waiting.min(largest);
        if size < self.smallest(largest, now)? || self.flights.len() >= MOST_IN_FLIGHT {
            return None;
        }
        self.crowd -= self.crowd.div_ceil(CROWD_MEMORY);
        // The batch ends before an owner's second request, as stores are promised.
        let (mut batch, mut owners) = (Vec::with_capacity(size), HashSet::with_capacity(size));
        let renewals = size.min(self.renewals.len());
        for (queue, room) in [
            (&mut self.renewals, renewals),
            (&mut self.others, size - renewals),
        ] {
            let next = || queue.pop_front_if(|next| owners.insert(next.owner.serial));
            batch.extend(std::iter::from_fn(next).take(room));
        }
        Some(batch.into())
    }
}

#[cfg(test)]
mod tests;

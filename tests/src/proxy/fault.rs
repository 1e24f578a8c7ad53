//! What can be wrong with a connection.

use std::time::Duration;

/// Which of a connection's bytes a fault affects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the client to the server.
    Requests,
    /// From the server to the client.
    Replies,
    /// Both ways.
    Both,
}

/// What a [`Proxy`](super::Proxy) does to a connection, until it is healed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Bytes arrive this much later, in order.
    Delay(Direction, Duration),
    /// Nothing arrives, not even a close, and healing delivers it all. This is what dropped
    /// packets look like through TCP.
    Stall(Direction),
    /// Bytes are lost for good. Healing cuts the connections that lost any.
    Discard(Direction),
    /// Both ends are reset.
    Cut,
}

/// All the faults that are in force on a connection.
#[derive(Clone, Copy, Default)]
pub(super) struct Condition {
    /// For requests, and for replies.
    pub flows: [Flow; 2],
    pub cut: bool,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Flow {
    pub delay: Duration,
    pub stalled: bool,
    pub discarding: bool,
    pub lost_bytes: bool,
}

pub(super) const REQUESTS: usize = 0;
pub(super) const REPLIES: usize = 1;

impl Direction {
    /// Its indices into [`Condition::flows`].
    pub(super) fn flows(self) -> std::ops::RangeInclusive<usize> {
        match self {
            Direction::Requests => REQUESTS..=REQUESTS,
            Direction::Replies => REPLIES..=REPLIES,
            Direction::Both => REQUESTS..=REPLIES,
        }
    }
}

impl Condition {
    pub fn add(&mut self, fault: Fault) {
        let mut change = |direction: Direction, change: &dyn Fn(&mut Flow)| {
            self.flows[direction.flows()].iter_mut().for_each(change);
        };
        match fault {
            Fault::Delay(direction, delay) => change(direction, &|flow| flow.delay = delay),
            Fault::Stall(direction) => change(direction, &|flow| flow.stalled = true),
            Fault::Discard(direction) => change(direction, &|flow| flow.discarding = true),
            Fault::Cut => self.cut = true,
        }
    }

    pub fn heal(&mut self) {
        self.cut |= self.flows.iter().any(|flow| flow.lost_bytes);
        self.flows = Default::default();
    }
}

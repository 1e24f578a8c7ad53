//! When the driver stays awake for its next event.
//!
//! Waking a thread takes about as long as a round trip to a server on the same machine. A lone
//! caller in a tight loop would wait for that twice in each request: when it asks, and when the
//! store answers. So where such waits have lately been short, the driver polls through them. It never
//! polls for a distant server's answer, for a batch's, or through pauses between calls.

use std::future::pending;

use super::streak::Streak;
use crate::clock::{Moment, Nanos};

/// The longest that the driver polls for one event.
const SHORT: Nanos = Nanos(100_000);

/// What the driver waits for.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Awaited {
    #[default]
    Request,
    LoneAnswer,
    SeveralAnswers,
}

#[derive(Default)]
pub(super) struct Vigil {
    awaited: Awaited,
    since: Moment,
    short_requests: Streak,
    short_answers: Streak,
}

impl Vigil {
    /// Takes note of what is awaited now, and returns until when to poll for it.
    pub fn turn_to(&mut self, awaited: Awaited, now: Moment) -> Option<Moment> {
        if awaited != self.awaited {
            let was_short = now < self.since + SHORT;
            match self.awaited {
                Awaited::Request => self.short_requests.note(was_short),
                Awaited::LoneAnswer => self.short_answers.note(was_short),
                Awaited::SeveralAnswers => *self = Self::default(),
            }
            (self.awaited, self.since) = (awaited, now);
        }
        let polls = match awaited {
            Awaited::Request => self.short_requests.holds(),
            Awaited::LoneAnswer => self.short_answers.holds() && self.short_requests.holds(),
            Awaited::SeveralAnswers => false,
        };
        Some(self.since + SHORT).filter(|&end| polls && end > now)
    }
}

/// Keeps this thread from sleeping until `end`. Its other tasks and its sockets are served meanwhile.
/// Without an end it lets the thread sleep, and never returns.
pub(super) async fn stay_awake(end: Option<Moment>) {
    let Some(end) = end else {
        return pending().await;
    };
    while Moment::now() < end {
        // The callers that it waits for may need this core.
        std::thread::yield_now();
        tokio::task::yield_now().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the driver polls for the answer and for the next request, after many such calls.
    fn polls(answer: Awaited, round_trip: u64, pause: u64) -> [bool; 2] {
        let (mut vigil, mut now) = (Vigil::default(), Moment(1));
        let mut wait = |awaited, micros: u64| {
            let polls = vigil.turn_to(awaited, now).is_some();
            now = now + Nanos(1000 * micros);
            polls
        };
        let calls = (0..1000).map(|_| [wait(answer, round_trip), wait(Awaited::Request, pause)]);
        calls.last().unwrap()
    }

    #[test]
    fn the_driver_polls_only_through_the_short_waits_of_a_lone_busy_caller() {
        assert_eq!(polls(Awaited::LoneAnswer, 50, 20), [true, true]);
        assert_eq!(polls(Awaited::LoneAnswer, 500, 20), [false, true]);
        assert_eq!(polls(Awaited::LoneAnswer, 50, 500), [false, false]);
        assert_eq!(polls(Awaited::SeveralAnswers, 50, 20), [false, false]);
    }
}

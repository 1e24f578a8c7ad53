//! When the driver stays awake for its next event.
//!
//! Waking a thread takes about as long as a round trip to a server on the same machine. A lone
//! caller in a tight loop would wait for that twice in each request: when it asks, and when the
//! store answers. So where such waits have lately been short, the driver polls through them. It never
//! polls for a distant server's answer, through pauses between calls, or for several callers.

use std::future::pending;

use crate::clock::{Moment, Nanos};

/// The longest that the driver polls for one event.
const SHORT: Nanos = Nanos(100_000);
/// Each short wait adds one to a streak, and this much of it predicts another.
const STREAK: u8 = 8;
/// What a long wait takes off, so that one hiccup changes nothing and a few end the polling.
const SETBACK: u8 = 4;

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
    short_requests: u8,
    short_answers: u8,
}

impl Vigil {
    /// Takes note of what is awaited now, and returns until when to poll for it.
    pub fn turn_to(&mut self, awaited: Awaited, now: Moment) -> Moment {
        if awaited != self.awaited {
            let was_short = now < self.since + SHORT;
            let extend = |streak: u8| match was_short {
                true => (streak + 1).min(2 * STREAK),
                false => streak.saturating_sub(SETBACK),
            };
            match self.awaited {
                Awaited::Request => self.short_requests = extend(self.short_requests),
                Awaited::LoneAnswer => self.short_answers = extend(self.short_answers),
                Awaited::SeveralAnswers => (self.short_requests, self.short_answers) = (0, 0),
            }
            (self.awaited, self.since) = (awaited, now);
        }
        let streak = match awaited {
            Awaited::Request => self.short_requests,
            Awaited::LoneAnswer => self.short_answers.min(self.short_requests),
            Awaited::SeveralAnswers => 0,
        };
        if streak < STREAK {
            Moment::PAST
        } else {
            self.since + SHORT
        }
    }
}

/// Keeps this thread from sleeping until `end`. Its other tasks and its sockets are served meanwhile.
pub(super) async fn stay_awake<T>(end: Moment) -> T {
    while end > Moment::PAST && Moment::now() < end {
        tokio::task::yield_now().await;
    }
    pending().await
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the driver polls for the answer and for the next request, after many such calls.
    fn polls(answer: Awaited, round_trip: u64, pause: u64) -> [bool; 2] {
        let (mut vigil, mut now) = (Vigil::default(), Moment(1));
        let mut wait = |awaited, micros: u64| {
            let polls = vigil.turn_to(awaited, now) > now;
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

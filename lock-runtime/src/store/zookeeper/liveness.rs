//! How long a session is certain to live.
//!
//! The leader ends a session one timeout after it last heard of it. A follower reports its clients
//! to the leader only when the leader pings it, every half tick, and a write that it forwards does
//! not count as a report. Half a tick is at most a quarter of the timeout.
//!
//! So neither an answered request nor a confirmed write proves that the session was refreshed. The
//! two together do: if a write is confirmed that was sent a quarter of the timeout after a
//! heartbeat, the follower still had its leader then, and so had reported that heartbeat.

use std::collections::VecDeque;
use std::time::Duration;

use crate::clock::Moment;

pub(super) struct Liveness {
    timeout: Duration,
    /// When the heartbeats that were answered had been sent, oldest first.
    heartbeats: VecDeque<Moment>,
    alive_until: Moment,
}

impl Liveness {
    /// A session is opened by the leader itself, so it lives for a timeout from the request.
    pub fn new(asked_for: Moment, timeout: Duration) -> Self {
        Self {
            timeout,
            heartbeats: VecDeque::new(),
            alive_until: asked_for + timeout,
        }
    }

    pub fn heartbeat_pause(&self) -> Duration {
        self.timeout / 8
    }

    /// While no heartbeat is missed, a confirmed write proves that the session lives this long.
    pub fn longest_lease(&self) -> Duration {
        self.timeout / 2
    }

    pub fn heartbeat_answered(&mut self, sent: Moment) {
        self.heartbeats
            .retain(|&earlier| sent - earlier < self.timeout);
        self.heartbeats.push_back(sent);
    }

    pub fn write_confirmed(&mut self, sent: Moment) {
        self.alive_until = self.proven_by_write(sent);
    }

    /// Whether a write now would prove a useful lease. After a long silence it would not.
    pub fn can_prove_a_lease(&self, now: Moment) -> bool {
        self.proven_by_write(now) - now >= self.timeout / 4
    }

    fn proven_by_write(&self, sent: Moment) -> Moment {
        let was_reported = |heartbeat: &&Moment| sent - **heartbeat >= self.timeout / 4;
        match self.heartbeats.iter().rfind(was_reported) {
            Some(&heartbeat) => self.alive_until.max(heartbeat + self.timeout),
            None => self.alive_until,
        }
    }

    /// Whether the longest lease can be given without a new write.
    pub fn is_proven(&self, start: Moment) -> bool {
        self.alive_until - start >= self.longest_lease()
    }

    /// The lease from `start` that the session is certain to outlive, unless it is too short.
    pub fn safe_lease(&self, start: Moment, asked: Duration) -> Option<Duration> {
        let proven = self.longest_lease().min(self.alive_until - start);
        (proven >= asked.min(self.timeout / 8)).then(|| proven.min(asked))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(40);
    const ASKED: Duration = Duration::from_secs(30);

    /// A session with a heartbeat every 5 s for its first 100 s, and its clock.
    fn steady() -> (Liveness, impl Fn(u64) -> Moment) {
        let opened = Moment::now();
        let at = move |second| opened + Duration::from_secs(second);
        let mut liveness = Liveness::new(opened, TIMEOUT);
        for second in (5..=100).step_by(5) {
            liveness.heartbeat_answered(at(second));
        }
        (liveness, at)
    }

    #[test]
    fn heartbeats_prove_nothing_until_a_write_follows() {
        let (mut liveness, at) = steady();
        assert!(!liveness.is_proven(at(101)));
        assert_eq!(liveness.safe_lease(at(101), ASKED), None);
        liveness.write_confirmed(at(101));
        assert!(liveness.is_proven(at(101)));
        assert_eq!(liveness.safe_lease(at(101), ASKED), Some(TIMEOUT / 2));
    }

    #[test]
    fn after_a_silence_a_write_proves_only_what_was_left_before_it() {
        for (thawed, left) in [(130, Some(10)), (139, None)] {
            let (mut liveness, at) = steady();
            liveness.heartbeat_answered(at(thawed));
            liveness.write_confirmed(at(thawed));
            assert_eq!(
                liveness.safe_lease(at(thawed), ASKED),
                left.map(Duration::from_secs)
            );

            liveness.write_confirmed(at(thawed + 10));
            assert_eq!(
                liveness.safe_lease(at(thawed + 10), ASKED),
                Some(TIMEOUT / 2)
            );
        }
    }
}

//! Which of a primary's replicas a write must wait for.
//!
//! A primary lists a replica as online once it has sent the data, though the replica confirms
//! nothing until it has loaded them. Its offset reads 0 meanwhile. But so does that of a replica in
//! step with a primary that has had no writes, or of one that has just reconnected, and those can be
//! promoted. So writes wait for a replica at 0 until it proves to be loading:
//!
//! - One in step confirms the write.
//! - One that loads keeps sending keep-alives, which reset its `lag`, and yet stays at 0.
//! - One that has stalled does neither, and writes go on waiting for it.

use std::time::Duration;

use hashbrown::HashMap;

use super::info::Info;
use crate::clock::Moment;

/// Redis counts `lag` on a coarse clock, which enters each second a little after the one in `INFO`.
const COARSE_CLOCK_DELAY: Duration = Duration::from_millis(500);

/// A replica that has been gone for this long is taken to have been removed, and not promoted.
const MISSED_FOR: Duration = Duration::from_hours(1);

#[derive(Default)]
pub(super) struct Replicas {
    confirming: usize,
    at_zero: HashMap<String, AtZero>,
    /// The most that were connected at once, and when they last were.
    most: (usize, Moment),
    is_one_missing: bool,
}

#[derive(Clone, Copy)]
enum AtZero {
    /// `overdue_at` is the server's second in which it first failed to confirm a write.
    MaybeLoading {
        overdue_at: Option<u64>,
    },
    Loading,
}

impl Replicas {
    /// Those that have confirmed a write, and those that the server does not describe.
    pub fn confirming(&self) -> usize {
        self.confirming
    }

    /// The [`confirming`](Self::confirming) ones, and those at 0 that have not proved to be loading.
    pub fn awaited(&self) -> usize {
        let undecided = |state: &&AtZero| matches!(state, AtZero::MaybeLoading { .. });
        self.confirming + self.at_zero.values().filter(undecided).count()
    }

    /// Whether a replica has left, and so may have been promoted.
    pub fn is_one_missing(&self) -> bool {
        self.is_one_missing
    }

    /// The offset that every awaited replica has reached. With none, it is the primary's own.
    pub fn lowest_offset(&self, info: &Info) -> u64 {
        let offsets = info.online_replicas().map(|replica| replica.offset);
        let offsets = Vec::from_iter(offsets.filter(|&offset| offset > 0));
        if offsets.len() < self.awaited() {
            return 0;
        }
        offsets.into_iter().fold(info.offset(), u64::min)
    }

    pub fn note(&mut self, info: &Info) {
        let before = std::mem::take(&mut self.at_zero);
        for replica in info.online_replicas().filter(|it| it.offset == 0) {
            let known = before.get(&replica.id).copied();
            let state = known.unwrap_or(AtZero::MaybeLoading { overdue_at: None });
            self.at_zero.insert(replica.id, state);
        }
        // Subtracting means that a replica in a form that we do not know is waited for.
        let connected = info.connected_replicas();
        self.confirming = connected.saturating_sub(info.syncing_replicas() + self.at_zero.len());

        let now = Moment::now();
        if connected >= self.most.0 || now - self.most.1 > MISSED_FOR {
            self.most = (connected, now);
        }
        self.is_one_missing = connected < self.most.0.max(info.has_had_replicas().into());
    }

    /// Takes in a full `INFO` that followed a `WAIT`.
    pub fn note_after_wait(&mut self, info: &Info) {
        self.note(info);
        // Until the first write there is nothing to confirm, so 0 proves nothing.
        if info.offset() == 0 {
            return;
        }
        let now = info.clock().as_secs();
        let coarse_now = info.clock().saturating_sub(COARSE_CLOCK_DELAY).as_secs();
        for replica in info.online_replicas() {
            if let Some(state) = self.at_zero.get_mut(&replica.id)
                && let AtZero::MaybeLoading { overdue_at } = state
                && *overdue_at.get_or_insert(now) < coarse_now.saturating_sub(replica.lag)
            {
                *state = AtZero::Loading;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each reading is the server's clock in milliseconds, and the replica's `lag`.
    fn is_awaited_after(readings: &[(u64, u64)]) -> bool {
        let mut replicas = Replicas::default();
        for (clock, lag) in readings {
            replicas.note_after_wait(&Info(format!(
                "server_time_usec:{clock}000\nmaster_repl_offset:9\n\
                 slave0:ip=a,port=1,state=online,offset=0,lag={lag}"
            )));
        }
        replicas.awaited() == 1
    }

    #[test]
    fn a_silent_replica_is_awaited_though_its_lag_turns_later_than_the_clock() {
        assert!(is_awaited_after(&[
            (7_600, 0),
            (8_002, 0),
            (9_002, 1),
            (9_900, 2)
        ]));
    }

    #[test]
    fn a_replica_that_stays_at_zero_with_keep_alives_is_not_awaited() {
        assert!(!is_awaited_after(&[(7_600, 0), (8_700, 0)]));
    }
}

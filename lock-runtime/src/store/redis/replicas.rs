//! Which of a primary's replicas a write must wait for.
//!
//! A primary lists a replica as online once it has sent the data, though the replica confirms
//! nothing until it has loaded them. Its offset reads 0 meanwhile. But so does that of a replica in
//! step with a primary that has had no writes, or of one that has just reconnected, and those can be
//! promoted. So a replica at 0 is *in doubt*, and is waited for until it shows which it is:
//!
//! - One in step confirms the write.
//! - One that loads keeps sending signs of life, which reset its `lag`, and yet stays at 0.
//! - One that has stalled does neither, and stays in doubt.

use std::time::Duration;

use hashbrown::HashMap;

use super::info::Info;

/// Redis counts `lag` on a coarse clock, which enters each second a little after the one in `INFO`.
const COARSE_CLOCK_DELAY: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Replicas {
    confirming: usize,
    at_zero: HashMap<String, AtZero>,
}

#[derive(Clone, Copy)]
enum AtZero {
    /// `overdue_at` is the server's second in which it first failed to confirm a write.
    InDoubt {
        overdue_at: Option<u64>,
    },
    Loading,
}

impl Replicas {
    pub fn confirming(&self) -> usize {
        self.confirming
    }

    pub fn in_doubt(&self) -> usize {
        let states = self.at_zero.values();
        states
            .filter(|state| matches!(state, AtZero::InDoubt { .. }))
            .count()
    }

    pub fn note(&mut self, info: &Info) {
        let before = std::mem::take(self).at_zero;
        for replica in info.online_replicas() {
            if replica.has_confirmed {
                self.confirming += 1;
            } else {
                let known = before.get(&replica.id).copied();
                let state = known.unwrap_or(AtZero::InDoubt { overdue_at: None });
                self.at_zero.insert(replica.id, state);
            }
        }
    }

    /// Takes in a full `INFO` that followed a `WAIT`.
    pub fn note_after_wait(&mut self, info: &Info) {
        self.note(info);
        if !info.has_replicated() {
            return;
        }
        let now = info.clock().as_secs();
        let coarse_now = info.clock().saturating_sub(COARSE_CLOCK_DELAY).as_secs();
        for replica in info.online_replicas() {
            if let Some(state) = self.at_zero.get_mut(&replica.id)
                && let AtZero::InDoubt { overdue_at } = state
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

    /// Each sight is the server's clock in milliseconds, and the replica's `lag`.
    fn is_awaited_after(sights: &[(u64, u64)]) -> bool {
        let mut replicas = Replicas::default();
        for (clock, lag) in sights {
            replicas.note_after_wait(&Info(format!(
                "server_time_usec:{clock}000\nmaster_repl_offset:9\n\
                 slave0:ip=a,port=1,state=online,offset=0,lag={lag}"
            )));
        }
        replicas.in_doubt() == 1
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
    fn a_replica_that_stays_at_zero_with_signs_of_life_is_not_awaited() {
        assert!(!is_awaited_after(&[(7_600, 0), (8_700, 0)]));
    }
}

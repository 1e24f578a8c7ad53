//! The short delay in grants from a server that has only just started or been flushed.
//!
//! A client that is new to a server cannot tell a first start from a loss of data. So it gives the
//! clients that can tell some time to reconnect and start the recovery pause.
//!
//! That time starts when the server has loaded its data. But the uptime includes the load, and
//! `INFO` does not say when the load ended. So if there may have been a recent load, the client
//! counts from the first time that it saw the server ready.

use std::time::Duration;

use super::info::Info;
use crate::clock::Moment;

const DELAY: Duration = Duration::from_secs(2);

/// A cluster node refuses all keys for this long after it has started, the marker too.
const CLUSTER_REJOIN: Duration = Duration::from_secs(2);

/// A client that is new to a server assumes that any load has ended by this uptime.
const LONGEST_LOAD: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct StartupDelay {
    last_seen: ServerPhase,
    ends: Moment,
}

#[derive(Default)]
enum ServerPhase {
    #[default]
    Unknown,
    Loading,
    Serving {
        run_id: String,
    },
}

impl StartupDelay {
    pub fn left(&self) -> Duration {
        self.ends - Moment::now()
    }

    /// Takes in the `INFO` of a new connection.
    pub fn note(&mut self, info: &Info) {
        if info.is_loading() {
            self.last_seen = ServerPhase::Loading;
            return;
        }
        let may_have_just_loaded = match &self.last_seen {
            ServerPhase::Unknown => info.may_have_loaded() && info.uptime() < LONGEST_LOAD,
            ServerPhase::Loading => true,
            ServerPhase::Serving { run_id } => run_id != info.run_id(),
        };
        let delay = if info.is_cluster() {
            CLUSTER_REJOIN + DELAY
        } else {
            DELAY
        };
        self.extend(match may_have_just_loaded {
            true => delay,
            false => delay.saturating_sub(info.uptime()),
        });
        let run_id = info.run_id().to_owned();
        self.last_seen = ServerPhase::Serving { run_id };
    }

    /// Takes in the age of a marker that may have replaced a lost one.
    pub fn note_new_marker(&mut self, age: Duration) {
        self.extend(DELAY.saturating_sub(age));
    }

    fn extend(&mut self, left: Duration) {
        self.ends = self.ends.max(Moment::now() + left);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pauses_after(readings: &[&str]) -> bool {
        let mut delay = StartupDelay::default();
        for fields in readings {
            delay.note(&Info(format!("{fields}\nuptime_in_seconds:3600")));
        }
        !delay.left().is_zero()
    }

    #[test]
    fn a_client_that_saw_the_restart_pauses_however_long_the_load_took() {
        assert!(pauses_after(&["run_id:a", "run_id:b"]));
        assert!(pauses_after(&["run_id:a\nloading:1", "run_id:a"]));
        assert!(pauses_after(&["run_id:a", "run_id:b", "run_id:b"]));
    }

    #[test]
    fn a_server_that_loaded_long_ago_grants_at_once() {
        let loaded = "run_id:a\nrdb_last_load_keys_loaded:9";
        assert!(!pauses_after(&[loaded, loaded]));
    }
}

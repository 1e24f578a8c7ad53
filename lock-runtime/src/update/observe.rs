//! The events and counters of updates. No label holds a key.

use std::time::Duration;

use crate::observe::Site;

pub(super) fn conflict(site: Site, attempt: u32, reason: &str) {
    tracing::debug!(site.function, attempt, reason, "update conflicted");
    count("lock_update_conflicts_total", site);
}

pub(super) fn retry(site: Site, pause: Duration) {
    tracing::trace!(site.function, ?pause, "update will run again");
    count("lock_update_retries_total", site);
}

pub(super) fn repeat(site: Site, reason: &str) {
    tracing::debug!(
        site.function,
        reason,
        "update will run again, through no fault of its own"
    );
    count("lock_update_repeats_total", site);
}

pub(super) fn gave_up(site: Site, attempts: u32, reason: &str) {
    tracing::warn!(site.function, attempts, reason, "update gave up");
    count("lock_update_gave_up_total", site);
}

#[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
fn count(name: &'static str, site: Site) {
    #[cfg(feature = "metrics")]
    metrics::counter!(name, "function" => site.function, "template" => site.template).increment(1);
}

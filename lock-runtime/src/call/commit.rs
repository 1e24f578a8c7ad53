//! What a `COMMIT` in flight asks of the guarded calls around it.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::select_all;

use super::hold::Hold;
use super::reentry::Passage;
use super::{Lease, OnLost, frame};
use crate::client::TURNS;

/// Keeps the enclosing holds from being released, and sibling calls out, even if their callers are
/// cancelled. Unless the commit is [settled](Self::settle), their leases are then left to run out.
pub(crate) struct KeptHolds {
    holds: Vec<(Hold, Option<Arc<[Passage]>>)>,
    /// The leases whose end would have cancelled the body, and now must end the wait instead.
    decisive: Vec<Lease>,
}

/// Called just before a `COMMIT` is sent. The innermost `stacked` calls wrap the transaction and
/// nothing else, so they no longer cancel it, and return its outcome.
pub(crate) fn keep_holds(stacked: usize) -> KeptHolds {
    frame::enclosing(|frames| {
        let mut decisive = Vec::new();
        for frame in frames.iter_mut().rev().take(stacked) {
            frame.committing = true;
            if frame.on_lost == OnLost::Cancel {
                decisive.push(frame.hold.lease.clone());
            }
        }
        let holds = frames
            .iter()
            .map(|frame| (frame.hold.clone(), frame.passages()))
            .collect();
        KeptHolds { holds, decisive }
    })
}

/// Undoes [`keep_holds`] before the body runs again, and yields so that the leases are checked.
pub(crate) async fn commit_refused(stacked: usize) {
    frame::enclosing(|frames| {
        let stacked = frames.iter_mut().rev().take(stacked);
        stacked.for_each(|frame| frame.committing = false);
    });
    tokio::task::yield_now().await;
}

/// Whatever drops them unsettled, a panic too, the commit may still land.
impl Drop for KeptHolds {
    fn drop(&mut self) {
        for (hold, passages) in self.holds.drain(..) {
            // An update's turn only saves collisions, so nobody need wait for it to run out.
            if *hold.backend.name == *TURNS {
                continue;
            }
            hold.lease.claims.iter().for_each(|claim| claim.unsettle());
            if let Some(passages) = passages {
                let lease_ends = hold.backend.io.sleep(hold.lease.remaining());
                hold.backend.io.detach(lease_ends.map(|()| drop(passages)));
            }
        }
    }
}

impl KeptHolds {
    /// Lets go, now that the commit is known to have taken effect or never to.
    pub fn settle(mut self) {
        self.holds.clear();
    }

    /// Completes when the commit has outlasted a lease.
    pub async fn lost(&self) {
        if self.decisive.is_empty() {
            return std::future::pending().await;
        }
        let mut losses = Vec::new();
        for lease in &self.decisive {
            losses.push(Box::pin(lease.lost()));
        }
        select_all(losses).await;
    }
}

//! Writes that no answer depends on: compactions, deletes of empty queues, and wake-ups.
//!
//! On a busy client they join the next batch's transaction, unless they could make it wait for a
//! lock. Otherwise a task writes them at once. Losing one is harmless: the waiter is served at its
//! next poll, and the sweep deletes the row.

use hashbrown::HashSet;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::transaction::LeaseTransaction;

#[derive(Default)]
pub(super) struct DeferredWrites {
    pending: Mutex<LeaseTransaction>,
    added: Notify,
}

impl DeferredWrites {
    pub fn take(&self) -> LeaseTransaction {
        std::mem::take(&mut self.pending.lock())
    }

    pub fn add(&self, deferred: LeaseTransaction) {
        if deferred.is_empty() {
            return;
        }
        let mut pending = self.pending.lock();
        // A transaction writes no key twice, so the newer write of a key replaces the older.
        let outdated: HashSet<_> = deferred.cleaned_keys().collect();
        pending.deletes.retain(|row| !outdated.contains(&row.key));
        pending
            .compactions
            .retain(|row| !outdated.contains(&row.key));
        drop(outdated);
        pending.deletes.extend(deferred.deletes);
        pending.compactions.extend(deferred.compactions);
        pending.wakes.extend(deferred.wakes);
        self.added.notify_one();
    }

    /// Waits for writes that no batch has taken.
    pub async fn next(&self) -> LeaseTransaction {
        loop {
            self.added.notified().await;
            let deferred = self.take();
            if !deferred.is_empty() {
                return deferred;
            }
        }
    }
}

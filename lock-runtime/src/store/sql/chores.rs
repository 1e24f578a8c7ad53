//! Writes that no answer depends on: folds, deletes of empty queues, and wake-ups.
//!
//! On a busy client they ride in the next batch's round, unless they could hold it up. Otherwise a
//! task writes them at once. One that is lost costs a waiter its slow poll, or leaves a row to the
//! sweep.

use hashbrown::HashSet;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::round::Round;

#[derive(Default)]
pub(super) struct Chores {
    left: Mutex<Round>,
    added: Notify,
}

impl Chores {
    pub fn take(&self) -> Round {
        std::mem::take(&mut self.left.lock())
    }

    pub fn leave(&self, chores: Round) {
        if chores.is_empty() {
            return;
        }
        let mut left = self.left.lock();
        // A round writes no key twice, and the later chore knows more.
        let outdated: HashSet<_> = chores.tidied().collect();
        left.deletes.retain(|row| !outdated.contains(&row.key));
        left.folds.retain(|row| !outdated.contains(&row.key));
        drop(outdated);
        left.deletes.extend(chores.deletes);
        left.folds.extend(chores.folds);
        left.wakes.extend(chores.wakes);
        self.added.notify_one();
    }

    /// Waits for chores that no batch has taken.
    pub async fn next(&self) -> Round {
        loop {
            self.added.notified().await;
            let chores = self.take();
            if !chores.is_empty() {
                return chores;
            }
        }
    }
}

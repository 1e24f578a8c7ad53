//! The memory store's queues, by key.

use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;

type Queue = crate::store::Queue<&'static str>;

/// Entries that nobody releases (minimum holds) are swept once there are this many more keys.
const SWEEP_MARGIN: usize = 1024;

/// The queue that was used last stays out of the map, so a short call never enters it.
#[derive(Default)]
pub(super) struct Queues {
    last_key: Option<Arc<str>>,
    last: Queue,
    others: HashMap<Arc<str>, Queue>,
    /// How many others the last sweep left.
    swept: usize,
}

impl Queues {
    /// The key's queue, which is empty if nobody holds or awaits it.
    #[inline(always)]
    pub fn open(&mut self, key: &Arc<str>) -> &mut Queue {
        if !self
            .last_key
            .as_ref()
            .is_some_and(|last| Arc::ptr_eq(last, key))
        {
            let before = self.last_key.replace(Arc::clone(key));
            if !self.last.entries().is_empty() || !self.others.is_empty() {
                self.exchange(before, key);
            }
        }
        &mut self.last
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Arc<str>, &Queue)> {
        let last = self.last_key.as_ref().map(|key| (key, &self.last));
        self.others.iter().chain(last)
    }

    /// Forgets expired entries, and gives back room, when the keys have grown or shrunk by much.
    #[inline]
    pub fn sweep_if_due(&mut self, now: Duration) {
        let keys = self.others.len();
        if keys >= 2 * self.swept + SWEEP_MARGIN
            || 8 * (keys + SWEEP_MARGIN) < self.others.capacity()
        {
            self.sweep(now);
        }
    }

    fn exchange(&mut self, before: Option<Arc<str>>, key: &str) {
        let left = std::mem::take(&mut self.last);
        if let Some(before) = before.filter(|_| !left.entries().is_empty()) {
            self.others.insert(before, left);
        }
        self.last = self.others.remove(key).unwrap_or_default();
    }

    #[cold]
    fn sweep(&mut self, now: Duration) {
        self.others.retain(|_, queue| {
            queue.expire(now);
            !queue.entries().is_empty()
        });
        self.swept = self.others.len();
        self.others.shrink_to(2 * self.swept);
    }
}

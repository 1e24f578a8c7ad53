//! What a step of the table reads from the world, and what it wants done there.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Claim;
use crate::clock::Moment;
use crate::store::{MemoryStore, Operation, Owner, Reply, Request, StoreError};

/// Claims whose callers must be woken.
pub(super) type Changed = SmallVec<[Arc<Claim>; 2]>;

pub(super) struct Effects {
    pub backend: Arc<str>,
    pub now: Moment,
    pub requests: Vec<Request>,
    pub changed: Changed,
    next_owner: Owner,
    /// The store, if it is one that a free key can be taken from without a request.
    memory: Option<MemoryStore>,
}

impl Effects {
    pub fn new(backend: Arc<str>, first_owner: Owner, memory: Option<MemoryStore>) -> Self {
        Self {
            backend,
            now: Moment::PAST,
            requests: Vec::new(),
            changed: Changed::new(),
            next_owner: first_owner,
            memory,
        }
    }

    pub fn next_owner(&self) -> Owner {
        self.next_owner
    }

    pub fn new_owner(&mut self) -> Owner {
        let owner = self.next_owner;
        self.next_owner.serial = owner.serial.wrapping_add(1);
        owner
    }

    /// Tells whoever watches the claim that it has changed.
    #[inline]
    pub fn announce(&mut self, claim: &Arc<Claim>) {
        if claim.take_watchers() {
            self.changed.push(Arc::clone(claim));
        }
    }

    /// The reply of the memory store, unless that fails or the store is another.
    #[inline(always)]
    pub fn ask_now(&self, key: &Arc<str>, owner: Owner, operation: Operation) -> Option<Reply> {
        self.memory
            .as_ref()?
            .reply(key, owner, &operation, self.now)
    }

    pub fn send(&mut self, key: &Arc<str>, owner: Owner, operation: Operation) {
        let key = Arc::clone(key);
        self.requests.push(Request {
            key,
            owner,
            operation,
        });
    }
}

/// The error for a reply that does not fit its request.
pub(super) fn unexpected(reply: Reply) -> StoreError {
    StoreError::refused(format!(
        "the store gave an answer that does not fit: {reply:?}"
    ))
}

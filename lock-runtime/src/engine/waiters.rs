//! The local queue of one key.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::Claim;
use super::effects::Effects;
use crate::clock::Moment;
use crate::error::Failure;

/// Finding who is overdue means looking at all who wait. So a crowd is looked at less often, by
/// this much for each hundred, and the work for each second does not grow with it.
const LATENESS: Duration = Duration::from_micros(100);

#[derive(Default)]
pub(super) struct Waiters {
    claims: VecDeque<Arc<Claim>>,
    /// When to look for overdue claims. It is early if the claim that set it has left.
    due: Moment,
}

impl Waiters {
    pub fn head(&self) -> Option<&Claim> {
        self.claims.front().map(|claim| &**claim)
    }

    pub fn capacity(&self) -> usize {
        self.claims.capacity()
    }

    pub fn due(&self) -> Moment {
        if self.claims.is_empty() {
            Moment::NEVER
        } else {
            self.due
        }
    }

    pub fn push(&mut self, claim: Arc<Claim>) {
        self.due = self.due().min(claim.intent.deadline);
        self.claims.push_back(claim);
    }

    pub fn pop_if(&mut self, test: impl FnOnce(&Claim) -> bool) -> Option<Arc<Claim>> {
        let head = self.claims.pop_front_if(|head| test(head))?;
        if self.claims.is_empty() {
            // A lock that is merely held keeps no room for waiters.
            self.claims = VecDeque::new();
        }
        Some(head)
    }

    pub fn remove(&mut self, claim: &Arc<Claim>) {
        if let Some(place) = self.claims.iter().position(|c| Arc::ptr_eq(c, claim)) {
            self.claims.remove(place);
        }
    }

    /// Refuses those that pass the test.
    pub fn refuse(&mut self, test: impl Fn(&Claim) -> bool, failure: &Failure, fx: &mut Effects) {
        let mut first_deadline = Moment::NEVER;
        self.claims.retain(|claim| {
            let refused = test(claim);
            if refused {
                claim.refuse(failure.clone());
                fx.announce(claim);
            } else {
                first_deadline = first_deadline.min(claim.intent.deadline);
            }
            !refused
        });
        let hundreds = u32::try_from(self.claims.len() / 100).unwrap_or(u32::MAX);
        self.due = first_deadline + LATENESS * hundreds;
    }
}

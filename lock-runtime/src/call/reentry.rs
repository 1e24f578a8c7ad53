//! A guarded call inside another with the same key.
//!
//! The inner call borrows the outer one's claim, and passes a gate in the nearest frame that has the
//! key. Inner calls that are joined in one task exclude each other at that gate.

use std::sync::Arc;

use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock};

use super::acquire::Plan;
use super::frame::{self, Frame};
use super::hold::Hold;
use super::options::Keys;
use crate::LockError;
use crate::clock::Moment;
use crate::error::Failure;
use crate::store::Mode;

/// The part of a request that enclosing calls already hold.
pub(super) struct Loan {
    pub hold: Hold,
    /// The keys that are left to acquire.
    pub missing: Keys,
    gates: Vec<Arc<RwLock<()>>>,
}

/// Keeps sibling calls out while it lives.
#[expect(dead_code, reason = "the guards act by being dropped")]
pub(super) enum Passage {
    Shared(OwnedRwLockReadGuard<()>),
    Alone(OwnedRwLockWriteGuard<()>),
}

/// Borrows what the enclosing calls hold of the plan's keys, if anything.
pub(super) fn borrow(plan: &Plan) -> Result<Option<Loan>, LockError> {
    frame::enclosing(|frames| {
        if !plan
            .keys
            .iter()
            .any(|key| lender(frames, plan, key).is_some())
        {
            return Ok(None);
        }
        let mut loan = Loan {
            hold: Hold::new(Arc::clone(&plan.backend)),
            missing: Keys::new(),
            gates: Vec::new(),
        };
        let wanted = plan.intent.terms.mode;
        for key in &plan.keys {
            let Some((frame, place)) = lender(frames, plan, key) else {
                loan.missing.push(key.clone());
                continue;
            };
            if !covers(frame.mode, wanted) {
                let held = frame.mode;
                let reason =
                    format!("this call needs it as {wanted}, inside one that has it as {held}");
                return Err(Failure::Deadlock(reason).at(key, &plan.backend.name));
            }
            let claim = &frame.hold.lease.claims[place];
            if claim.intent.terms.at_least < plan.intent.terms.at_least {
                let reason =
                    "an enclosing call holds it without this `hold_at_least`; set it there";
                return Err(Failure::InvalidOption(reason.to_owned()).at(key, &plan.backend.name));
            }
            loan.hold.borrow(claim);
            loan.gates.push(frame.gate(place));
        }
        Ok(Some(loan))
    })
}

/// A guard borrows nothing, so it must not wait for a key that an enclosing call holds against it.
pub(super) fn check_guard(plan: &Plan) -> Result<(), LockError> {
    let wanted = plan.intent.terms.mode;
    frame::enclosing(|frames| {
        for key in &plan.keys {
            if let Some((frame, place)) = lender(frames, plan, key)
                && !wanted.admits([frame.hold.lease.claims[place].intent.terms.mode])
            {
                let reason = "an enclosing call holds it, and a guard is not re-entrant; use `run`";
                return Err(Failure::Deadlock(reason.to_owned()).at(key, &plan.backend.name));
            }
        }
        Ok(())
    })
}

fn lender<'f>(
    frames: &'f mut [Box<Frame>],
    plan: &Plan,
    key: &str,
) -> Option<(&'f mut Frame, usize)> {
    let frames = frames.iter_mut().rev();
    frames
        .filter(|frame| Arc::ptr_eq(&frame.hold.backend, &plan.backend))
        .find_map(|frame| {
            frame
                .hold
                .lease
                .position(key)
                .map(|place| (&mut **frame, place))
        })
}

/// Whether holding as `held` keeps out everyone that `wanted` would.
fn covers(held: Mode, wanted: Mode) -> bool {
    match (held, wanted) {
        (Mode::Exclusive, _) | (Mode::Shared, Mode::Shared) => true,
        (Mode::Counted(held), Mode::Counted(wanted)) => held <= wanted,
        _ => false,
    }
}

impl Loan {
    /// Waits for sibling calls. If this call blocks its thread, they cannot run, and so cannot end.
    pub async fn pass_gates(&self, plan: &Plan, blocking: bool) -> Result<Vec<Passage>, LockError> {
        let mut passages = Vec::with_capacity(self.gates.len());
        for (gate, claim) in self.gates.iter().zip(&self.hold.lease.claims) {
            let passage = async {
                match plan.intent.terms.mode {
                    Mode::Shared => Passage::Shared(Arc::clone(gate).read_owned().await),
                    _ => Passage::Alone(Arc::clone(gate).write_owned().await),
                }
            };
            let refusal = async {
                if blocking {
                    let reason = "a plain function cannot wait for an async call in its own task";
                    return Failure::Deadlock(reason.to_owned());
                }
                plan.backend
                    .io
                    .sleep(plan.intent.deadline - Moment::now())
                    .await;
                Failure::Busy
            };
            tokio::select! {
                biased;
                passage = tokio::task::coop::unconstrained(passage) => passages.push(passage),
                failure = refusal => return Err(self.hold.error(failure, claim)),
            }
        }
        Ok(passages)
    }
}

//! Which guarded calls enclose the running code.
//!
//! A call's frame is on this thread's stack exactly while its body is being polled. So whatever the
//! body awaits sees the frame, and a task that it spawns does not.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::RwLock;
use tokio::task;

use super::OnLost;
use super::hold::Hold;
use super::reentry::Passage;
use crate::store::Mode;

pub(super) struct Frame {
    pub hold: Hold,
    /// What the call asked for, which may be weaker than a claim that it borrowed.
    pub mode: Mode,
    pub on_lost: OnLost,
    /// A `COMMIT` has been sent, and no code of the body is left to run.
    pub committing: bool,
    /// Most calls are neither inside another with their key nor around one.
    reentry: Option<Box<Reentry>>,
    /// A body can run an executor of its own, whose tasks are polled above this frame.
    task: Option<task::Id>,
}

#[derive(Default)]
struct Reentry {
    /// Inner calls take turns at these. One is made for a claim when it is first borrowed.
    gates: BTreeMap<usize, Arc<RwLock<()>>>,
    /// The gates that this call has passed.
    passages: Option<Arc<[Passage]>>,
}

thread_local! {
    #[expect(clippy::vec_box, reason = "a frame moves in and out at every step")]
    static STACK: RefCell<Vec<Box<Frame>>> = const { RefCell::new(Vec::new()) };
}

impl Frame {
    #[inline]
    pub fn new(hold: Hold, mode: Mode, on_lost: OnLost) -> Self {
        Self {
            hold,
            mode,
            on_lost,
            committing: false,
            reentry: None,
            task: None,
        }
    }

    pub fn gate(&mut self, place: usize) -> Arc<RwLock<()>> {
        let gates = &mut self.reentry.get_or_insert_default().gates;
        Arc::clone(gates.entry(place).or_default())
    }

    pub fn set_passages(&mut self, passages: Vec<Passage>) {
        self.reentry.get_or_insert_default().passages = Some(passages.into());
    }

    /// Whether the call has borrowed from one around it.
    pub fn borrows(&self) -> bool {
        self.reentry
            .as_ref()
            .is_some_and(|reentry| reentry.passages.is_some())
    }

    #[cfg(any(feature = "sqlite", feature = "postgres", feature = "mysql"))]
    pub fn passages(&self) -> Option<Arc<[Passage]>> {
        self.reentry.as_ref()?.passages.clone()
    }

    /// Whether the end of the lease ends the call.
    #[inline]
    pub fn is_cancellable(&self) -> bool {
        self.on_lost == OnLost::Cancel && !self.committing
    }
}

/// Runs a step of a body inside the frame, which is back in `slot` afterwards, also after a panic.
#[inline]
pub(super) fn within<T>(slot: &mut Option<Box<Frame>>, step: impl FnOnce() -> T) -> T {
    struct Restore<'a>(&'a mut Option<Box<Frame>>);

    impl Drop for Restore<'_> {
        #[inline]
        fn drop(&mut self) {
            *self.0 = STACK.with_borrow_mut(Vec::pop);
        }
    }

    let mut frame = slot.take().expect("a frame is away only during a step");
    frame.task = task::try_id();
    STACK.with_borrow_mut(|stack| stack.push(frame));
    let _restore = Restore(slot);
    step()
}

/// Gives `look` the enclosing frames, outermost first.
#[inline]
pub(super) fn enclosing<T>(look: impl FnOnce(&mut [Box<Frame>]) -> T) -> T {
    STACK.with_borrow_mut(|stack| {
        let foreign = stack.iter().rposition(|frame| frame.task != task::try_id());
        look(&mut stack[foreign.map_or(0, |place| place + 1)..])
    })
}

/// Whether the running code is inside a guarded call's body.
pub(crate) fn is_guarded() -> bool {
    enclosing(|frames| !frames.is_empty())
}

/// Whether an enclosing call has lost a lease that its body must not outlast.
pub(crate) fn is_any_lost() -> bool {
    enclosing(|frames| {
        let mut cancellable = frames.iter().filter(|frame| frame.is_cancellable());
        cancellable.any(|frame| !frame.hold.lease.is_held())
    })
}

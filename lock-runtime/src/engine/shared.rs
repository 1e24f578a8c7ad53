//! The lock around a table, through which both callers and the driver reach it.

use std::mem;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

use super::table::Table;
use crate::clock::Moment;
use crate::store::{Request, Store};

pub(super) struct Shared {
    pub store: Arc<dyn Store>,
    /// Tells the driver to look at the table.
    pub work: Notify,
    state: Mutex<State>,
}

struct State {
    table: Table,
    outbox: Vec<Request>,
    /// The driver looks at the table no later than this.
    driver_due: Moment,
    /// No caller is left.
    abandoned: bool,
}

impl Shared {
    pub fn new(store: Arc<dyn Store>, table: Table) -> Self {
        let state = Mutex::new(State {
            table,
            outbox: Vec::new(),
            driver_due: Moment::PAST,
            abandoned: false,
        });
        let work = Notify::new();
        Self { store, work, state }
    }

    pub fn read<T>(&self, look: impl FnOnce(&Table) -> T) -> T {
        look(&self.state.lock().table)
    }

    /// A caller's step. `now` may be stale, which only shortens a lease.
    #[inline(always)]
    pub fn update(&self, now: Moment, step: impl FnOnce(&mut Table)) {
        let mut state = self.step(now, step);
        let due = match state.outbox.is_empty() {
            true => state.table.due(),
            false => Moment::PAST,
        };
        let driver_is_late = due < state.driver_due;
        state.driver_due = state.driver_due.min(due);
        unlock(state);
        if driver_is_late {
            self.work.notify_one();
        }
    }

    /// The driver's step, which collects the requests. Returns when the driver must look again,
    /// or `None` when it is no longer needed.
    pub fn drive(
        &self,
        requests: &mut Vec<Request>,
        step: impl FnOnce(&mut Table),
    ) -> Option<Moment> {
        let now = Moment::now();
        let mut state = self.step(now, step);
        mem::swap(requests, &mut state.outbox);
        let due = state.table.due();
        state.driver_due = due;
        let needed = !(state.abandoned && state.table.is_empty());
        unlock(state);
        needed.then_some(due)
    }

    pub fn abandon(&self) {
        self.state.lock().abandoned = true;
        self.work.notify_one();
    }

    #[inline]
    fn step(&self, now: Moment, step: impl FnOnce(&mut Table)) -> MutexGuard<'_, State> {
        let mut guard = self.state.lock();
        let State { table, outbox, .. } = &mut *guard;
        table.effects.now = table.effects.now.max(now);
        step(table);
        if !table.effects.requests.is_empty() {
            self.dispatch(table, outbox);
        }
        guard
    }

    fn dispatch(&self, table: &mut Table, outbox: &mut Vec<Request>) {
        let first_new = outbox.len();
        while let Some(request) = table.effects.requests.pop() {
            match self.store.execute_now(&request) {
                Some(answer) => table.answered(&request, answer, table.effects.now),
                None => outbox.push(request),
            }
        }
        outbox[first_new..].reverse();
    }
}

/// Callers are woken outside the lock: a waker can run any code, a guard's `Drop` included.
#[inline]
fn unlock(mut state: MutexGuard<'_, State>) {
    if state.table.effects.changed.is_empty() {
        return;
    }
    let changed = mem::take(&mut state.table.effects.changed);
    drop(state);
    changed.iter().for_each(|claim| claim.notify());
}

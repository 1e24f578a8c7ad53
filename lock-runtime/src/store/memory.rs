//! A store inside the process, for tests and for programs that run alone.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hashbrown::HashMap;
use hashbrown::hash_map::EntryRef;
use parking_lot::Mutex;

use super::{
    Answer, Caller, Client, ClientId, LockInfo, Operation, Owner, Queue, Reply, Request, Store,
    StoreError, StoreToken, async_trait,
};
use crate::clock::Moment;

/// A store in this process's memory. Clones share their state, so two [`Locks`](crate::Locks) on
/// clones of one store contend as two processes would.
///
/// A test can [`expire`](Self::expire) a key or [`fail`](Self::fail) the store.
#[derive(Clone, Default)]
pub struct MemoryStore {
    state: Arc<Mutex<State>>,
}

struct State {
    queues: HashMap<Arc<str>, Queue<&'static str>>,
    clients: HashMap<ClientId, Client>,
    grants: i64,
    failure: Option<StoreError>,
    /// Entries that nobody releases (minimum holds) are swept when there are this many keys.
    sweep_at: usize,
}

const FIRST_SWEEP: usize = 1024;

impl MemoryStore {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }

    /// Ends every hold of `key` (without its namespace), as if the lease had run out. The holders
    /// learn of it within moments, and the next waiter enters.
    pub fn expire(&self, key: &str) {
        let state = &mut *self.state.lock();
        for client in state.clients.values() {
            if let Some(queue) = state.queues.get_mut(&*[client.namespace(), key].concat()) {
                let waiting = queue.entries().iter().filter(|entry| entry.hold.is_none());
                *queue = waiting.cloned().collect();
            }
            client.reconnected();
        }
    }

    /// Answers every request with `error` until [`recover`](Self::recover).
    /// [`StoreError::refused`] fails callers at once, and [`StoreError::unavailable`] is an outage,
    /// through which they wait.
    pub fn fail(&self, error: StoreError) {
        self.state.lock().failure = Some(error);
    }

    /// Ends a [`fail`](Self::fail).
    pub fn recover(&self) {
        self.state.lock().failure = None;
    }

    /// Carries out a request as of `sent`, which spares a reading of the clock. The lease then
    /// starts just when its holder takes it to, and no other entry ends early.
    #[inline]
    pub(crate) fn reply(
        &self,
        key: &Arc<str>,
        owner: Owner,
        operation: &Operation,
        sent: Moment,
    ) -> Option<Reply> {
        self.state.lock().apply(key, owner, operation, sent).ok()
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore").finish_non_exhaustive()
    }
}

impl Default for State {
    fn default() -> Self {
        Self {
            queues: HashMap::new(),
            clients: HashMap::new(),
            grants: 0,
            failure: None,
            sweep_at: FIRST_SWEEP,
        }
    }
}

impl State {
    fn check(&self) -> Result<(), StoreError> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// The store's time, unless it is set to fail.
    fn now(&self) -> Result<Duration, StoreError> {
        self.check().map(|()| Moment::now() - Moment::PAST)
    }

    fn answer(&mut self, request: &Request) -> Answer {
        self.apply(
            &request.key,
            request.owner,
            &request.operation,
            Moment::now(),
        )
    }

    #[inline]
    fn apply(
        &mut self,
        key: &Arc<str>,
        owner: Owner,
        operation: &Operation,
        now: Moment,
    ) -> Answer {
        self.check()?;
        let (now, token) = (now - Moment::PAST, StoreToken::new(self.grants + 1)?);
        let mut entry = match self.queues.entry_ref(key) {
            EntryRef::Occupied(entry) => entry,
            EntryRef::Vacant(vacant) => vacant.insert_entry(Queue::default()),
        };
        let queue = entry.get_mut();
        let reply = queue.apply(owner, operation, now, token, |terms| terms.function);
        if queue.entries().is_empty() {
            entry.remove();
        } else if matches!(operation, Operation::Release | Operation::Withdraw) {
            let admitted = queue.admitted_waiters();
            for client in admitted.filter_map(|owner| self.clients.get(&owner.client)) {
                client.wake(key);
            }
        }
        if matches!(reply, Reply::Granted { .. }) {
            self.grants += 1;
        }
        if self.queues.len() >= self.sweep_at || self.queues.len() + FIRST_SWEEP < self.sweep_at / 4
        {
            self.sweep(now);
        }
        Ok(reply)
    }

    #[cold]
    fn sweep(&mut self, now: Duration) {
        self.queues.retain(|_, queue| {
            queue.expire(now);
            !queue.entries().is_empty()
        });
        self.sweep_at = FIRST_SWEEP.max(2 * self.queues.len());
        self.queues.shrink_to(self.sweep_at);
    }
}

#[async_trait]
impl Store for MemoryStore {
    async fn attach(&self, client: Client) -> Result<(), StoreError> {
        let mut state = self.state.lock();
        state.check()?;
        state.clients.retain(|_, client| !client.is_closed());
        state.clients.insert(client.id(), client);
        Ok(())
    }

    async fn execute(&self, batch: &[Request]) -> Result<Vec<Answer>, StoreError> {
        let mut state = self.state.lock();
        Ok(batch.iter().map(|request| state.answer(request)).collect())
    }

    fn execute_now(&self, request: &Request) -> Option<Answer> {
        Some(self.state.lock().answer(request))
    }

    async fn list(&self, prefix: &str) -> Result<Vec<LockInfo>, StoreError> {
        let state = self.state.lock();
        let now = state.now()?;
        let epoch = SystemTime::now() - now;
        let matching = state
            .queues
            .iter()
            .filter(|(key, _)| key.starts_with(prefix));
        Ok(matching
            .filter_map(|(key, queue)| {
                queue.describe(key, epoch, now, |function| Some(Caller::local(function)))
            })
            .collect())
    }

    async fn revoke(&self, key: &str) -> Result<usize, StoreError> {
        let mut state = self.state.lock();
        let now = state.now()?;
        Ok(state
            .queues
            .get_mut(key)
            .map_or(0, |queue| queue.revoke(now)))
    }
}

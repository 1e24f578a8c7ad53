//! A store inside the process, for tests and for programs that run alone.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hashbrown::HashMap;
use parking_lot::Mutex;

use super::{
    Answer, Caller, Client, ClientId, LockInfo, Queue, Reply, Request, Store, StoreError,
    StoreToken, async_trait,
};
use crate::clock::Moment;

/// Entries that nobody releases (minimum holds) are swept once there are this many more keys.
const SWEEP_MARGIN: usize = 1024;

/// A store in this process's memory. Clones share their state, so two [`Locks`](crate::Locks) on
/// clones of one store contend as two processes would.
///
/// A test can [`expire`](Self::expire) a key or [`fail`](Self::fail) the store.
#[derive(Clone, Default)]
pub struct MemoryStore {
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// Each entry's label is its function.
    queues: HashMap<Arc<str>, Queue<&'static str>>,
    /// How many keys the last sweep left.
    swept: usize,
    clients: HashMap<ClientId, Client>,
    last_token: i64,
    failure: Option<StoreError>,
}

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
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore").finish_non_exhaustive()
    }
}

impl State {
    /// The store's time, unless it is set to fail.
    fn now(&self) -> Result<Duration, StoreError> {
        let failure = self.failure.clone();
        failure.map_or_else(|| Ok(Moment::now() - Moment::PAST), Err)
    }

    fn answer(&mut self, request: &Request) -> Answer {
        let (now, key) = (self.now()?, &request.key);
        // Tokens follow the wall clock, so that they go on rising after a restart of the program.
        let clock = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let clock = i64::try_from(clock.as_micros()).unwrap_or(i64::MAX);
        let token = StoreToken::new(clock.max(self.last_token + 1))?;
        let queue = self.queues.entry(Arc::clone(key)).or_default();
        let reply = queue.apply(request.owner, &request.operation, now, token, |terms| {
            terms.function
        });
        match reply {
            Reply::Granted { .. } => self.last_token = token.get(),
            Reply::Released => {
                let admitted = queue.admitted_waiters();
                let clients = admitted.filter_map(|owner| self.clients.get(&owner.client));
                clients.for_each(|client| client.wake(key));
            }
            _ => {}
        }
        if queue.entries().is_empty() {
            self.queues.remove(key);
        }
        self.sweep_if_due(now);
        Ok(reply)
    }

    /// Forgets expired entries, and gives back room, when the keys have grown or shrunk by much.
    fn sweep_if_due(&mut self, now: Duration) {
        let keys = self.queues.len();
        let has_shrunk = 8 * (keys + SWEEP_MARGIN) < self.queues.capacity();
        if has_shrunk || keys >= 2 * self.swept + SWEEP_MARGIN {
            self.queues.retain(|_, queue| {
                queue.expire(now);
                !queue.entries().is_empty()
            });
            self.swept = self.queues.len();
            self.queues.shrink_to(2 * self.swept);
        }
    }
}

#[async_trait]
impl Store for MemoryStore {
    async fn attach(&self, client: Client) -> Result<(), StoreError> {
        let mut state = self.state.lock();
        state.now()?;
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

//! A store inside the process, for tests and for programs that run alone.

mod queues;

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hashbrown::HashMap;
use parking_lot::Mutex;

use self::queues::Queues;
use super::{
    Answer, Caller, Client, ClientId, LockInfo, Operation, Owner, Reply, Request, Store,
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

#[derive(Default)]
struct State {
    queues: Queues,
    clients: HashMap<ClientId, Client>,
    grants: i64,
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
            let queue = state
                .queues
                .open(&[client.namespace(), key].concat().into());
            let waiting = queue.entries().iter().filter(|entry| entry.hold.is_none());
            *queue = waiting.cloned().collect();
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
    #[inline(always)]
    pub(crate) fn reply(
        &self,
        key: &Arc<str>,
        owner: Owner,
        operation: &Operation,
        sent: Moment,
    ) -> Option<Reply> {
        let mut state = self.state.lock();
        let token = state.next_token().ok()?;
        Some(state.apply(key, owner, operation, sent, token))
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore").finish_non_exhaustive()
    }
}

impl State {
    #[inline]
    fn check(&self) -> Result<(), StoreError> {
        self.failure
            .as_ref()
            .map_or(Ok(()), |error| Err(error.clone()))
    }

    /// The store's time, unless it is set to fail.
    fn now(&self) -> Result<Duration, StoreError> {
        self.check().map(|()| Moment::now() - Moment::PAST)
    }

    #[inline]
    fn next_token(&self) -> Result<StoreToken, StoreError> {
        self.check()?;
        StoreToken::new(self.grants + 1)
    }

    fn answer(&mut self, request: &Request) -> Answer {
        let (now, token) = (Moment::now(), self.next_token()?);
        Ok(self.apply(&request.key, request.owner, &request.operation, now, token))
    }

    #[inline(always)]
    fn apply(
        &mut self,
        key: &Arc<str>,
        owner: Owner,
        operation: &Operation,
        now: Moment,
        token: StoreToken,
    ) -> Reply {
        let now = now - Moment::PAST;
        self.queues.sweep_if_due(now);
        let queue = self.queues.open(key);
        let reply = queue.apply(owner, operation, now, token, |terms| terms.function);
        if matches!(reply, Reply::Released) && !queue.entries().is_empty() {
            let admitted = queue.admitted_waiters();
            for client in admitted.filter_map(|owner| self.clients.get(&owner.client)) {
                client.wake(key);
            }
        }
        if matches!(reply, Reply::Granted { .. }) {
            self.grants += 1;
        }
        reply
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
        Ok(state.queues.open(&key.into()).revoke(now))
    }
}

//! From a batch of requests to its answers, in as few transactions as the rows allow.
//!
//! The first transaction answers nearly everything. Another follows for a delete that missed, or
//! for a grant that has to be confirmed. Cleaning up rows and waking newly found waiters is
//! [deferred](super::deferred), so that no grant waits for it.

use std::sync::Arc;

use tokio::time::Instant;

use super::database::{Database, SqlError, SqlErrorKind};
use super::journal::Replay;
use super::key_group::KeyGroup;
use super::row_cache::{CachedRow, ends_entry};
use super::store::SqlStore;
use super::transaction::{Appended, Delete, Durability, LeaseTransaction, Written};
use crate::store::{Answer, Operation, Queue, Reply, Request, StoreError, Wakeup};

struct Execution<'a, D: Database> {
    store: &'a SqlStore<D>,
    /// Read before any write. If listening began later, a waiter could have missed its wake-up.
    wakeup: Wakeup,
    /// The unanswered ones, in key order.
    groups: Vec<KeyGroup<'a>>,
    answers: Vec<Answer>,
    deferred: LeaseTransaction,
}

pub(super) async fn execute<D: Database>(store: &SqlStore<D>, requests: &[Request]) -> Vec<Answer> {
    let mut sorted: Vec<_> = requests.iter().enumerate().collect();
    sorted.sort_by_key(|(_, request)| &request.key);
    let by_key = sorted.chunk_by(|(_, a), (_, b)| a.key == b.key);
    let mut batch = Execution {
        store,
        wakeup: store.pool.database.wakeup(),
        groups: by_key.map(KeyGroup::new).collect(),
        answers: vec![Ok(Reply::Gone); requests.len()],
        deferred: match D::CLEANS_UP_WITHOUT_WAITING {
            true => store.deferred.take(),
            false => LeaseTransaction::default(),
        },
    };
    let only_releases = requests.iter().all(ends_entry);
    // An error fails only the unanswered requests. The sweep makes up for lost deferred writes.
    if let Err(error) = batch.run(only_releases).await {
        batch.fail_unanswered(error);
    }
    store.deferred.add(batch.deferred);
    batch.answers
}

impl<'a, D: Database> Execution<'a, D> {
    async fn run(&mut self, only_releases: bool) -> Result<(), SqlError> {
        if let Some(error) = self.store.grant_error() {
            self.finish(|batch, group| {
                let is_acquire =
                    |request: &Request| matches!(request.operation, Operation::Acquire(_));
                group
                    .requests()
                    .all(is_acquire)
                    .then(|| batch.fail(group, &error))
            });
        }
        let candidates = {
            let locked = self.store.locked.lock();
            self.keys(|group| locked.contains_key(group.key))
        };
        self.fail_locked(&candidates).await?;
        self.read().await?;
        let mut blocked = 0;
        loop {
            // A process may exit after its last release, so releases do not defer their writes.
            if self.groups.is_empty() && !only_releases {
                return Ok(());
            }
            let transaction = self.plan();
            if transaction.is_empty() {
                return Ok(());
            }
            let sent = Instant::now();
            match self.store.pool.write(&transaction).await {
                Ok(written) => self.settle(&written, transaction.durability, sent),
                Err(error) if error.kind == SqlErrorKind::Blocked && blocked < 2 => {
                    blocked += 1;
                    self.fail_locked(&self.keys(|_| true)).await?;
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Fails the requests whose rows another transaction has locked, so that the rest can go on.
    async fn fail_locked(&mut self, candidates: &[Arc<str>]) -> Result<(), SqlError> {
        let locked = self.store.find_locked(candidates).await?;
        if !locked.is_empty() {
            let error = StoreError::unavailable("another transaction has locked the key's row");
            self.finish(|batch, group| {
                locked
                    .contains(group.key)
                    .then(|| batch.fail(group, &error))
            });
        }
        Ok(())
    }

    /// Answers without a write where it can: waiters that are still kept out, and unreadable rows.
    async fn read(&mut self) -> Result<(), SqlError> {
        let keys = {
            let (row_cache, unreadable) =
                (self.store.row_cache.lock(), self.store.unreadable.lock());
            let polls = |group: &KeyGroup<'_>, cached: &CachedRow| {
                group
                    .requests()
                    .all(|request| cached.is_poll(request, self.wakeup))
            };
            self.keys(|group| {
                unreadable.contains(group.key)
                    || row_cache
                        .get(group.key)
                        .is_some_and(|cached| polls(group, cached))
            })
        };
        let rows = self.store.pool.rows(&keys).await?;
        self.finish(|batch, group| {
            let row = rows.get(group.key.as_bytes())?;
            match Replay::of(&row.journal) {
                Ok(replay) => batch.answer(group, group.still_busy(replay.queue, row.now)?),
                Err(error) => batch.fail(group, &error),
            }
            Some(())
        });
        Ok(())
    }

    /// Builds the next transaction: a write for each group, and the deferred writes of other keys.
    fn plan(&mut self) -> LeaseTransaction {
        let mut transaction = std::mem::take(&mut self.deferred);
        let is_untouched = |key: &Arc<str>| {
            self.groups
                .binary_search_by_key(&key, |group| group.key)
                .is_err()
        };
        transaction.deletes.retain(|row| is_untouched(&row.key));
        transaction.compactions.retain(|row| is_untouched(&row.key));
        let mut row_cache = self.store.row_cache.lock();
        for group in &mut self.groups {
            let key = group.key.clone();
            // The cached row is removed, so that if this delete misses, the next try is an append.
            let cached = group
                .requests()
                .any(ends_entry)
                .then(|| row_cache.remove(&key));
            group.woken.clear();
            if let Some(cached) = cached.flatten() {
                let left = cached.after(group.requests());
                if left.entries().is_empty() && group.requests().all(ends_entry) {
                    group.version = cached.version;
                    let version = cached.version;
                    transaction.deletes.push(Delete { key, version });
                    continue;
                }
                wake_others(self.store, group, &left, &mut transaction);
            }
            group.version = self.store.next_version();
            // Joining the queue, or staying in it, needs neither the disk nor a new token.
            let only_queues =
                |cached: &CachedRow| group.requests().all(|request| cached.only_queues(request));
            if group.confirming || !row_cache.get(group.key).is_some_and(only_queues) {
                transaction.durability = transaction.durability.max(group.durability());
            }
            transaction.appends.push(group.append());
        }
        transaction
    }

    /// Answers the groups that the transaction has settled.
    fn settle(&mut self, written: &Written, durability: Durability, sent: Instant) {
        self.finish(|batch, group| match written.appended.get(&group.version) {
            Some(row) => batch
                .replay(group, row, durability, sent)
                .unwrap_or_else(|error| {
                    batch.store.unreadable.lock().insert(group.key.clone());
                    batch.fail(group, &error);
                    Some(())
                }),
            None => (written.deleted.contains(&group.version))
                .then(|| batch.answer(group, std::iter::repeat(Reply::Released))),
        });
    }

    /// Answers a group from the row that it appended to, unless it has to append again.
    fn replay(
        &mut self,
        group: &mut KeyGroup<'a>,
        row: &Appended,
        durability: Durability,
        sent: Instant,
    ) -> Result<Option<()>, StoreError> {
        let replay = Replay::of(&row.journal)?;
        let is_ours = replay.replies.len() == group.requests.len();
        let stamp = replay.stamp.filter(|_| is_ours).ok_or_else(|| {
            StoreError::refused("the lease table did not keep what was written to it")
        })?;
        if durability >= Durability::Lease {
            self.store.pool.loss.saw_committed(stamp.token);
        }
        let mut replies = replay.replies.iter();
        let grants = replies.any(|reply| matches!(reply, Reply::Granted { .. }));
        let may_be_overtaken = replay.is_new && stamp.token.get() < row.least_safe_token;
        if grants && (may_be_overtaken || durability < group.durability()) {
            // The entry holds now, so the next append draws a token under the row's lock.
            group.confirming = true;
            return Ok(None);
        }
        let (client, queue) = (&self.store.client, &replay.queue);
        if group.requests().any(ends_entry) {
            wake_others(self.store, group, queue, &mut self.deferred);
            let mut admitted = queue.admitted_waiters();
            if admitted.any(|owner| owner.client == client.id()) {
                client.wake(group.key);
            }
        }
        match CachedRow::new(client.id(), group.version, queue, stamp, sent) {
            Some(cached) => self
                .store
                .row_cache
                .lock()
                .insert(group.key.clone(), cached),
            None => self.store.row_cache.lock().remove(group.key),
        };
        let later = self
            .deferred
            .clean_up(group.key, group.version, &row.journal, &replay);
        self.store.compact_later(later);
        self.answer(group, replay.replies);
        Ok(Some(()))
    }

    fn keys(&self, wanted: impl Fn(&KeyGroup<'a>) -> bool) -> Vec<Arc<str>> {
        let groups = self.groups.iter().filter(|group| wanted(group));
        groups.map(|group| group.key.clone()).collect()
    }

    /// Removes the groups that `attempt` answers.
    fn finish(&mut self, mut attempt: impl FnMut(&mut Self, &mut KeyGroup<'a>) -> Option<()>) {
        let mut groups = std::mem::take(&mut self.groups);
        groups.retain_mut(|group| attempt(self, group).is_none());
        self.groups = groups;
    }

    fn answer(&mut self, group: &KeyGroup<'a>, replies: impl IntoIterator<Item = Reply>) {
        for (&(place, _), mut reply) in group.requests.iter().zip(replies) {
            if let Reply::Busy { wakeup, .. } = &mut reply {
                *wakeup = self.wakeup;
                self.store.pool.database.expect_wakeups();
            }
            if let Reply::Granted { lease, .. } | Reply::Renewed { lease } = &mut reply {
                *lease = self.store.pool.loss.trusted(*lease);
            }
            // The pause may have begun with the very connection that brought this grant.
            let is_grant = matches!(reply, Reply::Granted { .. });
            let error = is_grant.then(|| self.store.grant_error()).flatten();
            self.answers[place] = error.map_or(Ok(reply), Err);
        }
    }

    fn fail_unanswered(&mut self, error: SqlError) {
        let is_replaced = error.kind == SqlErrorKind::Replaced;
        let error = StoreError::from(error);
        for &(place, request) in self.groups.iter().flat_map(|group| group.requests) {
            self.answers[place] = match request.operation {
                Operation::Renew { .. } if is_replaced => Ok(Reply::Gone),
                Operation::Release | Operation::Withdraw if is_replaced => Ok(Reply::Released),
                _ => Err(error.clone()),
            };
        }
    }

    fn fail(&mut self, group: &KeyGroup<'a>, error: &StoreError) {
        for &(place, _) in group.requests {
            self.answers[place] = Err(error.clone());
        }
    }
}

/// Adds a wake-up for each other client that `queue` admits, unless the group has one already.
fn wake_others<D: Database, L>(
    store: &SqlStore<D>,
    group: &mut KeyGroup<'_>,
    queue: &Queue<L>,
    transaction: &mut LeaseTransaction,
) {
    for waiter in queue.admitted_waiters().map(|owner| owner.client) {
        if D::WAKES && waiter != store.client.id() && !group.woken.contains(&waiter) {
            group.woken.push(waiter);
            transaction.wakes.push((waiter, group.key.clone()));
        }
    }
}

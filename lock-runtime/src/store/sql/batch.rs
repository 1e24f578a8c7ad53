//! From a batch of requests to its answers, in as few rounds as the rows allow.
//!
//! The first round answers nearly everything. Another follows for a delete that missed, or for a
//! grant that cannot be trusted yet. Tidying rows, and waking waiters that nobody foresaw, are
//! [chores](super::chores) which get no round of their own before a grant.

use std::sync::Arc;

use tokio::time::Instant;

use super::database::{Database, Fault};
use super::job::Job;
use super::journal::Replay;
use super::memo::{Memo, ends_entry};
use super::round::{Appended, Delete, Round, Stakes, Written};
use super::store::SqlStore;
use crate::store::{Answer, Queue, Reply, Request, StoreError, Wakeup};

struct Batch<'a, D: Database> {
    store: &'a SqlStore<D>,
    /// As it was before any write, so that no waiter is promised a wake-up that it has missed.
    wakeup: Wakeup,
    /// The unanswered ones, in key order.
    jobs: Vec<Job<'a>>,
    answers: Vec<Answer>,
    chores: Round,
}

pub(super) async fn execute<D: Database>(store: &SqlStore<D>, requests: &[Request]) -> Vec<Answer> {
    let mut sorted: Vec<_> = requests.iter().enumerate().collect();
    sorted.sort_by_key(|(_, request)| &request.key);
    let by_key = sorted.chunk_by(|(_, a), (_, b)| a.key == b.key);
    let mut batch = Batch {
        store,
        wakeup: store.pool.database.wakeup(),
        jobs: by_key.map(Job::new).collect(),
        answers: vec![Ok(Reply::Gone); requests.len()],
        chores: match D::TIDIES_WITHOUT_WAITING {
            true => store.chores.take(),
            false => Round::default(),
        },
    };
    let only_leaves = requests.iter().all(ends_entry);
    // Answers stand when a later round fails: the sweep and the slow poll make up for it.
    if let Err(error) = batch.run(only_leaves).await {
        for job in std::mem::take(&mut batch.jobs) {
            batch.fail(&job, &error);
        }
    }
    store.chores.leave(batch.chores);
    batch.answers
}

impl<'a, D: Database> Batch<'a, D> {
    async fn run(&mut self, only_leaves: bool) -> Result<(), StoreError> {
        if let Some(refusal) = self.store.refusal.lock().clone() {
            self.finish(|batch, job| {
                (job.stakes() >= Stakes::Grant).then(|| batch.fail(job, &refusal))
            });
        }
        let suspects = {
            let locked = self.store.locked.lock();
            self.keys(|job| locked.contains_key(job.key))
        };
        self.leave_out_locked(&suspects).await?;
        self.read().await?;
        let mut blocked = 0;
        loop {
            // A process may exit after its last release, so that one finishes its chores.
            if self.jobs.is_empty() && !only_leaves {
                return Ok(());
            }
            let round = self.plan();
            if round.is_empty() {
                return Ok(());
            }
            let sent = Instant::now();
            match self.store.pool.write(&round).await {
                Ok(written) => self.settle(&written, round.stakes, sent),
                Err(failure) if failure.fault == Fault::Blocked && blocked < 2 => {
                    blocked += 1;
                    self.leave_out_locked(&self.keys(|_| true)).await?;
                }
                Err(failure) => return Err(failure.into()),
            }
        }
    }

    /// Fails the requests whose rows another transaction has locked, so that the rest can go on.
    async fn leave_out_locked(&mut self, suspects: &[Arc<str>]) -> Result<(), StoreError> {
        let locked = self.store.find_locked(suspects).await?;
        if !locked.is_empty() {
            let error = StoreError::unavailable("another transaction has locked the key's row");
            self.finish(|batch, job| locked.contains(job.key).then(|| batch.fail(job, &error)));
        }
        Ok(())
    }

    /// Answers from a read the waiters that are still kept out, and the keys still unreadable.
    async fn read(&mut self) -> Result<(), StoreError> {
        let keys = {
            let (memos, unreadable) = (self.store.memos.lock(), self.store.unreadable.lock());
            let polls = |job: &Job<'_>, memo: &Memo| {
                job.requests()
                    .all(|request| memo.is_poll(request, self.wakeup))
            };
            self.keys(|job| {
                unreadable.contains(job.key)
                    || memos.get(job.key).is_some_and(|memo| polls(job, memo))
            })
        };
        let rows = self.store.pool.rows(&keys).await?;
        self.finish(|batch, job| {
            let row = rows.get(job.key.as_bytes())?;
            match Replay::of(&row.journal) {
                Ok(replay) => batch.answer(job, job.still_busy(replay.queue, row.now)?),
                Err(error) => batch.fail(job, &error),
            }
            Some(())
        });
        Ok(())
    }

    fn plan(&mut self) -> Round {
        let mut round = std::mem::take(&mut self.chores);
        let is_spare =
            |key: &Arc<str>| self.jobs.binary_search_by_key(&key, |job| job.key).is_err();
        round.deletes.retain(|row| is_spare(&row.key));
        round.folds.retain(|row| is_spare(&row.key));
        let mut memos = self.store.memos.lock();
        for job in &mut self.jobs {
            let key = job.key.clone();
            // Taking the memo makes the next round append, should this one's delete miss.
            let memo = job.requests().any(ends_entry).then(|| memos.remove(&key));
            job.woken.clear();
            if let Some(memo) = memo.flatten() {
                let left = memo.after(job.requests());
                if left.entries().is_empty() && job.requests().all(ends_entry) {
                    job.version = memo.version;
                    let version = memo.version;
                    round.deletes.push(Delete { key, version });
                    continue;
                }
                wake_others(self.store, job, &left, &mut round);
            }
            job.version = self.store.next_version();
            // To take or keep a place in the queue needs neither the disk nor a token.
            let only_queues = |memo: &Memo| job.requests().all(|request| memo.only_queues(request));
            if job.confirming || !memos.get(job.key).is_some_and(only_queues) {
                round.stakes = round.stakes.max(job.stakes());
            }
            round.appends.push(job.append());
        }
        round
    }

    fn settle(&mut self, written: &Written, stakes: Stakes, sent: Instant) {
        self.finish(|batch, job| match written.appended.get(&job.version) {
            Some(row) => batch
                .replay(job, row, stakes, sent)
                .unwrap_or_else(|error| {
                    batch.store.unreadable.lock().insert(job.key.clone());
                    batch.fail(job, &error);
                    Some(())
                }),
            None => (written.deleted.contains(&job.version))
                .then(|| batch.answer(job, std::iter::repeat(Reply::Released))),
        });
    }

    /// Answers a job from the row that it appended to, unless it has to append again.
    fn replay(
        &mut self,
        job: &mut Job<'a>,
        row: &Appended,
        stakes: Stakes,
        sent: Instant,
    ) -> Result<Option<()>, StoreError> {
        let replay = Replay::of(&row.journal)?;
        let is_ours = replay.replies.len() == job.requests.len();
        let stamp = replay.stamp.filter(|_| is_ours).ok_or_else(|| {
            StoreError::refused("the lease table did not keep what was written to it")
        })?;
        let mut replies = replay.replies.iter();
        let grants = replies.any(|reply| matches!(reply, Reply::Granted { .. }));
        let may_be_overtaken = replay.is_new && stamp.token.get() < row.least_safe_token;
        if grants && (may_be_overtaken || stakes < job.stakes()) {
            // The entry holds now, so the next append draws a token under the row's lock.
            job.confirming = true;
            return Ok(None);
        }
        let (client, queue) = (&self.store.client, &replay.queue);
        if job.requests().any(ends_entry) {
            wake_others(self.store, job, queue, &mut self.chores);
            let mut admitted = queue.admitted_waiters();
            if admitted.any(|owner| owner.client == client.id()) {
                client.wake(job.key);
            }
        }
        match Memo::new(client.id(), job.version, queue, stamp, sent) {
            Some(memo) => self.store.memos.lock().insert(job.key.clone(), memo),
            None => self.store.memos.lock().remove(job.key),
        };
        let later = self
            .chores
            .tidy(job.key, job.version, &row.journal, &replay);
        self.store.fold_later(later);
        self.answer(job, replay.replies);
        Ok(Some(()))
    }

    fn keys(&self, wanted: impl Fn(&Job<'a>) -> bool) -> Vec<Arc<str>> {
        let jobs = self.jobs.iter().filter(|job| wanted(job));
        jobs.map(|job| job.key.clone()).collect()
    }

    /// Removes the jobs that `attempt` answers.
    fn finish(&mut self, mut attempt: impl FnMut(&mut Self, &mut Job<'a>) -> Option<()>) {
        let mut jobs = std::mem::take(&mut self.jobs);
        jobs.retain_mut(|job| attempt(self, job).is_none());
        self.jobs = jobs;
    }

    fn answer(&mut self, job: &Job<'a>, replies: impl IntoIterator<Item = Reply>) {
        for (&(place, _), mut reply) in job.requests.iter().zip(replies) {
            if let Reply::Busy { wakeup, .. } = &mut reply {
                *wakeup = self.wakeup;
                self.store.pool.database.expect_wakeups();
            }
            self.answers[place] = Ok(reply);
        }
    }

    fn fail(&mut self, job: &Job<'a>, error: &StoreError) {
        for &(place, _) in job.requests {
            self.answers[place] = Err(error.clone());
        }
    }
}

/// Has `round` wake the other clients that `queue` admits, unless the job has woken them already.
fn wake_others<D: Database, L>(
    store: &SqlStore<D>,
    job: &mut Job<'_>,
    queue: &Queue<L>,
    round: &mut Round,
) {
    for waiter in queue.admitted_waiters().map(|owner| owner.client) {
        if D::WAKES && waiter != store.client.id() && !job.woken.contains(&waiter) {
            job.woken.push(waiter);
            round.wakes.push((waiter, job.key.clone()));
        }
    }
}

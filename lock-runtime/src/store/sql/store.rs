//! The store: starting it, listing, revoking, and sweeping up after dead owners.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, SystemTime};

use hashbrown::{HashMap, HashSet};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::batch;
use super::chores::Chores;
use super::database::{Database, Failure, Fault, Row};
use super::journal::{self, Replay};
use super::memo::Memo;
use super::pool::{IDLE_LIMIT, Pool};
use super::round::{Append, Delete, Fold, Round, Stakes, Version};
use super::select::PAGE;
use crate::log;
use crate::store::{
    Answer, Client, Holder, LockInfo, Mode, Request, STORE_TIMEOUT, Store, StoreError, async_trait,
    within,
};

/// The time between sweeps, in milliseconds. It varies, so that clients do not sweep in step.
const SWEEP_EVERY: std::ops::Range<u64> = 4000..6000;

/// Until when a start tries again, which leaves time to report the cause within the runtime's limit.
const START_PATIENCE: Duration = Duration::from_secs(7);

pub(super) struct SqlStore<D: Database> {
    pub pool: Pool<D>,
    pub client: Client,
    pub chores: Chores,
    pub memos: Mutex<HashMap<Arc<str>, Memo>>,
    /// The rows that were found locked. They stay out of batches until they are free or move on.
    pub locked: Mutex<HashMap<Arc<str>, Version>>,
    /// Keys whose journals were unreadable. They are only read, since an append would keep the
    /// row from expiring.
    pub unreadable: Mutex<HashSet<Arc<str>>>,
    /// Folds that only tell the sweep when a row ends. Without one, it ends with its longest lease.
    folds: Mutex<BTreeMap<Arc<str>, Fold>>,
    /// Why nothing may be granted, if the last check found the tables unsafe.
    pub refusal: Mutex<Option<StoreError>>,
    /// Counts up from the client's id, which is random.
    versions: AtomicI64,
}

/// Creates the tables if they are missing, and checks that the role may use them.
pub(super) async fn start<D: Database>(
    database: D,
    client: Client,
) -> Result<Arc<dyn Store>, StoreError> {
    let store = Arc::new(SqlStore {
        pool: Pool::new(database),
        versions: AtomicI64::new(client.id().0.cast_signed()),
        client,
        chores: Chores::default(),
        memos: Mutex::default(),
        locked: Mutex::default(),
        unreadable: Mutex::default(),
        folds: Mutex::default(),
        refusal: Mutex::default(),
    });
    store.prepare().await?;
    let sweeper = store.clone();
    tokio::spawn(async move {
        tokio::select! {
            () = sweeper.sweep_for_ever() => {}
            () = sweeper.do_chores_until_closed() => {}
        }
        let _ = timeout(STORE_TIMEOUT, sweeper.pool.close_idle(Duration::ZERO)).await;
    });
    Ok(store)
}

impl<D: Database> SqlStore<D> {
    pub fn next_version(&self) -> Version {
        self.versions.fetch_add(1, Ordering::Relaxed)
    }

    pub fn fold_later(&self, fold: Option<Fold>) {
        if let Some(fold) = fold {
            self.folds.lock().insert(fold.key.clone(), fold);
        }
    }

    /// Asks which of the keys' rows another transaction is sitting on, and remembers it.
    pub async fn find_locked(&self, keys: &[Arc<str>]) -> Result<HashSet<Arc<str>>, Failure> {
        let mut stuck = HashSet::new();
        if keys.is_empty() {
            return Ok(stuck);
        }
        let found = self.pool.locked(keys).await?;
        let mut locked = self.locked.lock();
        for key in keys {
            let earlier = locked.remove(key);
            // A busy row can be locked at every look, but its version moves.
            if let Some(&version) = found.get(key.as_bytes())
                && earlier.is_none_or(|earlier| earlier == version)
            {
                locked.insert(key.clone(), version);
                stuck.insert(key.clone());
            }
        }
        Ok(stuck)
    }

    async fn prepare(&self) -> Result<(), Failure> {
        let started = Instant::now();
        loop {
            match self.probe().await {
                // Clients that start together get in each other's way.
                Err(Failure {
                    fault: Fault::Conflict | Fault::Blocked,
                    ..
                }) if started.elapsed() < START_PATIENCE => {}
                outcome => return outcome,
            }
        }
    }

    async fn probe(&self) -> Result<(), Failure> {
        match self.pool.check().await {
            Err(failure) if failure.fault == Fault::MissingTable => {
                self.create().await?;
                self.pool.check().await?;
            }
            outcome => outcome?,
        }
        // A revoke needs every right that a lock does, and harms no key that nobody holds.
        let key = format!("\0{}", self.client.id()).into();
        self.append_revoke(&key, Stakes::Grant).await?;
        self.pool.secure().await
    }

    async fn create(&self) -> Result<(), Failure> {
        let tables = self.pool.database.tables();
        match self.pool.query(&tables.schema()).await {
            Err(mut failure) if matches!(failure.fault, Fault::Refused | Fault::MissingTable) => {
                failure.message = format!(
                    "{} or {} is missing and cannot be created: {}; create them with the \
                     statements from `lockctl schema` or `Dialect::schema`, or name another place \
                     with `table=schema.name`",
                    tables.leases, tables.tokens, failure.message
                );
                Err(failure)
            }
            outcome => outcome.map(drop),
        }
    }

    async fn append_revoke(&self, key: &Arc<str>, stakes: Stakes) -> Result<usize, Failure> {
        let version = self.next_version();
        let append = Append {
            key: key.clone(),
            version,
            span: 0,
            records: journal::REVOKE.to_owned(),
        };
        let round = Round {
            appends: vec![append],
            stakes,
            ..Round::default()
        };
        let written = self.pool.write(&round).await?;
        let row = written.appended.get(&version);
        let journal = row.map_or("", |row| &row.journal);
        let replay = Replay::of(journal).map_err(|error| Failure {
            fault: Fault::Refused,
            message: error.to_string(),
        })?;
        let mut next = Round::default();
        self.fold_later(next.tidy(key, version, journal, &replay));
        if !next.is_empty() {
            self.pool.write(&next).await?;
        }
        Ok(replay.revoked)
    }

    async fn do_chores_until_closed(&self) {
        loop {
            let chores = tokio::select! {
                biased;
                chores = self.chores.next() => chores,
                () = self.client.closed() => return,
            };
            if let Err(error) = in_time(self.pool.write(&chores)).await {
                log::defer(move || tracing::debug!(%error, "could not tidy the lease table"));
            }
        }
    }

    async fn sweep_for_ever(&self) {
        loop {
            // Each page is committed, so a sweep that runs out of time has still made progress.
            if let Err(error) = in_time(self.sweep()).await {
                log::defer(move || tracing::debug!(%error, "could not sweep the lease table"));
            }
            sleep(Duration::from_millis(fastrand::u64(SWEEP_EVERY))).await;
        }
    }

    async fn sweep(&self) -> Result<(), Failure> {
        {
            let mut memos = self.memos.lock();
            memos.retain(|_, memo| !memo.is_over());
            let room = 2 * memos.len().max(PAGE);
            memos.shrink_to(room);
        }
        self.pool.close_idle(IDLE_LIMIT).await;
        *self.refusal.lock() = match self.pool.check().await {
            Ok(()) => None,
            Err(failure) if failure.fault == Fault::Unsafe => Some(failure.into()),
            Err(failure) => return Err(failure),
        };
        let unreadable: Vec<_> = self.unreadable.lock().iter().cloned().collect();
        let rows = self.pool.rows(&unreadable).await?;
        for key in unreadable
            .iter()
            .filter(|key| !rows.contains_key(key.as_bytes()))
        {
            self.unreadable.lock().remove(key);
        }
        let suspects: Vec<_> = self.locked.lock().keys().cloned().collect();
        let mut locked = self.find_locked(&suspects).await?;
        let folds = std::mem::take(&mut *self.folds.lock()).into_values();
        let mut folds = folds
            .filter(|fold| !locked.contains(&fold.key))
            .collect::<Vec<_>>();
        while !folds.is_empty() {
            let page = folds.split_off(folds.len().saturating_sub(PAGE));
            self.pool
                .write(&Round {
                    folds: page,
                    ..Round::default()
                })
                .await?;
        }
        loop {
            let expired = self.pool.expired().await?;
            let deletes = expired.iter().map(|row| Delete {
                key: String::from_utf8_lossy(&row.key).into(),
                version: row.version,
            });
            let round = Round {
                deletes: deletes.filter(|row| !locked.contains(&row.key)).collect(),
                ..Round::default()
            };
            if round.is_empty() {
                return Ok(());
            }
            match self.pool.write(&round).await {
                Ok(written) if written.deleted.len() < PAGE / 2 => return Ok(()),
                Ok(_) => {}
                Err(failure) if failure.fault == Fault::Blocked => {
                    let keys: Vec<_> = round.deletes.into_iter().map(|row| row.key).collect();
                    locked.extend(self.find_locked(&keys).await?);
                }
                Err(failure) => return Err(failure),
            }
        }
    }
}

#[async_trait]
impl<D: Database> Store for SqlStore<D> {
    async fn execute(&self, batch: &[Request]) -> Result<Vec<Answer>, StoreError> {
        Ok(batch::execute(self, batch).await)
    }

    async fn list(&self, prefix: &str) -> Result<Vec<LockInfo>, StoreError> {
        // No UTF-8 has this byte, so it is above all that can follow the prefix.
        let to = [prefix.as_bytes(), &[0xff]].concat();
        let (mut from, mut locks) = (prefix.as_bytes().to_vec(), Vec::new());
        loop {
            let page = in_time(self.pool.page(&from, &to)).await?;
            locks.extend(page.iter().filter_map(describe));
            match page.get(PAGE - 1) {
                Some(last) => from = [&last.key[..], &[0]].concat(),
                None => return Ok(locks),
            }
        }
    }

    async fn revoke(&self, key: &str) -> Result<usize, StoreError> {
        let key = key.into();
        let revoke = || self.append_revoke(&key, Stakes::Lease);
        match revoke().await {
            // A rested connection may have been dead.
            Err(failure) if failure.fault == Fault::Unavailable => Ok(revoke().await?),
            outcome => Ok(outcome?),
        }
    }
}

fn describe(row: &Row) -> Option<LockInfo> {
    let key = String::from_utf8_lossy(&row.key);
    let now = Duration::from_micros(row.now.try_into().ok()?);
    let Ok(Replay { queue, .. }) = Replay::of(&row.journal) else {
        // A row that this release cannot read keeps it out, as a foreign holder would.
        let unknown = Holder {
            caller: None,
            mode: Mode::Exclusive,
            since: None,
            token: None,
            expires_in: None,
            revoked: false,
        };
        return Some(LockInfo {
            key: key.into_owned(),
            holders: vec![unknown],
            waiters: Vec::new(),
        });
    };
    queue.describe(&key, SystemTime::UNIX_EPOCH, now, |label| {
        journal::caller(label)
    })
}

async fn in_time<T>(work: impl Future<Output = Result<T, Failure>>) -> Result<T, StoreError> {
    Ok(within(STORE_TIMEOUT, work).await??)
}

//! A waiter's wake-up.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::Instant;
use zookeeper_client::{self as zk, OneshotWatcher};

use super::connection::ZkConnection;
use super::names::Contender;
use super::transaction::{Found, found};
use crate::store::{Mode, Reply, Wakeup};

/// How long polls are answered without asking the server. Asking now and then makes up for a lost
/// wake-up, and lets a caller get an error from a silent server, where it would get `Busy`.
const TRUSTED_FOR: Duration = Duration::from_millis(600);

/// What keeps a waiter out.
#[derive(Clone, PartialEq, Eq)]
pub(super) enum Blocker {
    /// The child of that name.
    Node(String),
    /// The children that have taken all permits. Any of them may leave first.
    AnyOf(Vec<String>),
}

impl Blocker {
    pub fn among(mode: Mode, ahead: &[Contender]) -> Option<Self> {
        if mode.admits(ahead.iter().map(|other| other.mode)) {
            return None;
        }
        let excludes = |other: &&Contender| match (mode, other.mode) {
            (Mode::Counted(_), Mode::Counted(_)) => false,
            _ => !mode.admits([other.mode]),
        };
        Some(match ahead.iter().rfind(excludes) {
            Some(other) => Self::Node(other.name.to_owned()),
            None => Self::AnyOf(ahead.iter().map(|other| other.name.to_owned()).collect()),
        })
    }

    /// Sets a watch, unless the blocker has already changed.
    async fn watch(&self, zk: &zk::Client, folder: &str) -> Found<OneshotWatcher> {
        match self {
            Self::Node(name) => {
                let path = format!("{folder}/{name}");
                let watched = found(zk.get_and_watch_data(&path).await)?;
                Ok(watched.map(|(_, _, watcher)| watcher))
            }
            Self::AnyOf(names) => {
                let (mut children, watcher) = zk.list_and_watch_children(folder).await?;
                children.sort_unstable();
                let stays = |name| children.binary_search(name).is_ok();
                Ok(names.iter().all(stays).then_some(watcher))
            }
        }
    }
}

/// Wakes the key's waiter when its blocker changes. Dropping it removes the server's watch.
pub(super) struct BlockerWatch {
    blocker: Blocker,
    task: JoinHandle<()>,
    seen: Instant,
    /// When the blocker ends by itself.
    ends: Option<Instant>,
}

impl BlockerWatch {
    /// Watches a blocker that was just seen. `earlier` is reused if it still watches the same one.
    pub fn keep(
        earlier: Option<Box<Self>>,
        connection: &ZkConnection,
        key: &Arc<str>,
        blocker: Blocker,
        expires_in: Option<Duration>,
    ) -> Box<Self> {
        let seen = Instant::now();
        let ends = expires_in.and_then(|left| seen.checked_add(left));
        if let Some(mut watch) = earlier
            && watch.blocker == blocker
            && !watch.task.is_finished()
        {
            (watch.seen, watch.ends) = (seen, ends);
            return watch;
        }
        let (zk, client, folder) = (
            connection.zk.clone(),
            connection.client.clone(),
            connection.folder(key),
        );
        let (key, watched) = (key.clone(), blocker.clone());
        let task = tokio::spawn(async move {
            match watched.watch(&zk, &folder).await {
                Ok(Some(watcher)) => drop(watcher.changed().await),
                Ok(None) => {}
                // The next poll finds the task finished, and asks the server.
                Err(_) => return,
            }
            client.wake(&key);
        });
        Box::new(Self {
            blocker,
            task,
            seen,
            ends,
        })
    }

    /// The answer to a poll, if nothing can have changed.
    pub fn still_busy(&self, connection: &ZkConnection) -> Option<Reply> {
        let now = Instant::now();
        let unchanged = !self.task.is_finished()
            && now - self.seen < TRUSTED_FOR
            && self.ends.is_none_or(|ends| now < ends)
            && connection.is_connected();
        unchanged.then(|| busy(self.ends.map(|ends| ends - now)))
    }
}

impl Drop for BlockerWatch {
    fn drop(&mut self) {
        self.task.abort();
    }
}

pub(super) fn busy(expires_in: Option<Duration>) -> Reply {
    Reply::Busy {
        expires_in,
        wakeup: Wakeup::Pushed,
    }
}

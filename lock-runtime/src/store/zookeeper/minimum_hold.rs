//! Minimum holds, which must outlive the session.
//!
//! Before the grant, the holder writes a persistent *marker* node into the key's folder, with the
//! hold's end in its name. Every later owner finds it among the folder's children, and stays out
//! until the server's clock has passed that end. Keys without a minimum hold need no extra request.
//!
//! Each marker is also listed in an index folder for all keys. Every client sweeps the index, so a
//! marker is deleted even if its key is never used again and its owner is dead.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};
use zookeeper_client::{self as zk, CreateMode};

use super::connection::ZkConnection;
use super::entry::NodeEntry;
use super::names::{self, Label, MINIMUM_HOLDS, MinimumHold};
use super::transaction::{Change, Step, found, refusal};
use crate::log;
use crate::store::{Acquire, Owner, StoreError, StoreToken};

const LONGEST_INTERVAL: Duration = Duration::from_secs(60);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(250);

impl MinimumHold {
    /// What is left of it at `now` on the server's clock, if anything.
    pub fn left(&self, now: Duration) -> Option<Duration> {
        let left = Duration::from_millis(self.end).saturating_sub(now);
        (!left.is_zero()).then_some(left)
    }
}

/// Writes the minimum hold of an entry that the queue admits.
pub(super) async fn begin(
    connection: &ZkConnection,
    sweeper: &Sweeper,
    entry: &mut NodeEntry,
    terms: &Acquire,
    token: StoreToken,
) -> Result<(), StoreError> {
    let end = connection.time().await?.at_most + terms.at_least;
    let marker = MinimumHold {
        end: u64::try_from(end.as_millis() + 1).unwrap_or(u64::MAX),
        owner: names::uuid(entry.owner),
    };
    if let Some(earlier) = &entry.marker {
        let earlier = [(earlier.as_ref().clone(), entry.key.clone())];
        let removed = remove(connection, &earlier).await;
        removed.map_err(|error| connection.explain(error))?;
    }
    let [path, index_node] = paths(connection, &marker, &entry.key);
    (entry.marker, entry.owns_folder) = (Some(Box::new(marker)), false);
    sweeper.sweep_within(terms.at_least);

    let label = Label::encode(terms.function, Some(token.first()));
    let mut with_folder = false;
    loop {
        let all = connection.under_root(MINIMUM_HOLDS);
        let mut change = Change::new();
        change.extend(with_folder.then(|| Step::Create(all, Vec::new(), CreateMode::Container)));
        change.push(Step::Create(
            index_node.clone(),
            Vec::new(),
            CreateMode::Persistent,
        ));
        change.push(Step::Create(
            path.clone(),
            label.clone(),
            CreateMode::Persistent,
        ));
        change.extend(entry.path().map(|node| Step::Check(node.to_owned(), None)));
        let outcome = connection.write_one(change).await;
        match (refusal(&outcome), with_folder) {
            (Some((0, zk::Error::NoNode)), false) | (Some((0, zk::Error::NodeExists)), true) => {
                with_folder = !with_folder;
            }
            _ => return outcome.map(drop).map_err(|error| connection.explain(error)),
        }
    }
}

/// Another owner's minimum hold among a folder's children, and what is left of it.
pub(super) async fn in_force(
    connection: &ZkConnection,
    sweeper: &Sweeper,
    owner: Owner,
    children: &[String],
) -> Result<Option<(MinimumHold, Duration)>, StoreError> {
    let markers = children.iter().filter_map(|name| MinimumHold::parse(name));
    let others = markers.filter(|marker| marker.owner != names::uuid(owner));
    let Some(last) = others.max_by_key(|marker| marker.end) else {
        return Ok(None);
    };
    let left = last.left(connection.time().await?.at_least);
    sweeper.sweep_within(left.unwrap_or_default());
    Ok(left.map(|left| (last, left)))
}

/// Deletes markers, each given with its key. The index nodes go last, so that a sweep can always
/// find a marker that is left.
pub(super) async fn remove(
    connection: &ZkConnection,
    markers: &[(MinimumHold, Arc<str>)],
) -> Result<(), zk::Error> {
    let (own, index_nodes): (Vec<_>, Vec<_>) = markers
        .iter()
        .map(|(marker, key)| paths(connection, marker, key))
        .map(|paths| {
            paths
                .map(|path| Change::from_iter([Step::Delete(path)]))
                .into()
        })
        .unzip();
    for changes in [own, index_nodes] {
        for outcome in connection.write(&changes).await {
            found(outcome.map_err(zk::Error::from))?;
        }
    }
    // This fails harmlessly while the index lists other markers.
    let _ = connection
        .zk
        .delete(&connection.under_root(MINIMUM_HOLDS), None)
        .await;
    Ok(())
}

/// The paths of a marker and of its index node.
fn paths(connection: &ZkConnection, marker: &MinimumHold, key: &str) -> [String; 2] {
    let (folder, all) = (connection.folder(key), connection.under_root(MINIMUM_HOLDS));
    let index_node = format!("{all}/{}", marker.listed_name(key));
    [format!("{folder}/{marker}"), index_node]
}

/// Deletes the markers that have ended.
pub(super) struct Sweeper {
    due: watch::Sender<Instant>,
}

impl Sweeper {
    pub fn new() -> Self {
        let due = watch::Sender::new(Instant::now());
        Self { due }
    }

    fn sweep_within(&self, delay: Duration) {
        let then = Instant::now() + delay.min(LONGEST_INTERVAL);
        self.due.send_if_modified(|due| {
            let sooner = then < *due;
            *due = then.min(*due);
            sooner
        });
    }

    /// Never returns.
    pub async fn run(&self, connection: &ZkConnection) {
        let mut changes = self.due.subscribe();
        loop {
            let due = *changes.borrow_and_update();
            if timeout_at(due, changes.changed()).await.is_ok() {
                continue;
            }
            self.due.send_replace(Instant::now() + LONGEST_INTERVAL);
            if let Err(error) = self.sweep(connection).await {
                log::defer(move || tracing::debug!(%error, "could not sweep ended minimum holds"));
            }
            sleep(SHORTEST_INTERVAL).await;
        }
    }

    async fn sweep(&self, connection: &ZkConnection) -> Result<(), StoreError> {
        let listed = found(
            connection
                .zk
                .list_children(&connection.under_root(MINIMUM_HOLDS))
                .await,
        );
        let Some(listed) = listed.map_err(|error| connection.explain(error))? else {
            return Ok(());
        };
        let now = connection.time().await?.at_least;
        let mut ended = Vec::new();
        for (marker, key) in listed
            .iter()
            .filter_map(|name| MinimumHold::parse_listed(name))
        {
            match marker.left(now) {
                Some(left) => self.sweep_within(left),
                None => ended.push((marker, key.into())),
            }
        }
        if !ended.is_empty() {
            let removed = remove(connection, &ended).await;
            removed.map_err(|error| connection.explain(error))?;
            for (_, key) in ended {
                connection.folders.keep_for_now(key);
            }
        }
        Ok(())
    }
}

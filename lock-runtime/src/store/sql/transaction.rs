//! The writes of one transaction, and what comes back.

use std::sync::Arc;
use std::time::Duration;

use hashbrown::{HashMap, HashSet};

use super::journal::{REVOKE, Replay, micros};
use crate::store::ClientId;

/// Names one append to one row, and never repeats. A compaction leaves it as it is.
pub(super) type Version = i64;

/// What one transaction writes. No key is written twice, and the appends are in key order.
///
/// A transaction whose outcome is unknown must not be sent again: its versions would repeat.
#[derive(Default)]
pub(super) struct LeaseTransaction {
    pub appends: Vec<Append>,
    /// A database may skip any of these, and any compaction.
    pub deletes: Vec<Delete>,
    pub compactions: Vec<Compaction>,
    /// Whom to wake for which key, on a database that can.
    pub wakes: Vec<(ClientId, Arc<str>)>,
    pub durability: Durability,
}

/// How much a transaction's commit has to survive, named after its most demanding request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Durability {
    /// If a crash undoes it, a lease runs out instead of ending early, or a waiter loses its place.
    #[default]
    Release,
    /// It renews or revokes.
    Lease,
    /// It may grant, so its token has to be a new one.
    Grant,
    /// It may grant a hold that outlives its owner.
    MinimumHold,
}

/// Adds a stamp and `records` to the key's journal, and creates the row if need be.
pub(super) struct Append {
    pub key: Arc<str>,
    pub version: Version,
    /// For how many microseconds after the stamp the records may keep an entry alive.
    pub span: i64,
    pub records: String,
}

/// Removes the row if it is still at `version`.
pub(super) struct Delete {
    pub key: Arc<str>,
    pub version: Version,
}

/// Puts `entries` in the place of `seen`, if the journal still starts with that.
pub(super) struct Compaction {
    pub key: Arc<str>,
    pub seen: String,
    pub entries: String,
    /// When the last entry ends. It is stored only if `seen` is still the whole journal.
    pub expires_at: i64,
}

/// What a transaction did.
#[derive(Default)]
pub(super) struct Written {
    pub appended: HashMap<Version, Appended>,
    pub deleted: HashSet<Version>,
}

/// A row just after an append.
pub(super) struct Appended {
    pub journal: String,
    /// If the append created the row and its token is below this, another client may have held and
    /// released the key, with a higher token, between the drawing of ours and the insert.
    pub least_safe_token: i64,
}

impl Written {
    /// Records a row that was appended to, or with `None`, one that was deleted.
    pub fn record(&mut self, version: Version, row: Option<Appended>) {
        match row {
            Some(row) => drop(self.appended.insert(version, row)),
            None => drop(self.deleted.insert(version)),
        }
    }
}

impl Appended {
    /// For a database that draws a token only when no other grant of the key is under way.
    #[cfg(any(feature = "sqlite", feature = "mysql"))]
    pub fn in_order(journal: String) -> Self {
        Self {
            journal,
            least_safe_token: 0,
        }
    }
}

impl LeaseTransaction {
    /// A journal with this many records is worth a write to shorten it.
    const COMPACT_AT: usize = 8;

    /// Appends a `revoke` to the key's row, and keeps the row for at least `span`.
    pub fn revoke(key: Arc<str>, version: Version, span: Duration, durability: Durability) -> Self {
        let append = Append {
            key,
            version,
            span: micros(span),
            records: REVOKE.to_owned(),
        };
        Self {
            appends: vec![append],
            durability,
            ..Self::default()
        }
    }

    pub fn is_empty(&self) -> bool {
        self.appends.len() + self.deletes.len() + self.compactions.len() + self.wakes.len() == 0
    }

    /// The append, if it is the only write.
    #[cfg(feature = "sqlite")]
    pub fn lone_append(&self) -> Option<&Append> {
        match (&self.appends[..], self.cleaned_keys().next()) {
            ([row], None) => Some(row),
            _ => None,
        }
    }

    pub fn cleaned_keys(&self) -> impl Iterator<Item = &Arc<str>> {
        let deleted = self.deletes.iter().map(|row| &row.key);
        deleted.chain(self.compactions.iter().map(|row| &row.key))
    }

    /// Adds the delete or the compaction that a row needs, if any. A compaction that can wait for
    /// the next sweep is returned instead.
    #[must_use]
    pub fn clean_up(
        &mut self,
        key: &Arc<str>,
        version: Version,
        journal: &str,
        replay: &Replay<'_>,
    ) -> Option<Compaction> {
        let Some(expires) = replay.expires() else {
            let key = key.clone();
            self.deletes.push(Delete { key, version });
            return None;
        };
        let compaction = || Compaction {
            key: key.clone(),
            seen: journal.to_owned(),
            entries: replay.to_string(),
            expires_at: micros(expires),
        };
        if replay.records >= Self::COMPACT_AT {
            self.compactions.push(compaction());
            return None;
        }
        // A row with only final holds may never be written again, and its `expires_at` still
        // reflects the whole lease. Compacting it lets the sweep delete it on time.
        let mut entries = replay.queue.entries().iter();
        entries
            .all(|entry| entry.hold.is_some_and(|hold| !hold.renewable))
            .then(compaction)
    }
}

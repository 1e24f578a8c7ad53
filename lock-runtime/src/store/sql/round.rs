//! The writes of one transaction, and what comes back.

use std::sync::Arc;

use hashbrown::{HashMap, HashSet};

use super::journal::{Replay, micros};
use crate::store::ClientId;

/// Names one append to one row, and never repeats. A fold keeps it, as it keeps the queue.
pub(super) type Version = i64;

/// What one transaction writes. No key is written twice, and the appends are in key order.
///
/// A round whose outcome is unknown must not be sent again: its versions would repeat.
#[derive(Default)]
pub(super) struct Round {
    pub appends: Vec<Append>,
    /// A database may skip any of these, and any fold.
    pub deletes: Vec<Delete>,
    pub folds: Vec<Fold>,
    /// Whom to wake for which key, on a database that can.
    pub wakes: Vec<(ClientId, Arc<str>)>,
    pub stakes: Stakes,
}

/// The most that a round may promise, which decides what its commit has to survive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stakes {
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
pub(super) struct Fold {
    pub key: Arc<str>,
    pub seen: String,
    pub entries: String,
    /// The row's true end, if `seen` is still the whole journal.
    pub expires_at: i64,
}

/// What a round did.
#[derive(Default)]
pub(super) struct Written {
    pub appended: HashMap<Version, Appended>,
    pub deleted: HashSet<Version>,
}

/// A row just after an append.
pub(super) struct Appended {
    pub journal: String,
    /// If the append created the row, a token below this may have been overtaken on its way in.
    pub least_safe_token: i64,
}

impl Written {
    /// Takes note of a row that was appended to, or else deleted.
    pub fn note(&mut self, version: Version, row: Option<Appended>) {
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

impl Round {
    /// A journal with this many records is worth a write to shorten it.
    const FOLD_AT: usize = 8;

    pub fn is_empty(&self) -> bool {
        self.appends.len() + self.deletes.len() + self.folds.len() + self.wakes.len() == 0
    }

    /// The append, if that is all.
    #[cfg(feature = "sqlite")]
    pub fn lone_append(&self) -> Option<&Append> {
        match (&self.appends[..], self.tidied().next()) {
            ([row], None) => Some(row),
            _ => None,
        }
    }

    pub fn tidied(&self) -> impl Iterator<Item = &Arc<str>> {
        let deleted = self.deletes.iter().map(|row| &row.key);
        deleted.chain(self.folds.iter().map(|row| &row.key))
    }

    /// Adds the delete or the fold that a row needs, if any. A fold that can wait for the next
    /// sweep is returned instead.
    #[must_use]
    pub fn tidy(
        &mut self,
        key: &Arc<str>,
        version: Version,
        journal: &str,
        replay: &Replay<'_>,
    ) -> Option<Fold> {
        let Some(expires) = replay.expires() else {
            let key = key.clone();
            self.deletes.push(Delete { key, version });
            return None;
        };
        let fold = || Fold {
            key: key.clone(),
            seen: journal.to_owned(),
            entries: replay.to_string(),
            expires_at: micros(expires),
        };
        if replay.records >= Self::FOLD_AT {
            self.folds.push(fold());
            return None;
        }
        // Nobody may write to such a row again, so the sweep has to know its true end.
        let mut entries = replay.queue.entries().iter();
        entries
            .all(|entry| entry.hold.is_some_and(|hold| !hold.renewable))
            .then(fold)
    }
}

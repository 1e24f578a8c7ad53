//! What a call remembers of its rows: which to lock, and which conflicts a retry can mend.

use std::fmt;

use compact_str::{CompactString, format_compact};
use hashbrown::HashSet;

use super::Versioned;

/// A row's table and id, as errors show them. It only steers locking and retries, so ids that look
/// alike cannot cause a wrong write.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct RowName {
    pub table: &'static str,
    pub id: CompactString,
}

impl RowName {
    pub fn of<T: Versioned>(id: &T::Id) -> Self {
        Self {
            table: T::table().name,
            id: format_compact!("{id:?}"),
        }
    }
}

impl fmt::Display for RowName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "row {} of `{}`", self.id, self.table)
    }
}

/// One version of one row.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Revision {
    pub row: RowName,
    pub version: i128,
}

#[derive(Default)]
pub(super) struct History {
    /// Rows on which any attempt has lost. Later attempts lock them as they load them.
    pub contended: HashSet<RowName>,
    /// Versions that any attempt has found stale.
    pub stale: HashSet<Revision>,
    /// Versions that this attempt has loaded, and not yet written over.
    pub loaded: HashSet<Revision>,
    /// Whether this attempt has run a statement other than a fence.
    pub has_worked: bool,
    /// Whether this attempt has read rows with SQL of its own, which may have given it a version.
    pub has_read_unseen_rows: bool,
    /// Writes and fences that this attempt has begun and not judged. Dropping one leaves it here.
    pub unfinished_checks: u32,
}

impl History {
    pub fn start_attempt(&mut self) {
        self.loaded.clear();
        self.has_worked = false;
        self.unfinished_checks = 0;
        self.has_read_unseen_rows = false;
    }
}

//! What a call remembers of its rows: which to lock, and which conflicts a retry can mend.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::fmt;

use compact_str::{CompactString, format_compact};
use hashbrown::HashSet;

use super::statement::Statement;
use super::{SqlDatabase, Storable, Versioned};

/// A row's table and id, as errors show them. Different ids may look alike, so a name only steers
/// locking and retries, and a batch compares the ids themselves before it trusts one.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct RowName {
    pub(super) table: &'static str,
    pub(super) id: CompactString,
}

impl RowName {
    pub(super) fn of<T: Versioned>(id: &T::Id) -> Self {
        Self {
            table: T::table().name,
            id: format_compact!("{id:?}"),
        }
    }

    pub(super) fn of_row<T: Versioned>(row: &T) -> Self {
        Self::of::<T>(&T::id_of(row))
    }

    /// Whether the id is made of numbers or UUIDs. A database may find two different texts equal.
    pub(super) fn is_exact(&self) -> bool {
        let is_numeric =
            |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f' | b'-' | b'(' | b')' | b',' | b' ');
        self.id.bytes().all(is_numeric)
    }
}

/// The order in which rows are locked. Numbers go by value, as they do in `load_for_update`.
impl Ord for RowName {
    fn cmp(&self, other: &Self) -> Ordering {
        let rank = |name: &Self| (name.table, name.id.parse::<i128>().ok());
        rank(self)
            .cmp(&rank(other))
            .then_with(|| self.id.cmp(&other.id))
    }
}

impl PartialOrd for RowName {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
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
pub(super) struct RowHistory {
    /// Versions that any attempt has found stale.
    pub stale: HashSet<Revision>,
    /// Versions that this attempt has loaded, and not yet written over.
    pub loaded: HashSet<Revision>,
    /// Versions that this attempt has written, and not yet written over.
    pub written: HashSet<Revision>,
    /// Whether this attempt has run a statement other than a fence.
    pub has_worked: bool,
    /// Whether this attempt has read rows with SQL of its own, which may have given it a version.
    pub has_read_unseen_rows: bool,
    /// Writes and fences that this attempt has begun and not judged. Dropping one leaves it here.
    pub unfinished_checks: u32,
}

impl RowHistory {
    pub fn start_attempt(&mut self) {
        self.loaded.clear();
        self.written.clear();
        self.has_worked = false;
        self.unfinished_checks = 0;
        self.has_read_unseen_rows = false;
    }
}

/// Keeps calls from deadlocking on versioned rows. An attempt waits only for a row that comes after
/// all those it holds. If a rival has any other, the attempt gives up, and the next one locks the
/// same rows in order. Each row is kept with the statement that locks it.
pub(super) struct RowLocks<DB: SqlDatabase> {
    /// Rows that this attempt has locked or written.
    held: BTreeMap<RowName, Statement<DB>>,
    /// Rows that an earlier attempt held or wanted when it lost.
    contended: BTreeMap<RowName, Statement<DB>>,
}

impl<DB: SqlDatabase> RowLocks<DB> {
    pub fn new() -> Self {
        Self {
            held: BTreeMap::new(),
            contended: BTreeMap::new(),
        }
    }

    pub fn start_attempt(&mut self) {
        self.held.clear();
    }

    pub fn holds_any(&self) -> bool {
        !self.held.is_empty()
    }

    pub fn is_contended(&self, row: &RowName) -> bool {
        self.contended.contains_key(row)
    }

    pub fn may_wait_for(&self, row: &RowName) -> bool {
        self.held.contains_key(row) || self.held.keys().next_back() < Some(row)
    }

    /// The next contended row that must be locked before `row`. It counts as held from now on.
    pub fn next_before(&mut self, row: &RowName) -> Option<Statement<DB>> {
        let mut earlier = self.contended.range(..row);
        let (name, lock) = earlier.find(|(name, _)| !self.held.contains_key(*name))?;
        self.held.insert(name.clone(), lock.clone());
        Some(lock.clone())
    }

    pub fn hold<T: Storable<DB>>(&mut self, row: &RowName, id: &T::Id) {
        if DB::ROW_LOCK.is_some() && !self.held.contains_key(row) {
            let lock = Statement::select::<T>(&T::table().sql::<DB>().select_and_lock, id);
            self.held.insert(row.clone(), lock);
        }
    }

    /// Records that the attempt has lost to a rival on one of the rows that it counts as held.
    pub fn lose(&mut self) {
        self.contended.append(&mut self.held);
    }
}

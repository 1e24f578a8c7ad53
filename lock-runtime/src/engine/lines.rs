//! Where a table keeps its lines, found by key or by timer.
//!
//! A closed line leaves its slot, with the timer, to the next key. So a steady
//! flow of short calls allocates no line and sets no timer.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::sync::Arc;

use hashbrown::hash_table::Entry;
use hashbrown::{DefaultHashBuilder, HashTable};

use super::line::Line;
use crate::clock::Moment;

/// So few slots are not worth giving back.
const FEW_SLOTS: usize = 1024;

/// Names a line until the next one closes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place(usize);

#[derive(Default)]
pub(super) struct Lines {
    slots: Vec<Slot>,
    open: HashTable<Place>,
    vacant: Vec<Place>,
    /// At most one for each slot, no later than its line is due. An early one only costs a look.
    timers: BTreeSet<(Moment, Place)>,
    hasher: DefaultHashBuilder,
}

struct Slot {
    key: Option<Arc<str>>,
    hash: u64,
    timer: Moment,
    line: Line,
}

impl Lines {
    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Arc<str>, &Line)> {
        let slots = self.slots.iter();
        slots.filter_map(|slot| Some((slot.key.as_ref()?, &slot.line)))
    }

    #[inline]
    pub fn find(&self, key: &str) -> Option<Place> {
        let has_key = |place: &Place| self.slots[place.0].has(key);
        self.open.find(self.hasher.hash_one(key), has_key).copied()
    }

    #[inline]
    pub fn find_or_open(&mut self, key: &Arc<str>) -> Place {
        let hash = self.hasher.hash_one(&**key);
        let has_key = |place: &Place| self.slots[place.0].has(key);
        let vacancy = match self
            .open
            .entry(hash, has_key, |place| self.slots[place.0].hash)
        {
            Entry::Occupied(found) => return *found.get(),
            Entry::Vacant(vacancy) => vacancy,
        };
        let place = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(Slot::vacant());
            Place(self.slots.len() - 1)
        });
        let slot = &mut self.slots[place.0];
        (slot.key, slot.hash) = (Some(Arc::clone(key)), hash);
        vacancy.insert(place);
        place
    }

    #[inline]
    pub fn get_mut(&mut self, place: Place) -> (&Arc<str>, &mut Line) {
        let Slot { key, line, .. } = &mut self.slots[place.0];
        (key.as_ref().expect("only open lines are named"), line)
    }

    #[inline]
    pub fn close(&mut self, place: Place) {
        let slot = &mut self.slots[place.0];
        if let Ok(entry) = self.open.find_entry(slot.hash, |open| *open == place) {
            entry.remove();
        }
        slot.key = None;
        slot.line.shrink();
        self.vacant.push(place);
        if self.slots.len() > FEW_SLOTS.max(8 * self.open.len()) {
            self.drop_vacant_slots();
        }
    }

    #[inline]
    pub fn due(&self) -> Moment {
        self.timers.first().map_or(Moment::NEVER, |&(due, _)| due)
    }

    /// Whether the line's timer would miss `due`.
    #[inline]
    pub fn is_late(&self, place: Place, due: Moment) -> bool {
        due < self.slots[place.0].timer
    }

    pub fn set_timer(&mut self, place: Place, due: Moment) {
        let before = std::mem::replace(&mut self.slots[place.0].timer, due);
        self.timers.remove(&(before, place));
        self.timers.insert((due, place));
    }

    /// The next open line whose timer has run out.
    pub fn pop_due(&mut self, now: Moment) -> Option<Place> {
        while self.due() <= now {
            let (_, place) = self.timers.pop_first()?;
            let slot = &mut self.slots[place.0];
            slot.timer = Moment::NEVER;
            if slot.key.is_some() {
                return Some(place);
            }
        }
        None
    }

    #[cold]
    fn drop_vacant_slots(&mut self) {
        self.slots.retain(|slot| slot.key.is_some());
        self.slots.shrink_to(2 * self.slots.len());
        (self.open, self.vacant, self.timers) = Default::default();
        for (place, slot) in self.slots.iter().enumerate() {
            let hash = |place: &Place| self.slots[place.0].hash;
            self.open.insert_unique(slot.hash, Place(place), hash);
            self.timers.insert((slot.timer, Place(place)));
        }
    }
}

impl Slot {
    fn vacant() -> Self {
        Self {
            key: None,
            hash: 0,
            timer: Moment::NEVER,
            line: Line::default(),
        }
    }

    fn has(&self, key: &str) -> bool {
        // A claim that opened the line shares its key, which spares comparing long ones.
        let own = self.key.as_deref();
        own.is_some_and(|own| std::ptr::eq(own, key) || own == key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lines_that_outlast_a_crowd_keep_their_keys_and_timers_and_the_room_goes() {
        let mut lines = Lines::default();
        let keys: Vec<Arc<str>> = (0..50_000).map(|n| n.to_string().into()).collect();
        for (key, due) in keys.iter().zip(1..) {
            let place = lines.find_or_open(key);
            lines.set_timer(place, Moment(due));
        }
        let (staying, leaving): (Vec<_>, Vec<_>) = keys.iter().partition(|k| k.ends_with("777"));
        for key in leaving {
            lines.close(lines.find(key).unwrap());
            assert!(lines.find(key).is_none());
        }
        assert!(lines.slots.capacity() <= 2 * FEW_SLOTS);
        for key in staying {
            let place = lines.pop_due(Moment(u64::MAX - 1));
            assert!(place.is_some() && place == lines.find(key), "{key}");
        }
        assert!(lines.pop_due(Moment(u64::MAX - 1)).is_none());
    }
}

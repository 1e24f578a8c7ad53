//! A guess that what has happened lately will happen again.

/// How many hits predict another.
const CONVINCING: u8 = 8;
/// What a miss takes off, so that one hiccup changes nothing and a few end the streak.
const SETBACK: u8 = 4;

#[derive(Clone, Copy, Default)]
pub(super) struct Streak(u8);

impl Streak {
    pub fn note(&mut self, is_hit: bool) {
        self.0 = match is_hit {
            true => (self.0 + 1).min(2 * CONVINCING),
            false => self.0.saturating_sub(SETBACK),
        };
    }

    pub fn holds(self) -> bool {
        self.0 >= CONVINCING
    }
}

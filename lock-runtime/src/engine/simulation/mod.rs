//! Seeded interleavings of callers, answers, faults and timers against real tables.
//!
//! A table is only ever stepped under its mutex, so every schedule of real threads is some order of
//! these steps. The promises are checked after each one.

mod world;

use std::num::NonZeroU32;
use std::time::Duration;

use proptest::prelude::*;

use self::world::{CLIENTS, Delivery, KEYS, World};
use super::{Ending, Extent, Terms};
use crate::clock::Nanos;
use crate::store::Mode;

#[derive(Clone, Debug)]
enum Step {
    Enter {
        client: usize,
        key: usize,
        terms: Terms,
        wait: Duration,
    },
    End(usize, Ending),
    Deliver(usize, Delivery),
    Pass(Duration),
    Reconnect(usize),
}

fn millis(choices: &'static [u64]) -> impl Strategy<Value = Duration> {
    prop::sample::select(choices).prop_map(Duration::from_millis)
}

fn terms() -> impl Strategy<Value = Terms> {
    let mode = prop_oneof![
        3 => Just(Mode::Exclusive),
        1 => Just(Mode::Shared),
        1 => Just(Mode::Counted(NonZeroU32::new(2).unwrap())),
    ];
    let extent = prop_oneof![
        8 => Just(Extent::Unbounded),
        1 => Just(Extent::OneLease { at_most: Nanos::MAX }),
        1 => Just(Extent::Renewed { at_most: Nanos::from_millis(400) }),
    ];
    (mode, millis(&[300, 300, 300, 300, 5000]), extent).prop_map(|(mode, ttl, extent)| Terms {
        mode,
        ttl: ttl.into(),
        extent,
        at_least: Nanos::ZERO,
    })
}

fn step(delivery: impl Strategy<Value = Delivery> + 'static) -> impl Strategy<Value = Step> {
    let wait = millis(&[0, 3, 500, u64::MAX, u64::MAX]);
    let endings = &[
        Ending::Returned,
        Ending::Returned,
        Ending::Abandoned,
        Ending::Unused,
    ];
    prop_oneof![
        6 => (0..CLIENTS, 0..KEYS.len(), terms(), wait)
            .prop_map(|(client, key, terms, wait)| Step::Enter { client, key, terms, wait }),
        4 => (any::<usize>(), prop::sample::select(endings)).prop_map(|(n, how)| Step::End(n, how)),
        16 => (any::<usize>(), delivery).prop_map(|(n, how)| Step::Deliver(n, how)),
        3 => millis(&[1, 1, 1, 3, 40, 110, 290]).prop_map(Step::Pass),
        1 => (0..CLIENTS).prop_map(Step::Reconnect),
    ]
}

fn play(steps: Vec<Step>) -> World {
    let mut world = World::new();
    for step in steps {
        match step {
            Step::Enter {
                client,
                key,
                terms,
                wait,
            } => world.enter(client, key, terms, wait),
            Step::End(caller, ending) => world.end(caller, ending),
            Step::Deliver(message, delivery) => world.deliver(message, delivery),
            Step::Pass(time) => world.pass(time),
            Step::Reconnect(client) => world.reconnect(client),
        }
    }
    world.serve_everyone();
    world
}

proptest! {
    #![proptest_config(crate::seeded(1000))]

    #[test]
    fn in_any_order_holds_exclude_and_every_entry_is_taken_back(
        steps in prop::collection::vec(step(Just(Delivery::Intact)), 1..300),
    ) {
        prop_assert_eq!(play(steps).entries_in_store(), 0);
    }

    #[test]
    fn under_faults_holds_exclude_and_the_store_ends_empty(
        steps in prop::collection::vec(step(prop_oneof![
            6 => Just(Delivery::Intact),
            1 => Just(Delivery::Lost),
            1 => Just(Delivery::Overtaken),
            1 => Just(Delivery::Stalled),
        ]), 1..300),
    ) {
        let mut world = play(steps);
        // An acquire that timed out can reach the store after its own withdrawal.
        world.pass(Duration::from_millis(5004));
        prop_assert_eq!(world.entries_in_store(), 0);
    }
}

#[test]
fn a_caller_behind_a_single_try_takes_its_place_in_the_store_at_once() {
    let terms = Terms {
        mode: Mode::Exclusive,
        ttl: Nanos::from_millis(5000),
        extent: Extent::Unbounded,
        at_least: Nanos::ZERO,
    };
    let mut world = World::new();
    for (client, wait) in [(0, Duration::MAX), (1, Duration::ZERO), (1, Duration::MAX)] {
        world.enter(client, 0, terms, wait);
    }
    (0..10).for_each(|_| world.deliver(0, Delivery::Intact));
    assert_eq!(world.entries_in_store(), 2);
}

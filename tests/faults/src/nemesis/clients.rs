//! Faults of a worker, its link or its clock.

use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use lock_tests::{Direction, Fault as LinkFault};

use super::{Fault, inject_until, sleep_through_fault};
use crate::history::{Injection, Time};
use crate::link::Link;
use crate::store::Store;
use crate::supervisor::{SLOTS, Supervisor};

/// How long libfaketime may go on using the previous offset.
const CLOCK_LAG: Duration = Duration::from_secs(2);

pub fn client_faults(
    supervisor: &mut Supervisor,
    links: &[Link],
    store: Store,
    random: Rng,
    end: Time,
) -> Vec<Injection> {
    let mut faults = [Fault::KillWorker, Fault::FreezeWorker].repeat(2);
    faults.extend(match store {
        Store::Sqlite => &[Fault::JumpStoreClock][..],
        _ => &[
            Fault::JumpClock,
            Fault::DelayLink,
            Fault::StallLink,
            Fault::DiscardOnLink,
            Fault::CutLink,
        ],
    });
    let pause = Duration::from_secs(1);
    inject_until(faults, random, pause, end, |fault, random| {
        inject(supervisor, links, fault, random);
        None
    })
}

fn inject(supervisor: &mut Supervisor, links: &[Link], fault: Fault, random: &mut Rng) {
    let slot = random.usize(..SLOTS);
    let direction = [Direction::Requests, Direction::Replies, Direction::Both][random.usize(..3)];
    let delay = Duration::from_millis(random.u64(5..400));
    let mut on_link = |fault| {
        // The fault hits either new connections too, or only those that are open now.
        if random.bool() {
            links[slot].proxy.inject(fault);
        } else {
            links[slot].proxy.inject_open(fault);
        }
        sleep_through_fault(random);
        links[slot].proxy.heal();
    };
    match fault {
        Fault::DelayLink => on_link(LinkFault::Delay(direction, delay)),
        Fault::StallLink => on_link(LinkFault::Stall(direction)),
        Fault::DiscardOnLink => on_link(LinkFault::Discard(direction)),
        Fault::CutLink => on_link(LinkFault::Cut),
        Fault::KillWorker => {
            supervisor.kill(slot);
            supervisor.spawn(slot);
            sleep_through_fault(random);
        }
        Fault::FreezeWorker => {
            supervisor.process(slot).freeze();
            sleep_through_fault(random);
            supervisor.process(slot).thaw();
        }
        // The clock stays wrong until its next jump.
        Fault::JumpClock => supervisor.set_clock(slot, random.i32(-3600..=3600)),
        Fault::JumpStoreClock => {
            for offset in [random.i32(-3..=3), 0] {
                (0..SLOTS).for_each(|slot| supervisor.set_clock(slot, offset));
                sleep(CLOCK_LAG);
            }
        }
        _ => unreachable!("{fault:?} is no fault of a client"),
    }
}

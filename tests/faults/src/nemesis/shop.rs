//! Faults of the links to the shop's database.

use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use lock_tests::{Direction, Fault as LinkFault, Kind, Proxy};

use super::{Fault, inject_until};
use crate::history::{Injection, Time, wait_up_to};
use crate::link::Link;

/// How long to wait for the worker's next commit. It may be frozen, or the product sold out.
const TRAP_TIME: Duration = Duration::from_secs(2);

pub fn shop_faults(links: &[Link], shop: Kind, random: Rng, end: Time) -> Vec<Injection> {
    // The protocol's byte beside the word tells the statement from `READ COMMITTED`.
    let commit = match shop {
        Kind::Postgres => "COMMIT\0",
        Kind::Mysql => "\x03COMMIT",
        _ => return Vec::new(),
    };
    let faults = vec![
        Fault::CutShopLink,
        Fault::LoseCommit,
        Fault::LoseCommitReply,
    ];
    let pause = Duration::from_secs(2);
    inject_until(faults, random, pause, end, |fault, random| {
        let proxy = &links[random.usize(..links.len())].proxy;
        match fault {
            Fault::LoseCommit => trap(proxy, commit, LinkFault::Cut),
            Fault::LoseCommitReply => trap(proxy, commit, LinkFault::Discard(Direction::Replies)),
            // Sales come in bursts, so a single cut would mostly find idle connections.
            _ => {
                for _ in 0..20 {
                    sleep(Duration::from_millis(random.u64(10..70)));
                    proxy.cut();
                }
            }
        }
        None
    })
}

fn trap(proxy: &Proxy, statement: &str, fault: LinkFault) {
    proxy.inject_on(statement, fault);
    wait_up_to(TRAP_TIME, || proxy.is_sprung());
    // Healing resets the connection only if the reply has been lost by then.
    sleep(Duration::from_millis(100));
    proxy.heal();
}

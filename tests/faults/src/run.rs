//! One run on one store.

use std::thread::scope;
use std::time::Duration;

use fastrand::Rng;
use lock_tests::wait_until;

use crate::bank::Bank;
use crate::checker::RECOVERY;
use crate::history::{History, now, wait_up_to};
use crate::link::Link;
use crate::nemesis::{client_faults, server_faults, shop_faults};
use crate::shop::Shop;
use crate::store::Store;
use crate::supervisor::Supervisor;
use crate::worker::Urls;
use crate::workload::{MINIMUM_HOLD, TTL};

pub fn run(store: Store, seed: u64, length: Duration, slowdown: u32) -> History {
    let (servers, bank, shop) = (store.deploy(), Bank::open(), Shop::open(store.shop()));
    let replicas = store.replicas(seed);
    let links = Link::for_each_slot(&servers, &(servers.url() + &store.url_query(replicas)));
    let shop_links = Link::for_each_slot(&shop.0, &shop.0.url());
    let urls_of = |slot: usize| Urls {
        store: links[slot].url.clone(),
        bank: bank.url(),
        shop: shop_links[slot].url.clone(),
    };
    let mut random = Rng::with_seed(seed);
    let mut supervisor = Supervisor::start(urls_of, slowdown, random.fork());
    wait_until("the workers have connected", || supervisor.has_started());

    let (end, for_servers, for_shop) = (now() + length, random.fork(), random.fork());
    let mut faults = scope(|scope| {
        let others = [
            scope.spawn(|| server_faults(&servers, &links, replicas, for_servers, end)),
            scope.spawn(|| shop_faults(&shop_links, store.shop(), for_shop, end)),
        ];
        let mut faults = client_faults(&mut supervisor, &links, store, random, end);
        for thread in others {
            faults.extend(thread.join().expect("every fault was healed"));
        }
        faults
    });
    faults.sort_by_key(|injection| *injection.during.start());

    let mut history = History {
        length,
        dead_holder_delay: servers.outlives_process(TTL),
        faults,
        healed: now(),
        survivors: supervisor.wind_down(),
        ..History::default()
    };
    wait_up_to(RECOVERY, || supervisor.unfinished().is_empty());
    history.unfinished = supervisor.unfinished();
    // The workers stay alive, since a store may rely on its clients to remove expired entries.
    wait_up_to(MINIMUM_HOLD + RECOVERY, || servers.residue().is_empty());
    history.residue = servers.residue();
    supervisor.finish(&mut history);
    history.payments = bank.payments();
    history.balances = bank.balances();
    history.counter_writes = bank.counter_writes();
    history.sales = shop.sales();
    history
}

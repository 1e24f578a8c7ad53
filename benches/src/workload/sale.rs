//! The flash sale: what each of its workloads compares, and the targets.

use super::{ONE_KEY, Workload};
use crate::contenders::{Contender, Sale, Seller, Shape};
use crate::load::{Arrivals, Body, Keys, Load};
use crate::race::Comparison;
use crate::report::{Measure, Target};
use crate::sites::{Setup, Store};

pub fn load(workload: Workload) -> Load {
    let many_rows = Keys::Drawn {
        count: 10_000,
        skew: 0.0,
    };
    let (clients, callers, keys) = match workload {
        Workload::SaleOneCaller | Workload::SaleOneCaller1ms => (1, 1, ONE_KEY),
        Workload::SaleManyRows | Workload::SaleManyRows1ms => (4, 64, many_rows),
        Workload::Sale8Callers => (4, 2, ONE_KEY),
        Workload::Sale10000Callers => (4, 2500, ONE_KEY),
        _ => (4, 64, ONE_KEY),
    };
    Load {
        clients,
        callers,
        arrivals: Arrivals::BackToBack,
        keys,
        key_bytes: 16,
        body: Body::Empty,
    }
}

pub fn comparison(workload: Workload, store: Store) -> Comparison {
    let shape = match workload {
        Workload::SaleOwnSql => Shape::OwnSql,
        Workload::SaleDuplicates => Shape::Duplicates,
        Workload::SaleWideRows => Shape::Wide,
        Workload::SaleTwoRows => Shape::TwoRows,
        _ => Shape::Plain,
    };
    let sale = |seller, shape| Contender::Sale(Sale { seller, shape });
    let by_hand = pool_sizes(workload, store).iter();
    let by_hand = Vec::from_iter(by_hand.map(|&size| sale(Seller::ByHand(size), shape)));
    let (against, times) = match workload {
        Workload::SaleLoopback if store == Store::Postgres => (by_hand, Some(15.0)),
        Workload::SaleLoopback => (by_hand, Some(10.0)),
        Workload::Sale1ms => (by_hand, Some(5.0)),
        Workload::SaleOwnSql => (by_hand, Some(2.5)),
        Workload::SaleDuplicates => (vec![sale(Seller::Batched, Shape::Plain)], Some(1.0 / 3.0)),
        Workload::SaleOneCaller
        | Workload::SaleOneCaller1ms
        | Workload::SaleManyRows
        | Workload::SaleManyRows1ms => (vec![sale(Seller::Unbatched, shape)], Some(0.95)),
        _ => (by_hand, None),
    };
    Comparison {
        ours: sale(Seller::Batched, shape),
        against,
        measure: Measure::Rate,
        target: times.map(Target::AtLeast),
    }
}

/// The sizes that the peer tries for each of its pools. Its best one counts.
fn pool_sizes(workload: Workload, store: Store) -> &'static [usize] {
    match workload {
        // SQLite has one writer at a time. A crowd takes the peer seconds to serve at each size.
        _ if store == Store::Sqlite || workload == Workload::Sale10000Callers => &[1],
        _ if matches!(workload.setup(), Setup::SlowLink(_)) => &[2, 4, 8, 16],
        _ if workload.group() == "shapes" => &[1, 2],
        _ => &[1, 2, 4, 8],
    }
}

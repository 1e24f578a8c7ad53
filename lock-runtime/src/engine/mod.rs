//! One configured store, with all that stands between it and its callers.
//!
//! ```text
//! caller --claim--> table --> line --requests--> batcher --> store
//!    ^                ^     (bid, grant,            |
//!    +----wake-up-----+      departure)             |
//!                     +--------- driver <--answers--+
//! ```
//!
//! Waiting, deadlines, renewal and hand-over are a state machine under one mutex. Callers step it
//! on their own threads, and the driver steps it on ours when an answer comes or a timer is due.

mod batcher;
mod bid;
mod claim;
mod departure;
mod driver;
mod effects;
mod flight;
mod grant;
mod io;
mod line;
mod lines;
mod muster;
mod shared;
#[cfg(test)]
mod simulation;
mod streak;
mod table;
mod terms;
mod vigil;
mod waiters;

use std::any::Any;
use std::sync::Arc;

use compact_str::CompactString;
use tokio::sync::mpsc::UnboundedReceiver;

pub(crate) use self::claim::{Claim, Intent};
use self::effects::Effects;
pub(crate) use self::io::thread::{IoThread, block_on};
pub(crate) use self::line::Ending;
use self::shared::Shared;
use self::table::Table;
pub(crate) use self::terms::{Extent, Terms};
use crate::clock::Moment;
use crate::store::{Client, Owner, Signal, Store};

/// Every hold keeps its backend, so the connections stay until the last one is released.
pub(crate) struct Backend {
    pub name: Arc<str>,
    pub io: IoThread,
    client: Client,
    shared: Arc<Shared>,
}

impl Backend {
    pub fn start(
        io: IoThread,
        name: &str,
        store: Arc<dyn Store>,
        client: Client,
        signals: UnboundedReceiver<Signal>,
    ) -> Arc<Self> {
        let name = Arc::from(name);
        let first_owner = Owner {
            client: client.id(),
            serial: fastrand::u64(..),
        };
        let memory = (&*store as &dyn Any).downcast_ref().cloned();
        let table = Table::new(Effects::new(Arc::clone(&name), first_owner, memory));
        let shared = Arc::new(Shared::new(store, table));
        io.detach(driver::drive(Arc::clone(&shared), signals));
        Arc::new(Self {
            name,
            io,
            client,
            shared,
        })
    }

    pub fn namespace(&self) -> &str {
        self.client.namespace()
    }

    pub fn store(&self) -> Arc<dyn Store> {
        Arc::clone(&self.shared.store)
    }

    /// Puts claims in line. Each must be ended, whatever its verdict.
    #[inline]
    pub fn enter(&self, claims: &[Arc<Claim>], now: Moment) {
        self.shared.update(now, |table| {
            claims.iter().for_each(|claim| table.enter(claim))
        });
    }

    #[inline]
    pub fn end(&self, claims: &[Arc<Claim>], ending: Ending, now: Moment) {
        self.shared.update(now, |table| {
            claims.iter().for_each(|claim| table.end(claim, ending))
        });
    }

    /// Sets the end of provisional holds.
    pub fn limit(&self, claims: &[Arc<Claim>], limit: Moment, now: Moment) {
        self.shared.update(now, |table| {
            claims.iter().for_each(|claim| table.limit(claim, limit))
        });
    }

    /// How many of the first keys nobody in this process holds or awaits.
    pub fn count_quiet(&self, keys: &[CompactString]) -> usize {
        self.shared.read(|table| {
            let is_quiet = |key: &&CompactString| !table.knows(&[self.namespace(), key].concat());
            keys.iter().take_while(is_quiet).count()
        })
    }

    pub fn close(&self) {
        self.shared.update(Moment::now(), Table::close);
    }

    pub fn stop_holders(&self) {
        self.shared.update(Moment::now(), Table::stop_holders);
    }

    /// Whether a release is under way, or a holder passes the test.
    pub fn is_active(&self, awaited: impl Fn(&Claim) -> bool) -> bool {
        self.shared.read(|table| table.is_active(awaited))
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        self.shared.abandon();
    }
}

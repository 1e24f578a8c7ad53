//! A primary and its replica behind one address, as a managed service offers them.

use std::ops::Deref;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::{Redis, Server, Settings};
use crate::{Fault, Proxy, wait_until};

/// A kind of server that [`Replicated`] can run.
pub trait Replicate: Deref<Target = Server> + Send + Sync + Sized {
    /// Starts one that can be a primary or a replica.
    fn start_node(settings: &Settings) -> Self;

    /// Its own URL.
    fn node_url(&self) -> String;

    /// Replaces its data with the primary's, and replicates from then on through the port `link`.
    fn follow(&self, primary: &Self, link: u16);

    /// Blocks until this replica has applied all that the primary has acknowledged so far.
    fn catch_up_with(&self, primary: &Self);

    /// Makes this replica a primary.
    fn promote(&self);
}

/// Two servers with asynchronous replication, and an address that leads to the primary.
///
/// ```no_run
/// use lock_tests::{Postgres, Replicated};
///
/// let pair = Replicated::<Postgres>::start();
/// pair.primary().sql("postgres", "CREATE TABLE kept ()");
/// pair.lag();
/// pair.primary().sql("postgres", "CREATE TABLE lost ()");
/// pair.fail_over();
/// ```
pub struct Replicated<S> {
    address: Proxy,
    replication: Proxy,
    nodes: [S; 2],
    primary: AtomicUsize,
}

impl<S: Replicate> Replicated<S> {
    /// Starts both with the default settings.
    pub fn start() -> Self {
        Self::with(Settings::new())
    }

    /// Starts both with these settings, and waits until the replica has caught up.
    pub fn with(settings: Settings) -> Self {
        let nodes = [(); 2].map(|()| S::start_node(&settings));
        let pair = Self {
            address: Proxy::new([nodes[0].port()]),
            replication: Proxy::new([nodes[0].port()]),
            nodes,
            primary: AtomicUsize::new(0),
        };
        pair.rejoin();
        pair
    }

    /// The URL that leads to whichever server is the primary.
    pub fn url(&self) -> String {
        self.address.reroute(&self.nodes[0].node_url())
    }

    /// The address in that URL. Its `reroute` knows the server that was the primary at the start.
    pub fn address(&self) -> &Proxy {
        &self.address
    }

    /// The server that the address leads to.
    pub fn primary(&self) -> &S {
        &self.nodes[self.primary.load(Ordering::Relaxed)]
    }

    /// The other server. After a promotion it is the old primary.
    pub fn replica(&self) -> &S {
        &self.nodes[1 - self.primary.load(Ordering::Relaxed)]
    }

    /// Ends any lag, and blocks until the replica has all that the primary has acknowledged so far.
    pub fn catch_up(&self) {
        self.replication.heal();
        self.replica().catch_up_with(self.primary());
    }

    /// Lets the replica catch up, and then cuts it off. It gets none of the writes that follow.
    pub fn lag(&self) {
        self.catch_up();
        self.replication.inject(Fault::Cut);
    }

    /// Promotes the replica, and moves the address to it. If the old primary still runs, it keeps
    /// its connections and goes on taking writes until [`rejoin`](Self::rejoin).
    pub fn promote(&self) {
        self.replica().promote();
        self.primary.fetch_xor(1, Ordering::Relaxed);
        self.address.move_to(self.primary().port());
    }

    /// Kills the primary, and promotes the replica with whatever it has received.
    pub fn fail_over(&self) {
        self.primary().kill();
        self.promote();
    }

    /// Fails over as with synchronous replication: no write that was acknowledged through the
    /// address is lost. The clients are cut off first, so that the replica can catch up.
    pub fn fail_over_without_loss(&self) {
        self.address.inject(Fault::Cut);
        self.catch_up();
        self.fail_over();
        self.address.heal();
    }

    /// Makes the old primary a replica of the new one, and starts it first if it is down.
    pub fn rejoin(&self) {
        let (primary, replica) = (self.primary(), self.replica());
        if !replica.is_running() {
            replica.restart();
        }
        self.replication.move_to(primary.port());
        self.replication.heal();
        replica.follow(primary, self.replication.port());
        replica.catch_up_with(primary);
    }
}

impl Replicate for Redis {
    fn start_node(settings: &Settings) -> Self {
        Self::with(settings.clone())
    }

    fn node_url(&self) -> String {
        self.url()
    }

    fn follow(&self, _primary: &Self, link: u16) {
        self.call::<()>(&["REPLICAOF", "127.0.0.1", &link.to_string()]);
    }

    fn catch_up_with(&self, primary: &Self) {
        let offset = |node: &Self| {
            let offset = node.info("replication").remove("master_repl_offset");
            offset.map(|offset| offset.parse::<u64>().expect("a number"))
        };
        let end = offset(primary).expect("the primary is up");
        wait_until("the replica has caught up", || {
            primary.online_replicas() > 0 && self.follows_a_primary() && offset(self) >= Some(end)
        });
    }

    fn promote(&self) {
        self.call::<()>(&["REPLICAOF", "NO", "ONE"]);
    }
}

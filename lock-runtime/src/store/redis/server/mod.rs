//! One primary: its pool of connections, and what is known of its process and its replicas.

mod checks;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use redis::Value;
use tokio::sync::watch;

pub(super) use self::checks::{PooledConnection, WriteKind, Written};
use super::config::{RedisConfig, ReplicaAck};
use super::connection::{Address, Connection};
use super::error::unexpected_reply;
use super::info::Info;
use super::recovery::Recovery;
use super::replicas::Replicas;
use super::script;
use crate::clock::Moment;
use crate::store::{StoreError, Wakeup};

/// A server without replicas is not asked about them again for this long, which saves a busy client
/// most `INFO` calls.
const NO_REPLICAS_VALID_FOR: Duration = Duration::from_millis(10);

pub(super) struct Server {
    pub address: Address,
    pub config: Arc<RedisConfig>,
    pub recovery: Recovery,
    /// Whether a failover keeps this address, so that neither Sentinel nor a cluster announces it.
    has_fixed_address: bool,
    /// The process that the newest connection reached.
    run_id: watch::Sender<Option<Arc<str>>>,
    state: Mutex<State>,
}

struct State {
    /// All to the process in `run_id`.
    idle: Vec<Connection>,
    /// When the newest connection was begun.
    address_checked: Moment,
    wakeup: Wakeup,
    replicas: Replicas,
    promotable_replicas: usize,
    /// The offset that every replica in step had reached, when the server last accepted writes.
    replicated_offset: u64,
    no_replicas_until: Moment,
}

impl Server {
    pub fn new(address: Address, config: Arc<RedisConfig>, has_fixed_address: bool) -> Self {
        let state = Mutex::new(State {
            idle: Vec::new(),
            address_checked: Moment::PAST,
            wakeup: Wakeup::Polled,
            replicas: Replicas::default(),
            promotable_replicas: 0,
            replicated_offset: 0,
            no_replicas_until: Moment::PAST,
        });
        Self {
            address,
            recovery: Recovery::new(config.recovery_pause, has_fixed_address),
            has_fixed_address,
            config,
            run_id: watch::Sender::default(),
            state,
        }
    }

    /// An idle connection, or a new one to a server that is checked and has the script.
    pub async fn connection(&self) -> Result<PooledConnection<'_>, StoreError> {
        let idle = self.state.lock().idle.pop();
        let idle = idle.zip(self.run_id.borrow().clone());
        let (connection, run_id) = match idle {
            Some(idle) => idle,
            None => Box::pin(self.connect()).await?,
        };
        Ok(PooledConnection::new(self, connection, run_id))
    }

    pub fn disconnect(&self) {
        self.state.lock().idle.clear();
    }

    /// Changes when the address turns out to lead to another process.
    pub fn watch_process(&self) -> watch::Receiver<Option<Arc<str>>> {
        self.run_id.subscribe()
    }

    pub fn wakeup(&self) -> Wakeup {
        self.state.lock().wakeup
    }

    pub fn set_wakeup(&self, wakeup: Wakeup) {
        self.state.lock().wakeup = wakeup;
    }

    /// Makes writes wait for this many replicas, even if the server no longer sees them.
    pub fn set_promotable_replicas(&self, count: usize) {
        self.state.lock().promotable_replicas = count;
    }

    /// Takes over what is known of the primary that this one has replaced.
    pub fn succeed(&self, predecessor: &Self) {
        let offset = predecessor.state.lock().replicated_offset;
        self.recovery.succeed(&predecessor.recovery, offset);
    }

    async fn connect(&self) -> Result<(Connection, Arc<str>), StoreError> {
        let begun = Moment::now();
        let mut connection = self.config.connector.connect(&self.address).await?;
        let mut commands = redis::pipe();
        commands
            .cmd("INFO")
            .cmd("SCRIPT")
            .arg("LOAD")
            .arg(script::SOURCE);
        let replies = connection.exchange(&commands).await?.try_into();
        let [info, loaded]: [Value; 2] = replies.map_err(|_| unexpected_reply())?;
        // `INFO` is checked first, because it explains why a Sentinel cannot load a script.
        let info = Info(self.address.read(info)?);
        info.check(&self.address, &self.config)?;
        self.recovery.note_connection(&info);
        self.address.read::<()>(loaded)?;
        let run_id = Arc::from(info.run_id());
        self.note_process(&run_id, begun);
        self.state.lock().note_replicas(&info, &self.config);
        Ok((connection, run_id))
    }

    fn note_process(&self, run_id: &Arc<str>, connection_begun: Moment) {
        let is_replaced = self.run_id.send_if_modified(|current| {
            let earlier = current.replace(run_id.clone());
            earlier.is_some_and(|earlier| earlier != *run_id)
        });
        let mut state = self.state.lock();
        state.address_checked = state.address_checked.max(connection_begun);
        if is_replaced {
            state.idle.clear();
            state.replicas = Replicas::default();
        }
    }

    /// Takes in the reply to `INFO replication`.
    fn note_replicas(&self, reply: Option<Value>) -> Result<(), StoreError> {
        let info = Info(self.address.read(reply.ok_or_else(unexpected_reply)?)?);
        info.check_role(&self.address)?;
        self.state.lock().note_replicas(&info, &self.config);
        Ok(())
    }

    /// How many replicas must confirm a write: without those that may be loading, and with them.
    fn replicas_needed(&self) -> (usize, usize) {
        let state = self.state.lock();
        let fewest = state.fewest_replicas(&self.config);
        let replicas = &state.replicas;
        (
            fewest.max(replicas.confirming()),
            fewest.max(replicas.awaited()),
        )
    }
}

impl State {
    fn note_replicas(&mut self, info: &Info, config: &RedisConfig) {
        self.replicas.note(info);
        if self.replicas.awaited() >= self.fewest_replicas(config) {
            self.replicated_offset = self.replicas.lowest_offset(info);
        }
        self.no_replicas_until = match info.connected_replicas() {
            0 => Moment::now() + NO_REPLICAS_VALID_FOR,
            _ => Moment::PAST,
        };
    }

    /// With fewer replicas than this, no write is confirmed.
    fn fewest_replicas(&self, config: &RedisConfig) -> usize {
        match config.replica_ack {
            ReplicaAck::Off => 0,
            ReplicaAck::Connected { at_least } => at_least.max(self.promotable_replicas),
        }
    }
}

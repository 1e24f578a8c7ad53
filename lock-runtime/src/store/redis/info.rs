//! What a server says of itself in `INFO`.

use std::time::Duration;

use super::config::{RedisConfig, ReplicaAck};
use super::connection::Address;
use crate::store::StoreError;

/// An append-only file under this size loads in a moment.
const SMALL_FILE: u64 = 1 << 20;

pub(super) struct Info(pub String);

/// The states of a replica that is still being sent its copy of the data, in Redis and Valkey.
const SYNCING: [&str; 6] = [
    "wait_bgsave",
    "send_bulk",
    "send_bulk_and_stream",
    "wait_rdb_channel",
    "bg_transfer",
    "rdb_transmitted",
];

/// A replica that has been sent its copy of the data, and may still be loading it.
pub(super) struct Replica {
    /// Its address, and the primary's replication id.
    pub id: String,
    /// How far it has confirmed the primary's writes. It is 0 until the first confirmation.
    pub offset: u64,
    /// How many times the clock's second has changed since the primary last heard from it.
    pub lag: u64,
}

impl Info {
    pub fn is_cluster(&self) -> bool {
        self.field("cluster_enabled") == Some("1")
    }

    /// Replicas in any state, whether or not the server lists them.
    pub fn connected_replicas(&self) -> usize {
        let counted = usize::try_from(self.number("connected_slaves")).unwrap_or(usize::MAX);
        counted.max(self.replica_lines().count())
    }

    pub fn syncing_replicas(&self) -> usize {
        let states = self
            .replica_lines()
            .filter_map(|line| attribute(line, "state"));
        states.filter(|state| SYNCING.contains(state)).count()
    }

    /// Those that are listed in Redis's own form.
    pub fn online_replicas(&self) -> impl Iterator<Item = Replica> {
        let replication_id = self.field("master_replid").unwrap_or_default();
        self.replica_lines().filter_map(move |line| {
            let (address, _) = line.split_once(",state=online,")?;
            let number = |name| attribute(line, name)?.parse().ok();
            Some(Replica {
                id: format!("{address},{replication_id}"),
                offset: number("offset")?,
                lag: number("lag").unwrap_or(u64::MAX),
            })
        })
    }

    /// A primary keeps a replication backlog from its first replica until an hour after its last.
    pub fn has_had_replicas(&self) -> bool {
        self.number("repl_backlog_active") > 0
    }

    /// The length of the primary's replication stream.
    pub fn offset(&self) -> u64 {
        self.number("master_repl_offset")
    }

    /// If the server has been a replica, how much of its primary's stream it had got.
    pub fn promoted_at(&self) -> Option<u64> {
        self.number("second_repl_offset").checked_sub(1)
    }

    /// Whether it has ever run `FLUSHALL` or `FLUSHDB`. Only `INFO all` tells.
    pub fn was_flushed(&self) -> bool {
        let flushes = self.field("cmdstat_flushall");
        flushes.or(self.field("cmdstat_flushdb")).is_some()
    }

    pub fn has_append_only_file(&self) -> bool {
        self.number("aof_enabled") > 0
    }

    /// Changes with each start.
    pub fn run_id(&self) -> &str {
        self.field("run_id").unwrap_or_default()
    }

    /// The time since 1970.
    pub fn clock(&self) -> Duration {
        Duration::from_micros(self.number("server_time_usec"))
    }

    /// Counted from the start of the clock's second in which the process began.
    pub fn uptime(&self) -> Duration {
        let seconds = self.number("uptime_in_seconds");
        Duration::new(seconds, self.clock().subsec_nanos())
    }

    /// Whether some of the uptime may have gone into loading. Redis 6 does not say, so it may have.
    pub fn may_have_loaded(&self) -> bool {
        self.field("rdb_last_load_keys_loaded") != Some("0")
            || self.number("aof_current_size") > SMALL_FILE
    }

    /// Whether the server can keep locks.
    pub fn check(&self, address: &Address, config: &RedisConfig) -> Result<(), StoreError> {
        if self.field("redis_mode").or(self.field("server_mode")) == Some("sentinel") {
            return Err(StoreError::refused(format!(
                "{address} is a Sentinel; use redis+sentinel://{address}/name"
            )));
        }
        self.check_role(address)?;
        if self.number("loading") > 0 {
            return Err(StoreError::unavailable(format!(
                "{address} is loading its data"
            )));
        }
        if self.field("connected_slaves").is_none() && config.replica_ack != ReplicaAck::Off {
            return Err(StoreError::refused(format!(
                "{address} does not say how many replicas it has (INFO lacks connected_slaves), so \
                 a failover could lose a held lock; accept the risk with replica_ack=off in the URL"
            )));
        }
        // A managed server may hide its limit, and then the policy alone decides.
        let limited = self.field("maxmemory") != Some("0");
        match self.field("maxmemory_policy") {
            Some(policy) if limited && policy != "noeviction" && !config.allows_eviction => {
                Err(StoreError::refused(format!(
                    "{address} can evict a held lock (maxmemory-policy is {policy}); set \
                     maxmemory-policy to noeviction, or accept the risk with eviction=allow in the URL"
                )))
            }
            _ => Ok(()),
        }
    }

    pub fn check_role(&self, address: &Address) -> Result<(), StoreError> {
        if self.field("role") == Some("slave") {
            return Err(StoreError::unavailable(format!(
                "{address} is a read-only replica, and locks need the primary"
            )));
        }
        Ok(())
    }

    /// What follows `slave0:`, `slave1:` and so on.
    fn replica_lines(&self) -> impl Iterator<Item = &str> {
        self.0.lines().filter_map(|line| {
            let (number, details) = line.strip_prefix("slave")?.split_once(':')?;
            number.parse::<usize>().is_ok().then_some(details)
        })
    }

    fn field(&self, name: &str) -> Option<&str> {
        let mut lines = self.0.lines();
        lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
    }

    fn number(&self, name: &str) -> u64 {
        let number = self.field(name).and_then(|value| value.parse().ok());
        number.unwrap_or(0)
    }
}

/// A value in a list such as `ip=10.0.0.2,port=6379`.
fn attribute<'a>(list: &'a str, name: &str) -> Option<&'a str> {
    let mut pairs = list.split(',');
    pairs.find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
}

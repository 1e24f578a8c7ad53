//! What a Redis URL asks for.

use std::time::Duration;

use redis::RedisConnectionInfo;

use super::connection::{Address, Connector};
use super::tls::Tls;
use crate::store::url::Topology;
use crate::store::{StoreError, StoreUrl};

pub(super) struct RedisConfig {
    pub deployment: Deployment,
    /// The URL's hosts. There is at least one.
    pub seeds: Vec<Address>,
    /// Connects to the servers that keep locks.
    pub connector: Connector,
    pub replica_ack: ReplicaAck,
    pub allows_eviction: bool,
    /// How long grants pause after a loss, and so the longest lease. `None` turns both off.
    pub recovery_pause: Option<Duration>,
}

pub(super) enum Deployment {
    Single,
    Sentinel {
        name: String,
        connector: Box<Connector>,
    },
    Cluster,
}

/// Which replicas must have a grant or a renewal before it counts.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ReplicaAck {
    Off,
    Connected { at_least: usize },
}

impl RedisConfig {
    pub fn new(mut url: StoreUrl, topology: Topology, tls: bool) -> Result<Self, StoreError> {
        let tls = Tls::from_url(&mut url, tls)?;
        let replica_ack = replica_ack(&mut url)?;
        let allows_eviction = url
            .take_parsed("eviction", "`allow` or `refuse`", either("allow", "refuse"))?
            .unwrap_or(false);
        let recovery_pause = Some(url.take_recovery_pause()?).filter(|pause| !pause.is_zero());
        let path = url.path.trim_end_matches('/').to_owned();
        let (deployment, database, default_port) = match topology {
            Topology::Single => (Deployment::Single, &*path, 6379),
            Topology::Cluster => (Deployment::Cluster, &*path, 6379),
            Topology::Sentinel => {
                let (name, database) = path.split_once('/').unwrap_or((&path, ""));
                (sentinel(&mut url, name, &tls)?, database, 26379)
            }
        };
        url.finish()?;
        let seeds = seeds(&url, topology, default_port)?;
        let login = login(url.user, url.password).set_db(database_number(database, topology)?);
        Ok(Self {
            deployment,
            seeds,
            connector: Connector { login, tls },
            replica_ack,
            allows_eviction,
            recovery_pause,
        })
    }
}

fn either(yes: &str, no: &str) -> impl FnOnce(&str) -> Option<bool> {
    move |value| (value == yes || value == no).then_some(value == yes)
}

fn replica_ack(url: &mut StoreUrl) -> Result<ReplicaAck, StoreError> {
    let count = |value: &str| value.parse::<u16>().ok().map(usize::from);
    let at_least = url.take_parsed("min_replicas", "a whole number", count)?;
    let on = url.take_parsed("replica_ack", "`on` or `off`", either("on", "off"))?;
    match (on.unwrap_or(true), at_least.unwrap_or(0)) {
        (true, at_least) => Ok(ReplicaAck::Connected { at_least }),
        (false, 0) => Ok(ReplicaAck::Off),
        (false, _) => Err(StoreError::misconfigured(
            "`min_replicas` contradicts `replica_ack=off`; remove one of them",
        )),
    }
}

fn sentinel(url: &mut StoreUrl, name: &str, tls: &Option<Tls>) -> Result<Deployment, StoreError> {
    if name.is_empty() {
        return Err(StoreError::misconfigured(
            "the URL must name the primary that Sentinel monitors: redis+sentinel://host:port/name",
        ));
    }
    let login = login(url.take("sentinel_user"), url.take("sentinel_password"));
    let tls = tls.clone();
    Ok(Deployment::Sentinel {
        name: name.to_owned(),
        connector: Box::new(Connector { login, tls }),
    })
}

fn seeds(url: &StoreUrl, topology: Topology, port: u16) -> Result<Vec<Address>, StoreError> {
    match (url.hosts.len(), topology) {
        (0, _) => Err(StoreError::misconfigured("the URL has no host")),
        (2.., Topology::Single) => Err(StoreError::misconfigured(
            "several hosts need redis+sentinel:// or redis+cluster://",
        )),
        _ => Ok(url
            .hosts
            .iter()
            .map(|host| Address::new(&host.name, host.port.unwrap_or(port)))
            .collect()),
    }
}

fn database_number(text: &str, topology: Topology) -> Result<i64, StoreError> {
    match (text.parse::<u32>(), topology) {
        _ if text.is_empty() => Ok(0),
        (Ok(1..), Topology::Cluster) => Err(StoreError::misconfigured(
            "a cluster has only database 0; remove the URL's path",
        )),
        (Ok(number), _) => Ok(number.into()),
        (Err(_), _) => Err(StoreError::misconfigured(
            "the URL's path must end in a database number, such as /0",
        )),
    }
}

fn login(user: Option<String>, password: Option<String>) -> RedisConnectionInfo {
    let login = RedisConnectionInfo::default().set_skip_set_lib_name();
    match (user, password) {
        // Without a password the client would send no AUTH, and act as the default user.
        (Some(user), password) => login
            .set_username(user)
            .set_password(password.unwrap_or_default()),
        (None, Some(password)) => login.set_password(password),
        (None, None) => login,
    }
}

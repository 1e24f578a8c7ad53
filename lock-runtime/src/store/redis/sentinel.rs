//! The primary that Sentinel names.
//!
//! The crate's Sentinel client is not used, because it takes the first Sentinel's answer and does
//! not look at that answer's epoch. The epoch matters, and so do the replicas that Sentinel sees:
//!
//! - A Sentinel that is cut off goes on naming the old primary, under the old epoch. So the client
//!   accepts a lower epoch only when every Sentinel reports one, as in a group that was set up anew.
//! - A failover promotes a replica first, and tells the old primary seconds later. Meanwhile the old
//!   primary sees only that a replica has left, and would go on granting. So its writes must reach
//!   as many replicas as Sentinel still considers healthy.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use redis::Value;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use super::connection::Address;
use super::discovery::{NodeConnections, TopologyMap};
use super::error::unexpected_reply;
use crate::store::{StoreError, StoreErrorKind};

/// How long the other Sentinels get once enough have answered. A later answer counts in the
/// next refresh.
const LATE_ANSWER_WAIT: Duration = Duration::from_millis(250);

/// A promotion cuts the Sentinels' connections for a moment, so a cut alone does not mean that a
/// replica has died. They ping it every second.
const DEAD_AFTER: Duration = Duration::from_secs(2);

type Fields = HashMap<String, String>;

struct SentinelView {
    /// Rises with each failover.
    epoch: u64,
    topology: TopologyMap,
}

/// Keeps the epoch, and the queries that are still unanswered, from one refresh to the next.
#[derive(Default)]
pub(super) struct SentinelDiscovery {
    /// The epoch of the view that was last accepted.
    epoch: Option<u64>,
    queries: JoinSet<(Address, Result<SentinelView, StoreError>)>,
    /// The Sentinels in `queries`.
    asked: HashSet<Address>,
}

impl SentinelDiscovery {
    /// Asks every Sentinel, and accepts the view of the one that knows of the latest failover.
    pub async fn discover(
        &mut self,
        connections: &Arc<NodeConnections>,
        sentinels: &[Address],
        name: &str,
    ) -> Result<TopologyMap, StoreError> {
        let mut views = HashMap::new();
        while let Some(Ok((sentinel, late))) = self.queries.try_join_next() {
            self.asked.remove(&sentinel);
            views.extend(late.ok().map(|view| (sentinel, view)));
        }
        for sentinel in sentinels {
            if self.asked.insert(sentinel.clone()) {
                let (connections, sentinel, name) =
                    (connections.clone(), sentinel.clone(), name.to_owned());
                self.queries.spawn(async move {
                    let answer = ask(&connections, &sentinel, &name).await;
                    (sentinel, answer)
                });
            }
        }
        let failure = self.collect(&mut views).await;
        let all_answered = sentinels.iter().all(|node| views.contains_key(node));
        let credible = views
            .into_values()
            .filter(|view| all_answered || self.is_current(view));
        let best = credible.max_by_key(|view| (view.epoch, view.topology.promotable_replicas));
        let best = best.ok_or_else(|| name_sentinel(failure.unwrap_or_else(unexpected_reply)))?;
        self.epoch = Some(best.epoch);
        Ok(best.topology)
    }

    /// Adds the answers that come in time, and returns a failure: a refusal rather than an outage.
    async fn collect(&mut self, views: &mut HashMap<Address, SentinelView>) -> Option<StoreError> {
        // With no epoch to go by, a single answer may be from a Sentinel that is cut off.
        let enough = self.epoch.map_or(self.asked.len() / 2 + 1, |_| 1);
        let (mut failure, mut deadline) = (None, None);
        loop {
            if views.values().filter(|view| self.is_current(view)).count() >= enough {
                deadline.get_or_insert_with(|| Instant::now() + LATE_ANSWER_WAIT);
            }
            let next = self.queries.join_next();
            let next = match deadline {
                Some(deadline) => timeout_at(deadline, next).await.ok().flatten(),
                None => next.await,
            };
            let Some(Ok((sentinel, answer))) = next else {
                return failure;
            };
            self.asked.remove(&sentinel);
            match answer {
                Ok(view) => drop(views.insert(sentinel, view)),
                Err(error) if error.kind() == StoreErrorKind::Unavailable => {
                    failure.get_or_insert(error);
                }
                Err(error) => failure = Some(error),
            }
        }
    }

    fn is_current(&self, view: &SentinelView) -> bool {
        self.epoch.is_none_or(|epoch| view.epoch >= epoch)
    }
}

fn name_sentinel(error: StoreError) -> StoreError {
    match error.kind() {
        StoreErrorKind::Refused => StoreError::refused(format!(
            "Sentinel {error} (its login is `sentinel_user` and `sentinel_password`)"
        )),
        StoreErrorKind::Unavailable => StoreError::unavailable(format!("Sentinel {error}")),
        StoreErrorKind::Misconfigured => error,
    }
}

async fn ask(
    connections: &NodeConnections,
    sentinel: &Address,
    name: &str,
) -> Result<SentinelView, StoreError> {
    let mut commands = redis::pipe();
    // The address is asked last, in case a failover ends between the replies. The new primary then
    // waits for too many replicas, which is safe. In the other order the old one waits for none.
    for query in ["MASTER", "REPLICAS", "GET-MASTER-ADDR-BY-NAME"] {
        commands.cmd("SENTINEL").arg(query).arg(name);
    }
    let replies = Value::Array(connections.ask(sentinel, &commands).await?);
    let (primary, replicas, (host, port)): (Fields, Vec<Fields>, (String, u16)) =
        sentinel.read(replies)?;
    let epoch = field(&primary, "config-epoch").parse();
    let is_primary =
        |node: &Fields| field(node, "ip") == host && field(node, "port").parse() == Ok(port);
    let promotable = replicas
        .iter()
        .filter(|node| is_healthy(node) && !is_primary(node));
    Ok(SentinelView {
        epoch: epoch.map_err(|_| unexpected_reply())?,
        topology: TopologyMap {
            promotable_replicas: promotable.count(),
            ..TopologyMap::single(sentinel.resolve(&host, port))
        },
    })
}

fn is_healthy(replica: &Fields) -> bool {
    let has_flag = |flag| field(replica, "flags").split(',').any(|set| set == flag);
    let silence = field(replica, "last-ok-ping-reply").parse().unwrap_or(0);
    let is_dead = has_flag("disconnected") && Duration::from_millis(silence) > DEAD_AFTER;
    field(replica, "master-link-status") == "ok" && !has_flag("s_down") && !is_dead
}

fn field<'a>(fields: &'a Fields, name: &str) -> &'a str {
    fields.get(name).map_or("", String::as_str)
}

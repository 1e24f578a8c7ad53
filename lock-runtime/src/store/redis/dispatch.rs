//! Takes tasks to their servers, in as few script calls as Redis allows.
//!
//! A call that is redirected goes to the server named. One that Redis rejects is sent again task by
//! task, so that a forbidden key, a full memory or a slot in migration fails only what it must.

use std::sync::Arc;

use futures_util::future::join_all;
use redis::{RedisError, ServerError, ServerErrorKind, Value};

use super::dial::Address;
use super::error::{explain, unexpected_reply};
use super::names;
use super::router::Router;
use super::script::{self, Outcome, Task};
use super::server::{Server, Written};
use crate::store::StoreError;

/// Enough for a stale map, a migration, a split and a lost script, all in one batch.
const ROUNDS: usize = 6;

type Settled = Result<Outcome, StoreError>;

/// One script call.
struct Call {
    server: Arc<Server>,
    /// `None` outside a cluster.
    slot: Option<u16>,
    /// Whether the server is still importing the slot.
    asking: bool,
    /// Places in the batch.
    chosen: Vec<usize>,
}

/// What became of a call.
enum Verdict {
    Settled(Vec<Settled>),
    Redirected {
        to: Address,
        asking: bool,
    },
    Rejected(StoreError),
    /// The server has lost the script, which a new connection loads.
    Again,
}

/// Returns what became of each task, in the order given.
pub(super) async fn run(router: &Router, tasks: &[Task<'_>]) -> Vec<Settled> {
    let mut settled = vec![None; tasks.len()];
    let mut calls = plan(router, tasks);
    for _ in 0..ROUNDS {
        if calls.is_empty() {
            break;
        }
        calls.sort_by_key(|call| Arc::as_ptr(&call.server));
        let by_server = calls.chunk_by(|a, b| Arc::ptr_eq(&a.server, &b.server));
        let verdicts = join_all(by_server.map(|calls| send(router, calls, tasks))).await;
        let sent = std::mem::take(&mut calls);
        for (call, verdict) in sent.into_iter().zip(verdicts.into_iter().flatten()) {
            match verdict {
                Verdict::Settled(results) => {
                    for (&task, result) in call.chosen.iter().zip(results) {
                        settled[task] = Some(result);
                    }
                }
                Verdict::Redirected { to, asking } => calls.push(Call {
                    server: router.server(&to),
                    asking,
                    ..call
                }),
                Verdict::Rejected(error) => match call.chosen[..] {
                    [task] => settled[task] = Some(Err(error)),
                    _ => calls.extend(call.split()),
                },
                Verdict::Again => calls.push(call),
            }
        }
    }
    let unsettled = || {
        Err(StoreError::unavailable(
            "Redis kept redirecting the request",
        ))
    };
    let results = settled.into_iter();
    results
        .map(|result| result.unwrap_or_else(unsettled))
        .collect()
}

/// One call for each slot, or one for all outside a cluster.
///
/// A script that left its keys undeclared could span a node's slots, and would be cheaper. But it
/// is replicated as a transaction across slots, which some tools that move slots cannot follow.
fn plan(router: &Router, tasks: &[Task]) -> Vec<Call> {
    let routes = router.routes();
    let slot = |task: &Task| routes.is_cluster().then(|| names::slot(&task.name));
    let mut order: Vec<_> = (0..tasks.len())
        .map(|place| (slot(&tasks[place]), tasks[place].rank(), place))
        .collect();
    order.sort_unstable();
    order
        .chunk_by(|a, b| a.0 == b.0)
        .map(|group| Call {
            server: routes.primary(group[0].0).clone(),
            slot: group[0].0,
            asking: false,
            chosen: group.iter().map(|&(.., place)| place).collect(),
        })
        .collect()
}

/// Sends calls that share a server in one pipeline, and returns a verdict for each.
async fn send(router: &Router, calls: &[Call], tasks: &[Task<'_>]) -> Vec<Verdict> {
    try_send(router, calls, tasks)
        .await
        .unwrap_or_else(|error| {
            router.doubt();
            let fail = |call: &Call| Verdict::Settled(vec![Err(error.clone()); call.chosen.len()]);
            calls.iter().map(fail).collect()
        })
}

async fn try_send(
    router: &Router,
    calls: &[Call],
    tasks: &[Task<'_>],
) -> Result<Vec<Verdict>, StoreError> {
    let server = &calls[0].server;
    let mut connection = server.connection().await?;
    let in_grace = !server.grace_left().is_zero();
    let held_back = |call: &Call| in_grace && call.any(tasks, script::Action::acquires);

    let mut commands = redis::Pipeline::with_capacity(calls.len() + 2);
    let mut must_last = false;
    for call in calls.iter().filter(|call| !held_back(call)) {
        if call.asking {
            commands.cmd("ASKING");
        }
        let acquires = call.any(tasks, script::Action::acquires);
        let counter = acquires.then(|| router.counters.name(call.slot));
        commands.add_command(script::command(tasks, &call.chosen, counter.as_deref()));
        must_last |= call.any(tasks, script::Action::must_last);
    }
    let Written { replies, confirmed } = connection.write(commands, must_last).await?;
    if confirmed.is_err() || replies.iter().any(|reply| server_error(reply).is_some()) {
        router.doubt();
    }
    if !replies
        .iter()
        .filter_map(server_error)
        .any(spoils_connection)
    {
        connection.put_back();
    }

    let mut replies = replies.iter();
    let verdict = |call: &Call| {
        if held_back(call) {
            return Ok(Verdict::Rejected(StoreError::unavailable(format!(
                "{} has only just started, and earlier holders may not know it yet",
                server.address
            ))));
        }
        let reply = replies.nth(call.asking.into());
        call.judge(reply.ok_or_else(unexpected_reply)?, &confirmed, tasks)
    };
    calls.iter().map(verdict).collect()
}

fn server_error(reply: &Value) -> Option<&ServerError> {
    match reply {
        Value::ServerError(error) => Some(error),
        _ => None,
    }
}

/// A new connection logs in and loads the script, and its host name may lead to a new primary.
fn spoils_connection(error: &ServerError) -> bool {
    matches!(error.code(), "NOSCRIPT" | "NOAUTH" | "READONLY")
}

impl Call {
    fn any(&self, tasks: &[Task], test: impl Fn(&script::Action) -> bool) -> bool {
        self.chosen.iter().any(|&task| test(&tasks[task].action))
    }

    fn split(&self) -> impl Iterator<Item = Call> {
        self.chosen.iter().map(|&task| Call {
            server: self.server.clone(),
            chosen: vec![task],
            ..*self
        })
    }

    fn judge(
        &self,
        reply: &Value,
        confirmed: &Result<(), StoreError>,
        tasks: &[Task],
    ) -> Result<Verdict, StoreError> {
        if let Some(error) = server_error(reply) {
            return Ok(self.judge_error(error));
        }
        let outcomes = script::outcomes(reply, self.chosen.len(), self.server.wakeup());
        let outcomes = outcomes.ok_or_else(unexpected_reply)?.into_iter();
        let settle = |(outcome, &task): (Outcome, &usize)| match (&outcome, confirmed) {
            (Outcome::Done { .. } | Outcome::Revoked(1..), Err(error))
                if tasks[task].action.must_last() =>
            {
                Err(error.clone())
            }
            _ => Ok(outcome),
        };
        Ok(Verdict::Settled(
            outcomes.zip(&self.chosen).map(settle).collect(),
        ))
    }

    fn judge_error(&self, error: &ServerError) -> Verdict {
        let address = &self.server.address;
        let (kind, error) = (error.kind(), RedisError::from(error.clone()));
        let target = error.redirect_node().and_then(|(target, _)| {
            let (host, port) = target.rsplit_once(':')?;
            Some(address.resolve(host, port.parse().ok()?))
        });
        match (kind, target) {
            (Some(ServerErrorKind::NoScript), _) => Verdict::Again,
            (_, Some(to)) => Verdict::Redirected {
                to,
                asking: kind == Some(ServerErrorKind::Ask),
            },
            (_, None) => Verdict::Rejected(explain(address, &error)),
        }
    }
}

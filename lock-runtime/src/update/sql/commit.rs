//! A `COMMIT` that outlives its caller.
//!
//! The locks around an update must not be released while its commit may still take effect, or the
//! next holder would read what came before it. So the commit keeps their holds. If its caller is
//! cancelled, a task finishes the commit, and the I/O thread keeps the holds until the answer comes.
//! If none comes, their leases are left to run out.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::runtime::Handle;
use tokio::time::{sleep, timeout};

use super::SqlDatabase;
use super::database::Class;
use super::link::Link;
use crate::call::{KeptHolds, commit_refused, is_any_lost, keep_holds};
use crate::engine::IoThread;
use crate::update::UpdateError;
use crate::update::attempt::Abort;
use crate::update::hooks::{DueHooks, Hooks};
use crate::update::nesting::Enclosing;
use crate::update::queue::Turn;

/// Without a limit, a dead link would keep a renewed lock for ever.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(30);

/// The answer is still worth a short wait when the lock has gone.
const GRACE_AFTER_LOSS: Duration = Duration::from_secs(1);

struct InFlight {
    /// `None` once the caller has the answer.
    pending: Option<(BoxFuture<'static, CommitAnswer>, KeptHolds)>,
    turns: Vec<Arc<Turn>>,
    runtime: Handle,
    io: IoThread,
}

enum CommitAnswer {
    Committed(DueHooks),
    Refused(sqlx::Error),
    /// The server may still be committing.
    Missing(String),
}

impl CommitAnswer {
    fn let_go(&self, holds: KeptHolds) {
        match self {
            Self::Committed(_) | Self::Refused(_) => holds.settle(),
            Self::Missing(_) => drop(holds),
        }
    }
}

pub(super) async fn commit<DB: SqlDatabase>(
    mut link: Link<DB>,
    stacked: usize,
    hooks: Hooks,
) -> Result<DueHooks, Abort> {
    // The body's last step may have outlasted the lease, and the next holder may have read since.
    if is_any_lost() {
        drop(link);
        commit_refused(stacked).await;
        let reason = "the lock's lease ended before the commit";
        return Err(Abort::Conflict(reason.to_owned()));
    }

    let io = IoThread::get().map_err(|error| Abort::Final(UpdateError::database(error)))?;
    let answer = Box::pin(async move {
        match link.commit().await {
            Ok(()) => CommitAnswer::Committed(hooks.committed()),
            Err(error) if is_refusal::<DB>(&error) => match link.abandon().await {
                Ok(()) => CommitAnswer::Refused(error),
                Err(reason) => CommitAnswer::Missing(reason),
            },
            Err(error) => CommitAnswer::Missing(error.to_string()),
        }
    });
    let mut in_flight = InFlight {
        pending: None,
        turns: Enclosing::current().turns(),
        runtime: Handle::current(),
        io,
    };
    let (answer, holds) = in_flight.pending.insert((answer, keep_holds(stacked)));
    let answer = tokio::select! {
        biased;
        answer = in_time(answer) => answer,
        () = async { holds.lost().await; sleep(GRACE_AFTER_LOSS).await } => {
            CommitAnswer::Missing("the lock's lease ended before the answer came".to_owned())
        }
    };
    if let Some((_, holds)) = in_flight.pending.take() {
        answer.let_go(holds);
    }

    match answer {
        CommitAnswer::Committed(hooks) => Ok(hooks),
        CommitAnswer::Refused(error) => {
            if Class::of::<DB>(&error) == Class::Conflict {
                commit_refused(stacked).await;
            }
            Err(Abort::from_driver::<DB>(error))
        }
        CommitAnswer::Missing(reason) => Err(Abort::Final(UpdateError::CommitUnknown { reason })),
    }
}

async fn in_time(answer: impl Future<Output = CommitAnswer>) -> CommitAnswer {
    let silence = |_| CommitAnswer::Missing(format!("no answer came within {COMMIT_TIMEOUT:?}"));
    timeout(COMMIT_TIMEOUT, answer)
        .await
        .unwrap_or_else(silence)
}

fn is_refusal<DB: SqlDatabase>(error: &sqlx::Error) -> bool {
    error.as_database_error().is_some_and(DB::proves_rollback)
}

impl Drop for InFlight {
    fn drop(&mut self) {
        let Some((answer, holds)) = self.pending.take() else {
            return;
        };
        // sqlx logs, so it must not run on the I/O thread. The time limit does run there, because
        // the caller's runtime may never be driven again.
        let mut task = self.runtime.spawn(answer);
        let turns = std::mem::take(&mut self.turns);
        self.io.detach(async move {
            let stopped = |error: tokio::task::JoinError| CommitAnswer::Missing(error.to_string());
            let answer = in_time(async { (&mut task).await.unwrap_or_else(stopped) }).await;
            task.abort();
            answer.let_go(holds);
            drop(turns);
            let committed = matches!(answer, CommitAnswer::Committed(_));
            crate::log::defer(move || {
                tracing::debug!(committed, "the commit of a cancelled update ended");
            });
        });
    }
}

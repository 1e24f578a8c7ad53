//! A `COMMIT` that outlives its caller.
//!
//! The locks around an update must not be released while its commit may still take effect, or the
//! next holder would read what came before it. So the commit carries the holds, and if its caller
//! is cancelled, it moves to our own thread with them. Until then it costs no task.

use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::{sleep, timeout};

use super::SqlDatabase;
use super::database::Class;
use super::link::Link;
use crate::lock::{KeptHolds, commit_refused, keep_holds};
use crate::reactor;
use crate::update::UpdateError;
use crate::update::attempt::Failure;

/// Without a limit, a dead link would keep a renewed lock for ever.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(30);

/// The answer is still worth a short wait when the lock has gone.
const GRACE_AFTER_LOSS: Duration = Duration::from_secs(1);

/// When the link breaks, the server may still be committing, and no answer will say when it ends.
const SETTLING: Duration = Duration::from_secs(2);

struct InFlight(Option<(BoxFuture<'static, sqlx::Result<()>>, KeptHolds)>);

pub(super) async fn commit<DB: SqlDatabase>(
    mut link: Link<DB>,
    stacked: usize,
) -> Result<(), Failure> {
    let holds = keep_holds(stacked);
    // The body's last step may have outlasted the lease, and the next holder may have read since.
    if holds.lost().now_or_never().is_some() {
        drop((link, holds));
        commit_refused(stacked).await;
        let reason = "the lock's lease ended before the commit";
        return Err(Failure::Conflict(reason.to_owned()));
    }

    let answer = Box::pin(async move {
        let answer = link.commit().await;
        match &answer {
            Ok(()) => {}
            Err(error) if is_refusal::<DB>(error) => link.abandon().await,
            Err(_) => {
                drop(link);
                reactor::sleep(SETTLING).await;
            }
        }
        answer
    });
    let mut in_flight = InFlight(None);
    let (answer, holds) = in_flight.0.insert((answer, holds));
    let answer = tokio::select! {
        biased;
        answer = timeout(COMMIT_TIMEOUT, answer) => {
            answer.map_err(|_| format!("no answer came within {COMMIT_TIMEOUT:?}"))
        }
        () = async { holds.lost().await; sleep(GRACE_AFTER_LOSS).await } => {
            Err("the lock's lease ended before the answer came".to_owned())
        }
    };
    in_flight.0 = None;

    let reason = match answer {
        Ok(Ok(())) => return Ok(()),
        Ok(Err(error)) if is_refusal::<DB>(&error) => {
            if Class::of::<DB>(&error) == Class::Conflict {
                commit_refused(stacked).await;
            }
            return Err(Failure::from_driver::<DB>(error));
        }
        Ok(Err(error)) => error.to_string(),
        Err(silence) => silence,
    };
    Err(Failure::Final(UpdateError::CommitUnknown { reason }))
}

fn is_refusal<DB: SqlDatabase>(error: &sqlx::Error) -> bool {
    error.as_database_error().is_some_and(DB::proves_rollback)
}

impl Drop for InFlight {
    fn drop(&mut self) {
        if let Some((answer, holds)) = self.0.take() {
            reactor::handle().spawn(async move {
                let answer = timeout(COMMIT_TIMEOUT, answer).await;
                tracing::debug!(?answer, "the commit of a cancelled update ended");
                drop(holds);
            });
        }
    }
}

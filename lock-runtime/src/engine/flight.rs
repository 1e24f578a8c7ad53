//! A batch on its way to the store and back.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use crate::clock::Moment;
use crate::store::{Answer, Operation, Request, STORE_TIMEOUT, Store, StoreError};

const STALL: Duration = Duration::from_millis(200);

pub(super) struct Flight {
    pub batch: Arc<[Request]>,
    sent: Moment,
    pub stalled: bool,
    answers: BoxFuture<'static, Result<Vec<Answer>, StoreError>>,
}

/// What became of a batch.
pub(super) enum Progress {
    Answered {
        batch: Arc<[Request]>,
        /// One for each request.
        answers: Vec<Answer>,
        sent: Moment,
    },
    Stalled(Arc<[Request]>),
}

impl Flight {
    pub fn new(store: &Arc<dyn Store>, batch: Arc<[Request]>, sent: Moment) -> Self {
        let (store, requests) = (Arc::clone(store), Arc::clone(&batch));
        // A store that others wrote must not take the watchdog down with it.
        let answers = AssertUnwindSafe(async move { store.execute(&requests).await })
            .catch_unwind()
            .map(|caught| caught.unwrap_or_else(|_| Err(StoreError::refused("the store panicked"))))
            .boxed();
        Self {
            batch,
            sent,
            stalled: false,
            answers,
        }
    }

    pub fn only_renews(&self) -> bool {
        self.batch.last().is_some_and(is_renewal)
    }

    pub fn due(&self) -> Moment {
        self.sent + if self.stalled { STORE_TIMEOUT } else { STALL }
    }

    pub fn poll(&mut self, now: Moment, cx: &mut Context<'_>) -> Poll<Progress> {
        let answers = match self.answers.poll_unpin(cx) {
            Poll::Ready(Ok(answers)) if answers.len() != self.batch.len() => Err(
                StoreError::refused("the store did not answer each request once"),
            ),
            Poll::Ready(answers) => answers,
            Poll::Pending if self.due() > now => return Poll::Pending,
            Poll::Pending if self.stalled => Err(StoreError::timed_out(STORE_TIMEOUT)),
            Poll::Pending => {
                self.stalled = true;
                return Poll::Ready(Progress::Stalled(Arc::clone(&self.batch)));
            }
        };
        Poll::Ready(Progress::Answered {
            batch: Arc::clone(&self.batch),
            answers: answers.unwrap_or_else(|error| vec![Err(error); self.batch.len()]),
            sent: self.sent,
        })
    }
}

pub(super) fn is_renewal(request: &Request) -> bool {
    matches!(request.operation, Operation::Renew { .. })
}

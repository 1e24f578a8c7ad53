//! The spans and metrics of guarded calls. No metric's label holds a key: keys are without number.

use std::panic::Location;
use std::sync::Arc;

use tracing::Span;
use tracing::level_filters::LevelFilter;
use tracing::span::EnteredSpan;

use crate::LockError;

/// Where a call comes from.
#[derive(Clone, Copy, Debug)]
pub struct Site {
    /// The guarded function's path, or the source file of a call by hand.
    pub function: &'static str,
    /// The key as written in the attribute. Empty for a call by hand.
    pub template: &'static str,
}

/// A [`Site`] in half the room, since each held lock keeps one.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Origin {
    Attribute(&'static Site),
    ByHand(&'static Location<'static>),
}

impl Origin {
    #[inline]
    pub fn site(self) -> Site {
        match self {
            Self::Attribute(site) => *site,
            Self::ByHand(location) => Site {
                function: location.file(),
                template: "",
            },
        }
    }
}

#[derive(Clone, Copy)]
enum Phase {
    Wait,
    Hold,
}

/// Watches one phase of one call, until it is dropped.
pub(crate) struct Watch {
    span: Option<Span>,
    #[cfg(feature = "metrics")]
    timer: timer::Timer,
}

impl Watch {
    #[inline]
    pub fn wait(site: Site, backend: &Arc<str>, key: &str) -> Self {
        let span = || tracing::debug_span!("lock.wait", site.function, backend = &**backend, key);
        Self::new(Phase::Wait, span, site, backend)
    }

    #[inline]
    pub fn hold<'a>(site: Site, backend: &Arc<str>, lease: impl Fn() -> (&'a str, i64)) -> Self {
        let span = || {
            tracing::debug_span!(
                "lock.hold",
                site.function,
                backend = &**backend,
                key = lease().0,
                token = lease().1
            )
        };
        Self::new(Phase::Hold, span, site, backend)
    }

    #[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
    #[inline]
    fn new(phase: Phase, span: impl FnOnce() -> Span, site: Site, backend: &Arc<str>) -> Self {
        Self {
            // With tracing's `log` feature, which sqlx turns on, even a disabled span costs.
            span: (LevelFilter::current() >= LevelFilter::DEBUG).then(span),
            #[cfg(feature = "metrics")]
            timer: timer::Timer::start(phase, site, backend),
        }
    }

    #[inline]
    pub fn enter(&self) -> Option<EnteredSpan> {
        self.span.clone().map(Span::entered)
    }

    /// Ends the phase with this outcome, and passes it on.
    pub fn end<T>(mut self, outcome: Result<T, LockError>) -> Result<T, LockError> {
        self.conclude(outcome.as_ref().err());
        outcome
    }

    /// Says how the phase ended. One that is dropped without this counts as cancelled.
    #[inline]
    pub fn conclude(&mut self, error: Option<&LockError>) {
        let outcome = match error {
            None => "ok",
            Some(LockError::Busy { .. }) => "busy",
            Some(LockError::Lost { .. }) => "lost",
            Some(_) => "error",
        };
        if let Some(span) = &self.span {
            tracing::debug!(parent: span, outcome, "ended");
        }
        #[cfg(feature = "metrics")]
        self.timer.conclude(outcome);
    }
}

/// Reports a lease that ended while its hold went on.
pub(crate) fn loss(site: Site, backend: &Arc<str>, key: &str, cause: &'static str) {
    let (backend, key) = (Arc::clone(backend), key.to_owned());
    crate::log::defer(move || {
        tracing::warn!(site.function, backend = &*backend, key, cause, "lease lost");
        #[cfg(feature = "metrics")]
        metrics::counter!("lock_lost_total", timer::labels(site, &backend)).increment(1);
    });
}

#[cfg(feature = "metrics")]
mod timer {
    use std::sync::Arc;
    use std::time::Instant;

    use metrics::Label;

    use super::{Phase, Site};

    pub(super) struct Timer {
        phase: Phase,
        labels: Vec<Label>,
        outcome: &'static str,
        started: Instant,
    }

    impl Timer {
        pub fn start(phase: Phase, site: Site, backend: &Arc<str>) -> Self {
            Self {
                phase,
                labels: labels(site, backend),
                outcome: "cancelled",
                started: Instant::now(),
            }
        }

        pub fn conclude(&mut self, outcome: &'static str) {
            self.outcome = outcome;
        }
    }

    impl Drop for Timer {
        fn drop(&mut self) {
            let name = match self.phase {
                Phase::Wait => "lock_wait_seconds",
                Phase::Hold => "lock_hold_seconds",
            };
            let mut labels = std::mem::take(&mut self.labels);
            labels.push(Label::new("outcome", self.outcome));
            metrics::histogram!(name, labels).record(self.started.elapsed());
        }
    }

    pub(super) fn labels(site: Site, backend: &Arc<str>) -> Vec<Label> {
        let mut labels = Vec::with_capacity(4);
        labels.extend([
            Label::new("function", site.function),
            Label::new("backend", Arc::clone(backend)),
            Label::new("template", site.template),
        ]);
        labels
    }
}

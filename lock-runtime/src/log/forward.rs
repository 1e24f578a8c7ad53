//! Sends the events of other crates (a store's client library, or a user's own store) from the
//! I/O thread to the log thread.

use std::cell::OnceCell;
use std::fmt::{Debug, Write};

use tracing::dispatcher::{self, DefaultGuard, Dispatch};
use tracing::field::{Field, Value, display};
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::Interest;
use tracing::{Event, Metadata, Subscriber};

/// Stands in for the application's subscriber on the calling thread, from now on.
///
/// It waits until there is one: `tracing` stops feeding a `log` logger once any has been set.
pub(crate) fn forward_this_thread() {
    thread_local! {
        static FORWARDING: OnceCell<DefaultGuard> = const { OnceCell::new() };
    }
    if dispatcher::has_been_set() {
        FORWARDING.with(|guard| {
            guard.get_or_init(|| dispatcher::set_default(&Dispatch::new(Forwarder)));
        });
    }
}

struct Forwarder;

/// It asks for nothing itself, and so sees only what the application's subscriber wants.
impl Subscriber for Forwarder {
    fn register_callsite(&self, _: &'static Metadata<'static>) -> Interest {
        Interest::never()
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::OFF)
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event()
    }

    /// The fields are borrowed, so they travel as one text, in the event's first field.
    fn event(&self, event: &Event<'_>) {
        let (metadata, mut text) = (event.metadata(), String::new());
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ = match text.is_empty() {
                true => write!(text, "{value:?}"),
                false => write!(text, " {field}={value:?}"),
            };
        });
        super::defer(move || {
            if let Some(first) = metadata.fields().iter().next()
                && dispatcher::get_default(|subscriber| subscriber.enabled(metadata))
            {
                let values = [(&first, Some(&display(&text) as &dyn Value))];
                Event::dispatch(metadata, &metadata.fields().value_set(&values));
            }
        });
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(u64::MAX)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}

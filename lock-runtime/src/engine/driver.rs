//! The task that connects a table to its store and to the clock. It is the watchdog too.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc::UnboundedReceiver;

use super::batcher::Batcher;
use super::flight::Progress;
use super::shared::Shared;
use super::table::Table;
use super::vigil::{Vigil, stay_awake};
use crate::clock::Moment;
use crate::store::Signal;

const IDLE_SLEEP: Duration = Duration::from_secs(3600);

enum Event {
    Progress(Progress),
    Signal(Signal),
    /// A timer may be due, or a caller has left requests.
    Look,
}

/// Runs until the backend is dropped and its last release is over.
pub(super) async fn drive(shared: Arc<Shared>, mut signals: UnboundedReceiver<Signal>) {
    let mut batcher = Batcher::new(Arc::clone(&shared.store));
    let mut requests = Vec::new();
    let mut alarm = Moment::PAST;
    let mut sleep = pin!(tokio::time::sleep(Duration::ZERO));
    let (mut vigil, mut awake_until) = (Vigil::default(), None);
    loop {
        let event = tokio::select! {
            biased;
            progress = poll_fn(|cx| batcher.poll(cx)) => Event::Progress(progress),
            Some(signal) = signals.recv() => Event::Signal(signal),
            () = shared.work.notified() => Event::Look,
            () = &mut sleep => Event::Look,
            () = stay_awake(awake_until) => Event::Look,
        };
        let Some(due) = shared.drive(&mut requests, |table| apply(event, table)) else {
            return;
        };
        let now = Moment::now();
        requests
            .drain(..)
            .for_each(|request| batcher.push(request, now));
        batcher.send(now);
        let polls_until = vigil.turn_to(batcher.awaited(), now);
        awake_until = batcher.waits_until(now).or(polls_until);
        let due = due.min(batcher.due()).min(now + IDLE_SLEEP);
        // Setting a timer can cost a system call, so an early one is left to fire.
        if due < alarm || sleep.is_elapsed() {
            alarm = due;
            sleep.as_mut().reset(due.instant().into());
        }
        // Other backends and the connections share this thread.
        tokio::task::coop::consume_budget().await;
    }
}

fn apply(event: Event, table: &mut Table) {
    match event {
        Event::Progress(Progress::Answered {
            batch,
            answers,
            sent,
        }) => {
            for (request, answer) in batch.iter().zip(answers) {
                table.answered(request, answer, sent);
            }
        }
        Event::Progress(Progress::Stalled(batch)) => {
            batch.iter().for_each(|request| table.stalled(request));
        }
        Event::Signal(Signal::Wake(key)) => table.wake(&key),
        Event::Signal(Signal::Reconnected) => table.reconnected(),
        Event::Look => {}
    }
    table.tick();
}

//! Tables, a model store, the messages between them, and the checks.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;

use crate::clock::Moment;
use crate::engine::effects::Effects;
use crate::engine::table::Table;
use crate::engine::{Claim, Ending, Intent, Terms};
use crate::observe::Origin;
use crate::store::{
    Answer, ClientId, Mode, Owner, Queue, Reply, Request, STORE_TIMEOUT, StoreError, StoreToken,
};

pub const CLIENTS: usize = 3;
pub const KEYS: [&str; 2] = ["a", "b"];

#[derive(Clone, Copy, Debug)]
pub enum Delivery {
    Intact,
    /// The client gets an error in place of an answer.
    Lost,
    /// The client gets an error, and the request still arrives later.
    Overtaken,
    /// The batcher reports it as stalled.
    Stalled,
}

struct Message {
    request: Request,
    sent: Moment,
    stage: Stage,
}

enum Stage {
    Outbound,
    /// Nobody waits for the answer.
    Stray,
    Inbound(Answer),
}

struct Caller {
    client: usize,
    claim: Arc<Claim>,
    seen_holding: bool,
}

pub struct World {
    now: Moment,
    tables: Vec<Table>,
    queues: [Queue<()>; KEYS.len()],
    draws: i64,
    last_tokens: [i64; KEYS.len()],
    messages: Vec<Message>,
    /// In order of arrival.
    callers: Vec<Caller>,
    releasing: Vec<(Arc<Claim>, Moment)>,
}

impl World {
    pub fn new() -> Self {
        let table = |client| {
            let owner = Owner {
                client: ClientId(client),
                serial: 0,
            };
            Table::new(Effects::new("model".into(), owner, None))
        };
        Self {
            now: Moment(1),
            tables: (0..).take(CLIENTS).map(table).collect(),
            queues: Default::default(),
            draws: 0,
            last_tokens: [0; KEYS.len()],
            messages: Vec::new(),
            callers: Vec::new(),
            releasing: Vec::new(),
        }
    }

    pub fn enter(&mut self, client: usize, key: usize, terms: Terms, wait: Duration) {
        let intent = Intent {
            terms,
            origin: Origin::ByHand(std::panic::Location::caller()),
            deadline: self.now + wait,
            stoppable: true,
            nested: false,
        };
        let claim = Claim::new("", KEYS[key], intent);
        self.callers.push(Caller {
            client,
            claim: Arc::clone(&claim),
            seen_holding: false,
        });
        self.step(client, |table| table.enter(&claim));
    }

    pub fn end(&mut self, choice: usize, ending: Ending) {
        if let Some(place) = choice.checked_rem(self.callers.len()) {
            let Caller { client, claim, .. } = self.callers.remove(place);
            self.releasing.push((Arc::clone(&claim), self.now));
            self.step(client, |table| table.end(&claim, ending));
            assert_eq!(claim.held_until(self.now), None);
        }
    }

    pub fn reconnect(&mut self, client: usize) {
        self.step(client, Table::reconnected);
    }

    pub fn pass(&mut self, time: Duration) {
        self.now = self.now + time;
        for client in 0..CLIENTS {
            self.tables[client].effects.now = self.now;
            self.tables[client].tick();
            assert!(
                self.tables[client].due() > self.now,
                "the driver would spin"
            );
        }
        (0..CLIENTS).for_each(|client| self.step(client, |_| ()));
    }

    pub fn deliver(&mut self, choice: usize, delivery: Delivery) {
        let Some(place) = choice.checked_rem(self.messages.len()) else {
            return;
        };
        let Message {
            request,
            sent,
            stage,
        } = self.messages.remove(place);
        let client = client_of(request.owner);
        let broken = || Err(StoreError::unavailable("broken"));
        let (answer, next) = match (stage, delivery) {
            (Stage::Stray, _) => {
                self.execute(&request).unwrap();
                (None, None)
            }
            (Stage::Outbound, Delivery::Intact) => {
                (None, Some(Stage::Inbound(self.execute(&request))))
            }
            (Stage::Inbound(answer), Delivery::Intact) => (Some(answer), None),
            (Stage::Outbound, Delivery::Overtaken) => (Some(broken()), Some(Stage::Stray)),
            (_, Delivery::Lost | Delivery::Overtaken) => (Some(broken()), None),
            (stage, Delivery::Stalled) => {
                self.step(client, |table| table.stalled(&request));
                (None, Some(stage))
            }
        };
        if let Some(answer) = answer {
            self.step(client, |table| table.answered(&request, answer, sent));
        }
        self.messages.extend(next.map(|stage| Message {
            request,
            sent,
            stage,
        }));
    }

    /// With the faults over and bodies that return at once, every caller gets its verdict.
    pub fn serve_everyone(&mut self) {
        for _ in 0..5000 {
            if let Some(served) = self
                .callers
                .iter()
                .position(|c| c.claim.verdict().is_some())
            {
                self.end(served, Ending::Returned);
            } else if !self.messages.is_empty() {
                self.deliver(0, Delivery::Intact);
            } else if let Some(due) = self.tables.iter().map(Table::due).min()
                && due < Moment::NEVER
            {
                self.pass(due - self.now);
            } else {
                assert!(self.callers.is_empty(), "a caller was forgotten");
                assert!(self.releasing.is_empty(), "a release was never reported");
                return assert!(self.tables.iter().all(Table::is_empty));
            }
        }
        panic!("the tables did not come to rest");
    }

    pub fn entries_in_store(&self) -> usize {
        let entries = self.queues.iter().flat_map(Queue::entries);
        entries
            .filter(|entry| Moment::PAST + entry.expires > self.now)
            .count()
    }

    fn execute(&mut self, request: &Request) -> Answer {
        self.draws += 1;
        let token = StoreToken::new(self.draws)?;
        let queue = &mut self.queues[key_index(&request.key)];
        let reply = queue.apply(
            request.owner,
            &request.operation,
            self.now - Moment::PAST,
            token,
            |_| (),
        );
        if reply == Reply::Released {
            for owner in queue.admitted_waiters().collect::<Vec<_>>() {
                self.step(client_of(owner), |table| table.wake(&request.key));
            }
        }
        Ok(reply)
    }

    fn step(&mut self, client: usize, event: impl FnOnce(&mut Table)) {
        let table = &mut self.tables[client];
        table.effects.now = self.now;
        let decided = |caller: &Caller| caller.claim.verdict().is_some();
        let waits = |caller: &Caller| caller.claim.watch(Claim::verdict).now_or_never().is_none();
        let before: Vec<_> = self.callers.iter().map(|caller| !waits(caller)).collect();
        event(table);
        let woken = std::mem::take(&mut table.effects.changed);
        for (caller, before) in self.callers.iter().zip(before) {
            let is_woken = woken.iter().any(|claim| Arc::ptr_eq(claim, &caller.claim));
            assert!(
                before == decided(caller) || is_woken,
                "a verdict without a wake-up"
            );
        }
        let sent = self.now;
        let requests = table.effects.requests.drain(..);
        self.messages.extend(requests.map(|request| Message {
            request,
            sent,
            stage: Stage::Outbound,
        }));
        self.check_deadlines();
        (0..KEYS.len()).for_each(|key| self.check_holders(key));
    }

    fn check_deadlines(&mut self) {
        for claim in self.callers.iter().map(|caller| &caller.claim) {
            assert!(claim.verdict().is_some() || self.now < claim.intent.deadline + STORE_TIMEOUT);
        }
        self.releasing
            .retain(|(claim, _)| claim.released().is_none());
        assert!(
            self.releasing
                .iter()
                .all(|&(_, since)| self.now < since + STORE_TIMEOUT)
        );
    }

    fn check_holders(&mut self, key: usize) {
        let mut modes = Vec::new();
        let mut waiting = [false; CLIENTS];
        for caller in self
            .callers
            .iter_mut()
            .filter(|c| *c.claim.key == *KEYS[key])
        {
            let (Some(Ok(token)), Some(_)) =
                (caller.claim.verdict(), caller.claim.held_until(self.now))
            else {
                waiting[caller.client] |= caller.claim.verdict().is_none();
                continue;
            };
            assert!(!waiting[caller.client], "a caller overtook an earlier one");
            let mode = caller.claim.intent.terms.mode;
            assert!(
                mode.admits(modes.iter().copied()),
                "{mode} holds beside {modes:?}"
            );
            modes.push(mode);
            if !std::mem::replace(&mut caller.seen_holding, true) {
                assert!(mode != Mode::Exclusive || token > self.last_tokens[key]);
                self.last_tokens[key] = self.last_tokens[key].max(token);
            }
        }
    }
}

fn client_of(owner: Owner) -> usize {
    owner.client.0.try_into().unwrap()
}

fn key_index(key: &str) -> usize {
    KEYS.iter().position(|known| *known == key).unwrap()
}

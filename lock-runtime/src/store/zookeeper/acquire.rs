//! Acquiring, for a batch at a time: join the queues, read them, and grant to those they admit.

use futures_util::future::join_all;
use zookeeper_client::{self as zk, CreateMode, MultiWriteError, MultiWriteResult};

use super::connection::ZkConnection;
use super::entry::{Node, NodeEntry};
use super::minimum_hold::{self, Sweeper};
use super::names::{self, Contender, Label, OUR_FOLDER};
use super::transaction::{Change, Found, NodeView, Step, WriteResult, refusal};
use super::watch::{Blocker, BlockerWatch, busy};
use crate::clock::Moment;
use crate::store::{Acquire, Answer, IfBusy, Reply, StoreError, StoreToken};

/// How often a join is tried while other clients keep creating and deleting the folder.
const JOIN_ROUNDS: usize = 16;

pub(super) struct AcquireAttempt {
    pub entry: NodeEntry,
    terms: Acquire,
    stage: AcquireStage,
    /// Whether the node must be deleted once the attempt is answered.
    pub gives_up: bool,
}

enum AcquireStage {
    Undecided,
    Admitted(StoreToken),
    Answered(Answer),
}

/// Carries out the attempts. [`AcquireAttempt::answer`] then tells how each went.
pub(super) async fn acquire(
    connection: &ZkConnection,
    sweeper: &Sweeper,
    attempts: &mut [AcquireAttempt],
) {
    let start = Moment::now();
    let lost = undecided(attempts).filter(|it| matches!(it.entry.node, Node::Unknown));
    join_all(lost.map(|attempt| async {
        if let Err(error) = attempt.entry.resolve(connection).await {
            attempt.fail(connection.explain(error));
        }
    }))
    .await;
    join(connection, attempts).await;
    read_queues(connection, sweeper, attempts).await;
    grant(connection, sweeper, attempts, start).await;
}

fn undecided(attempts: &mut [AcquireAttempt]) -> impl Iterator<Item = &mut AcquireAttempt> {
    let attempts = attempts.iter_mut();
    attempts.filter(|attempt| matches!(attempt.stage, AcquireStage::Undecided))
}

async fn join(connection: &ZkConnection, attempts: &mut [AcquireAttempt]) {
    for _ in 0..JOIN_ROUNDS {
        let absent = undecided(attempts).filter(|it| matches!(it.entry.node, Node::Absent));
        let absent: Vec<_> = absent.collect();
        if absent.is_empty() {
            return;
        }
        let changes: Vec<_> = absent.iter().map(|it| it.creation(connection)).collect();
        let mut lacks_root = false;
        for (attempt, outcome) in absent.into_iter().zip(connection.write(&changes).await) {
            match refusal(&outcome) {
                Some((_, zk::Error::NodeExists)) if attempt.entry.owns_folder => {
                    attempt.entry.owns_folder = false;
                }
                Some((_, zk::Error::NoNode)) => {
                    lacks_root |= attempt.entry.owns_folder;
                    attempt.entry.owns_folder = true;
                }
                _ => attempt.joined(connection, outcome),
            }
        }
        if lacks_root && let Err(error) = connection.create_root().await {
            let absent = undecided(attempts).filter(|it| it.entry.path().is_none());
            absent.for_each(|attempt| attempt.fail(connection.explain(error.clone())));
        }
    }
}

async fn read_queues(
    connection: &ZkConnection,
    sweeper: &Sweeper,
    attempts: &mut [AcquireAttempt],
) {
    let queued = undecided(attempts).filter(|attempt| attempt.entry.path().is_some());
    let queued: Vec<_> = queued.collect();
    let places: Vec<_> = queued.iter().flat_map(|it| it.entry.place()).collect();
    let views = connection.view(&places).await;
    join_all(queued.into_iter().zip(views).map(|(attempt, view)| async {
        match attempt.decide(connection, sweeper, view).await {
            Ok(stage) => attempt.stage = stage,
            Err(error) => attempt.fail(error),
        }
    }))
    .await;
}

/// A server that has lost its leader still answers reads, so a grant also needs a recent write.
async fn grant(
    connection: &ZkConnection,
    sweeper: &Sweeper,
    attempts: &mut [AcquireAttempt],
    start: Moment,
) {
    let timed = attempts
        .iter_mut()
        .filter(|it| !it.terms.at_least.is_zero());
    join_all(timed.map(|attempt| async {
        if let AcquireStage::Admitted(token) = attempt.stage
            && let Err(error) = minimum_hold::begin(
                connection,
                sweeper,
                &mut attempt.entry,
                &attempt.terms,
                token,
            )
            .await
        {
            attempt.fail(error);
        }
    }))
    .await;

    let admitted = |attempt: &AcquireAttempt| matches!(attempt.stage, AcquireStage::Admitted(_));
    let mut proof = Ok(());
    if attempts.iter().any(admitted) && !connection.liveness.lock().is_proven(start) {
        let check = Change::from_iter([Step::Check(connection.root().to_owned(), None)]);
        let outcome = connection.write_one(check).await;
        proof = outcome.map(drop).map_err(|error| connection.explain(error));
    }
    for attempt in attempts {
        if let AcquireStage::Admitted(token) = attempt.stage {
            let lease = proof
                .clone()
                .and_then(|()| connection.allow_grants())
                .and_then(|()| connection.safe_lease(start, attempt.terms.lease));
            let granted = lease.map(|lease| Reply::Granted { token, lease });
            attempt.stage = AcquireStage::Answered(granted);
            attempt.entry.watch = None;
        }
    }
}

impl AcquireAttempt {
    pub fn new(entry: NodeEntry, terms: Acquire) -> Self {
        Self {
            entry,
            terms,
            stage: AcquireStage::Undecided,
            gives_up: false,
        }
    }

    pub fn answer(&self) -> Answer {
        match &self.stage {
            AcquireStage::Answered(answer) => answer.clone(),
            AcquireStage::Undecided | AcquireStage::Admitted(_) => Err(StoreError::unavailable(
                "the lock's nodes in ZooKeeper keep being deleted by another client",
            )),
        }
    }

    fn fail(&mut self, error: StoreError) {
        self.stage = AcquireStage::Answered(Err(error));
    }

    fn creation(&self, connection: &ZkConnection) -> Change {
        let folder = connection.folder(&self.entry.key);
        let prefix = names::node_prefix(self.entry.owner, self.entry.mode);
        let label = Label::encode(self.terms.function, None);
        let path = format!("{folder}/{prefix}");
        let node = Step::Create(path, label, CreateMode::EphemeralSequential);
        let create_folder = || Step::Create(folder, OUR_FOLDER.to_vec(), CreateMode::Container);
        let folder = self.entry.owns_folder.then(create_folder);
        folder.into_iter().chain([node]).collect()
    }

    fn joined(&mut self, connection: &ZkConnection, outcome: WriteResult) {
        let mut results = match outcome {
            Ok(results) => results,
            Err(error) => {
                if matches!(error, MultiWriteError::RequestFailed { .. }) {
                    self.entry.node = Node::Unknown;
                }
                return self.fail(connection.explain(error));
            }
        };
        self.entry.node = match results.pop() {
            Some(MultiWriteResult::Create { path, .. }) => Node::At(path),
            _ => Node::Unknown,
        };
        // A folder made in the same transaction has no other child, and has the node's `czxid`.
        // Servers before 3.9 return a stat only for the folder.
        if let (Some(MultiWriteResult::Create { stat, .. }), Node::At(_)) =
            (results.pop(), &self.entry.node)
            && let Ok(token) = StoreToken::new(stat.czxid)
        {
            self.stage = AcquireStage::Admitted(token);
        }
    }

    async fn decide(
        &mut self,
        connection: &ZkConnection,
        sweeper: &Sweeper,
        view: Found<NodeView>,
    ) -> Result<AcquireStage, StoreError> {
        let view = view.map_err(|error| connection.explain(error))?;
        let place = self.entry.path().and_then(|path| path.rsplit_once('/'));
        let (Some(view), Some((_, name))) = (view, place) else {
            (self.entry.node, self.entry.watch) = (Node::Absent, None);
            return Ok(AcquireStage::Undecided);
        };
        let queue = Contender::queue(&view.children);
        let position = queue.iter().position(|contender| contender.name == name);
        let Some(position) = position.filter(|_| names::is_in_order(name)) else {
            // Nobody can use this folder any more, so the last to leave deletes it, whoever made it.
            (self.gives_up, self.entry.owns_folder) = (true, true);
            let folder = connection.folder(&self.entry.key);
            return Err(StoreError::unavailable(format!(
                "the ZooKeeper node {folder:?} has used up its sequence numbers; they start again \
                 once it is empty"
            )));
        };

        let (blocker, expires_in) = match Blocker::among(self.entry.mode, &queue[..position]) {
            Some(blocker) => (blocker, None),
            None => {
                match minimum_hold::in_force(connection, sweeper, self.entry.owner, &view.children)
                    .await?
                {
                    Some((marker, left)) => (Blocker::Node(marker.to_string()), Some(left)),
                    None => return StoreToken::new(view.stat.czxid).map(AcquireStage::Admitted),
                }
            }
        };
        let entry = &mut self.entry;
        match self.terms.if_busy {
            IfBusy::Leave => self.gives_up = true,
            IfBusy::Queue => {
                let earlier = entry.watch.take();
                entry.watch = Some(BlockerWatch::keep(
                    earlier, connection, &entry.key, blocker, expires_in,
                ));
            }
        }
        Ok(AcquireStage::Answered(Ok(busy(expires_in))))
    }
}

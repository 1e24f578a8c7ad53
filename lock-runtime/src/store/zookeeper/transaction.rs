//! Many independent changes, or reads, in few requests.
//!
//! A `multi` is all or nothing, and names only the first step that failed. The changes before that
//! step would succeed, so they are sent again together. Those after it may fail too, so they are
//! split over several parallel requests, which keeps the round trips few when many fail.

use std::collections::HashSet;
use std::ops::Range;

use futures_util::future::join_all;
use smallvec::SmallVec;
use zookeeper_client::{
    self as zk, Acls, CreateMode, MultiReadResult, MultiWriteError, MultiWriteResult, Stat,
};

use super::connection::ZkConnection;
use crate::clock::Moment;

/// Far under the 1 MiB at which a server drops the connection, since a logged step is larger than
/// its request.
const MAX_REQUEST_BYTES: usize = 256 * 1024;
const STEP_OVERHEAD: usize = 48;
const PARTS_AFTER_FAILURE: usize = 8;

pub(super) enum Step {
    Create(String, Vec<u8>, CreateMode),
    Set(String, Vec<u8>),
    Delete(String),
    /// That the node exists, and has the version if one is given.
    Check(String, Option<i32>),
}

/// Steps that succeed or fail together.
pub(super) type Change = SmallVec<[Step; 2]>;

/// A result for each step. After `RequestFailed`, the change may or may not have been made.
pub(super) type WriteResult = Result<Vec<MultiWriteResult>, MultiWriteError>;

/// The server's reason for refusing a change, and the step that it refused.
pub(super) fn refusal(outcome: &WriteResult) -> Option<(usize, &zk::Error)> {
    match outcome {
        Err(MultiWriteError::OperationFailed { index, source }) => Some((*index, source)),
        _ => None,
    }
}

/// What a read found: `None` if there is no such node.
pub(super) type Found<T> = Result<Option<T>, zk::Error>;

/// A folder's children, and the data and state of one node, at one moment.
pub(super) struct NodeView {
    pub children: Vec<String>,
    pub data: Vec<u8>,
    pub stat: Stat,
}

impl ZkConnection {
    pub async fn write_one(&self, change: Change) -> WriteResult {
        self.commit(&[change]).await
    }

    /// Makes each change, and tells its outcome. The index of a failed step is within its change.
    pub async fn write(&self, changes: &[Change]) -> Vec<WriteResult> {
        let mut outcomes = Vec::from_iter(changes.iter().map(|_| Ok(Vec::new())));
        let mut parts = self.pack(changes);
        while !parts.is_empty() {
            let sent = parts.iter().map(|part| self.commit(&changes[part.clone()]));
            let replies = join_all(sent).await;
            for (part, reply) in std::mem::take(&mut parts).into_iter().zip(replies) {
                match reply {
                    Ok(results) => {
                        let mut results = results.into_iter();
                        for at in part {
                            outcomes[at] = Ok(results.by_ref().take(changes[at].len()).collect());
                        }
                    }
                    Err(MultiWriteError::OperationFailed { mut index, source }) => {
                        let mut at = part.start;
                        while index >= changes[at].len() && at + 1 < part.end {
                            index -= changes[at].len();
                            at += 1;
                        }
                        outcomes[at] = Err(MultiWriteError::OperationFailed { index, source });
                        let size = (part.end - at).div_ceil(PARTS_AFTER_FAILURE);
                        let starts = (at + 1..part.end).step_by(size);
                        parts.extend((at > part.start).then_some(part.start..at));
                        parts.extend(starts.map(|start| start..part.end.min(start + size)));
                    }
                    Err(error) => outcomes[part].fill_with(|| Err(error.clone())),
                }
            }
        }
        outcomes
    }

    /// Divides changes into requests. Two nodes of one queue never share one, or they would share
    /// a token too.
    fn pack(&self, changes: &[Change]) -> Vec<Range<usize>> {
        if let [_] = changes {
            return Vec::from_iter(Some(0..1));
        }
        let acl_bytes: usize = self.acl.iter().map(|acl| acl.id().len() + 24).sum();
        let size = |step: &Step| match step {
            Step::Create(path, data, _) => path.len() + data.len() + acl_bytes,
            Step::Set(path, data) => path.len() + data.len(),
            Step::Delete(path) | Step::Check(path, _) => path.len(),
        };
        let mut parts: Vec<Range<usize>> = Vec::new();
        let (mut used, mut queues) = (0, HashSet::new());
        for (at, change) in changes.iter().enumerate() {
            let bytes: usize = change.iter().map(|step| size(step) + STEP_OVERHEAD).sum();
            let queue = change.iter().find_map(|step| match step {
                Step::Create(path, _, CreateMode::EphemeralSequential) => path.rsplit_once('/'),
                _ => None,
            });
            let queue = queue.map(|(folder, _)| folder);
            let repeats = queue.is_some_and(|queue| queues.contains(queue));
            match parts.last_mut() {
                Some(part) if used + bytes <= MAX_REQUEST_BYTES && !repeats => part.end += 1,
                _ => {
                    parts.push(at..at + 1);
                    queues.clear();
                    used = 0;
                }
            }
            used += bytes;
            queues.extend(queue);
        }
        parts
    }

    async fn commit(&self, changes: &[Change]) -> WriteResult {
        let mut writer = self.zk.new_multi_writer();
        for step in changes.iter().flatten() {
            match step {
                Step::Create(path, data, mode) => {
                    writer.add_create(path, data, &mode.with_acls(Acls::new(&self.acl)))
                }
                Step::Set(path, data) => writer.add_set_data(path, data, None),
                Step::Delete(path) => writer.add_delete(path, None),
                Step::Check(path, version) => writer.add_check_version(path, version.unwrap_or(-1)),
            }?;
        }
        let sent = Moment::now();
        let results = writer.commit().await?;
        self.liveness.lock().write_confirmed(sent);
        Ok(results)
    }

    /// Reads each node with its own children.
    pub async fn view_each(&self, paths: &[String]) -> Vec<Found<NodeView>> {
        let pairs: Vec<_> = paths.iter().map(|path| (&**path, &**path)).collect();
        self.view(&pairs).await
    }

    /// Reads each pair of a folder and a node.
    pub async fn view(&self, pairs: &[(&str, &str)]) -> Vec<Found<NodeView>> {
        let longest = pairs.iter().map(|(folder, node)| folder.len() + node.len());
        let per_request = MAX_REQUEST_BYTES / (longest.max().unwrap_or(0) + STEP_OVERHEAD);
        let parts = pairs.chunks(per_request.max(1)).map(|part| async move {
            match self.view_together(part).await {
                Ok(views) => views,
                Err(error) => part.iter().map(|_| Err(error.clone())).collect(),
            }
        });
        join_all(parts).await.into_iter().flatten().collect()
    }

    async fn view_together(
        &self,
        pairs: &[(&str, &str)],
    ) -> Result<Vec<Found<NodeView>>, zk::Error> {
        use MultiReadResult::{Children, Data, Error};

        let mut reader = self.zk.new_multi_reader();
        for (folder, node) in pairs {
            reader.add_get_children(folder)?;
            reader.add_get_data(node)?;
        }
        let mut results = reader.commit().await?.into_iter();
        let views = pairs
            .iter()
            .map(|_| match (results.next(), results.next()) {
                (Some(Children { children }), Some(Data { data, stat })) => Ok(Some(NodeView {
                    children,
                    data,
                    stat,
                })),
                (Some(Error { err }), _) | (_, Some(Error { err })) => found(Err(err)),
                _ => Err(zk::Error::UnexpectedError("a read went unanswered".into())),
            });
        Ok(views.collect())
    }
}

pub(super) fn found<T>(result: Result<T, zk::Error>) -> Found<T> {
    match result {
        Err(zk::Error::NoNode) => Ok(None),
        result => result.map(Some),
    }
}

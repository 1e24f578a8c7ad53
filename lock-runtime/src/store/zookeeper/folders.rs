//! The folders that outlast a release.
//!
//! Making and deleting a folder with its node fails whenever somebody else uses it, and a failure
//! costs the whole batch a round trip. So once a folder is found in use, it is taken to be there,
//! and is deleted only after this process has left it alone for a moment.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::link::Link;
use super::names::OUR_FOLDER;
use super::transaction::{Change, Step};

const LINGER: Duration = Duration::from_millis(400);

#[derive(Default)]
pub(super) struct Folders {
    /// When each key's folder was last left behind.
    left: Mutex<HashMap<Arc<str>, Instant>>,
    added: Notify,
}

impl Folders {
    pub fn leave_behind(&self, key: Arc<str>) {
        if self.left.lock().insert(key, Instant::now()).is_none() {
            self.added.notify_one();
        }
    }

    pub fn is_left_behind(&self, key: &str) -> bool {
        self.left.lock().contains_key(key)
    }

    pub fn is_tidy(&self) -> bool {
        self.left.lock().is_empty()
    }

    /// Never returns.
    pub async fn keep_tidy(&self, link: &Link) {
        loop {
            while self.is_tidy() {
                self.left.lock().shrink_to_fit();
                self.added.notified().await;
            }
            sleep(LINGER / 2).await;
            let now = Instant::now();
            let is_idle = |left: &Instant| now - *left >= LINGER;
            let folders = {
                let left = self.left.lock();
                let idle = left.iter().filter(|(_, left)| is_idle(left));
                Vec::from_iter(idle.map(|(key, _)| link.folder(key)))
            };
            delete_empty(link, folders).await;
            self.left.lock().retain(|_, left| !is_idle(left));
        }
    }
}

/// Deletes those that are ours and empty. The server sweeps any that this misses, but only so many
/// in a minute.
async fn delete_empty(link: &Link, folders: Vec<String>) {
    let views = link.view_each(&folders).await;
    let empty = folders.into_iter().zip(views).filter(|(_, view)| {
        matches!(view, Ok(Some(view)) if view.children.is_empty() && view.data == OUR_FOLDER)
    });
    let deletions = empty.map(|(folder, _)| Change::from_iter([Step::Delete(folder)]));
    link.write(&Vec::from_iter(deletions)).await;
}

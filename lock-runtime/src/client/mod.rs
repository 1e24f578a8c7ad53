//! The configured backends of a program, and what is done to them as a whole.

mod ambient;
mod builder;
mod operate;
mod shutdown;

use std::fmt::{self, Display};
use std::panic::Location;
use std::sync::Arc;

#[cfg(any(feature = "sqlite", feature = "postgres", feature = "mysql"))]
pub(crate) use self::ambient::TURNS;
pub(crate) use self::ambient::turns;
pub use self::builder::LocksBuilder;
use crate::LockRequest;
use crate::engine::Backend;
use crate::error::Failure;
use crate::observe::Origin;

/// A program's backends, connected. Clones share them.
///
/// Two `Locks` in one process contend as two processes would.
#[derive(Clone)]
pub struct Locks {
    inner: Arc<Backends>,
}

struct Backends {
    all: Vec<Arc<Backend>>,
    default: Option<usize>,
}

impl Locks {
    /// Starts a configuration.
    pub fn builder() -> LocksBuilder {
        LocksBuilder::default()
    }

    /// Starts a request for one key, of 1 to 1,024 bytes.
    #[track_caller]
    pub fn lock(&self, key: impl Display) -> LockRequest {
        LockRequest::one(Origin::ByHand(Location::caller()), format_args!("{key}")).locks(self)
    }

    /// Starts a request for all of 1 to 10,000 keys, or none. Order and repeats do not matter.
    #[track_caller]
    pub fn lock_all(&self, keys: impl IntoIterator<Item: Display>) -> LockRequest {
        LockRequest::new(Origin::ByHand(Location::caller()), keys).locks(self)
    }

    fn new(all: Vec<Arc<Backend>>, default: Option<usize>) -> Self {
        Self {
            inner: Arc::new(Backends { all, default }),
        }
    }

    #[inline(always)]
    fn backend(&self, name: Option<&str>) -> Result<Arc<Backend>, Failure> {
        let Backends { all, default } = &*self.inner;
        let found = match name {
            Some(name) => all.iter().find(|backend| &*backend.name == name),
            None => default.map(|place| &all[place]),
        };
        found.cloned().ok_or_else(|| {
            let problem = match name {
                Some(_) => "there is no backend of that name",
                None => "name a backend, or set `default_backend`",
            };
            Failure::NotConfigured(format!("{problem}; the backends are {:?}", self.names()))
        })
    }

    fn names(&self) -> Vec<&str> {
        self.inner
            .all
            .iter()
            .map(|backend| &*backend.name)
            .collect()
    }
}

impl fmt::Debug for Locks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Locks")
            .field("backends", &self.names())
            .finish()
    }
}

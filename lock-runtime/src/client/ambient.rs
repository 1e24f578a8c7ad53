//! The `Locks` that an attribute uses when it names none.

use std::sync::{Arc, LazyLock, OnceLock};

use super::Locks;
use crate::engine::Backend;
use crate::error::Failure;
use crate::store::{Client, MemoryStore};

pub(super) static INSTALLED: OnceLock<Locks> = OnceLock::new();

tokio::task_local! {
    static SCOPED: Locks;
}

impl Locks {
    /// Makes the attributes inside `future` use this `Locks` in place of the installed one, so that
    /// parallel tests need no global. A task that the future spawns needs a scope of its own.
    pub fn scope<F: Future>(&self, future: F) -> impl Future<Output = F::Output> + use<F> {
        SCOPED.scope(self.clone(), future)
    }

    /// [`scope`](Self::scope), for plain functions.
    pub fn scope_blocking<T>(&self, work: impl FnOnce() -> T) -> T {
        SCOPED.sync_scope(self.clone(), work)
    }

    /// Finds a backend in the given `Locks`, or else the scoped one, or else the installed one.
    #[inline]
    pub(crate) fn resolve(
        given: Option<&Self>,
        name: Option<&str>,
    ) -> Result<Arc<Backend>, Failure> {
        if let Some(locks) = given {
            return locks.backend(name);
        }
        SCOPED
            .try_with(|locks| locks.backend(name))
            .unwrap_or_else(|_| {
                let advice = "call `Locks::builder().backend(..).install()` at start-up, \
                          or run this inside `locks.scope(..)`";
                let locks = INSTALLED
                    .get()
                    .ok_or_else(|| Failure::NotConfigured(advice.to_owned()))?;
                locks.backend(name)
            })
    }
}

/// The name of the backend of [`turns`], which no user's backend can have.
pub(crate) const TURNS: &str = "turns://";

/// Where the optimistic updates of this process take turns. As its store's only client it never
/// waits in the store, and so needs no wake-ups.
pub(crate) fn turns() -> &'static Locks {
    static LOCKS: LazyLock<Locks> = LazyLock::new(|| {
        let (client, signals) = Client::new("");
        let store = Arc::new(MemoryStore::new());
        Locks::new(
            vec![Backend::start(
                crate::engine::IoThread::get().unwrap(),
                TURNS,
                store,
                client,
                signals,
            )],
            Some(0),
        )
    });
    &LOCKS
}

//! The caller's side of a lock: from a request, through its hold, to the body's result.

mod acquire;
#[cfg(any(feature = "sqlite", feature = "postgres", feature = "mysql"))]
mod commit;
mod frame;
mod guard;
mod hold;
mod lease;
mod options;
mod reentry;
mod request;
mod run;
mod start;

#[cfg(any(feature = "sqlite", feature = "postgres", feature = "mysql"))]
pub(crate) use self::commit::{KeptHolds, commit_refused, keep_holds};
pub(crate) use self::frame::{is_any_lost, is_guarded};
pub use self::guard::Guard;
pub use self::lease::Lease;
pub use self::options::OnLost;
pub(crate) use self::options::{check_key, excerpt};
pub use self::request::LockRequest;

// One step beyond each limit. `tests/forms/limits.rs` holds the runtime to the same ones.

use locking::{LockError, distributed_lock};

#[distributed_lock(key = "a", ttl = "99999999ns")]
async fn ttl_too_short() -> Result<(), LockError> {
    Ok(())
}

#[distributed_lock(key = "a", ttl = "30d 1ns")]
async fn ttl_too_long() -> Result<(), LockError> {
    Ok(())
}

#[distributed_lock(key = "a", hold_at_most = "99999999ns")]
async fn hold_at_most_too_short() -> Result<(), LockError> {
    Ok(())
}

#[distributed_lock(key = "a", hold_at_least = "366d 1ns")]
async fn hold_at_least_too_long() -> Result<(), LockError> {
    Ok(())
}

fn main() {}

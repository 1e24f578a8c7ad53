use locking::{UpdateError, optimistic_update};
use sqlx::PgPool;

#[optimistic_update(db = pool, atempts = 3)]
async fn misspelt(pool: &PgPool) -> Result<(), UpdateError> {
    tx.check(true)
}

#[optimistic_update(db = pool, attempts = 0)]
async fn no_attempts(pool: &PgPool) -> Result<(), UpdateError> {
    tx.check(true)
}

#[optimistic_update(db = pool, timeout = "0s")]
async fn zero_timeout(pool: &PgPool) -> Result<(), UpdateError> {
    tx.check(true)
}

#[optimistic_update(db = "pool")]
async fn quoted_db(pool: &PgPool) -> Result<(), UpdateError> {
    tx.check(true)
}

#[optimistic_update(db = pool.size())]
async fn not_a_pool(pool: &PgPool) -> Result<(), UpdateError> {
    tx.check(true)
}

#[optimistic_update(db = pool, isolation = "snapshot")]
async fn bad_isolation(pool: &PgPool) -> Result<(), UpdateError> {
    tx.check(true)
}

#[optimistic_update(isolation = "serializable")]
async fn isolation_without_db(pool: &PgPool) -> Result<(), UpdateError> {
    tx.check(true)
}

#[optimistic_update(db = pool, key = "account:{id}")]
async fn no_such_argument(pool: &PgPool) -> Result<(), UpdateError> {
    tx.check(true)
}

#[optimistic_update(key = "stock", batch)]
async fn batch_without_db(pool: &PgPool) -> Result<(), UpdateError> {
    tx.check(true)
}

#[optimistic_update(db = pool, batch)]
async fn batch_without_key(pool: &PgPool) -> Result<(), UpdateError> {
    tx.check(true)
}

#[locking::distributed_lock(key = "stock")]
#[optimistic_update(db = pool, key = "stock", batch)]
async fn batch_under_a_lock(pool: &PgPool) -> Result<(), Box<dyn std::error::Error>> {
    Ok(tx.check(true)?)
}

#[optimistic_update(db = pool, key = "stock", batch)]
#[locking::distributed_lock(key = "stock")]
async fn batch_above_a_lock(pool: &PgPool) -> Result<(), Box<dyn std::error::Error>> {
    Ok(tx.check(true)?)
}

fn main() {}

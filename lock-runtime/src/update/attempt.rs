//! One run of an update's body.

use std::fmt;

use super::UpdateError;

/// One run of an update's body, which knows it as `tx`. A helper takes `&mut Attempt<Postgres>`.
///
/// With a database, `&mut *tx` is a `sqlx::Executor` on the attempt's transaction. Once a statement
/// or a check has failed, the attempt runs no more statements and cannot commit.
pub struct Attempt<DB: Target = NoDatabase> {
    pub(super) number: u32,
    /// The first failure. Later ones follow from it.
    pub(super) failure: Option<Failure>,
    pub(super) session: DB::Session,
}

/// Why an attempt cannot commit.
pub enum Failure {
    /// A rival won, and another attempt may succeed.
    Conflict(String),
    Final(UpdateError),
}

impl<DB: Target> Attempt<DB> {
    /// Which attempt this is. The first is 1.
    pub fn attempt(&self) -> u32 {
        self.number
    }

    /// Reports the outcome of a compare-and-swap. After `false`, the body runs again.
    pub fn check(&mut self, succeeded: bool) -> Result<(), UpdateError> {
        if succeeded {
            Ok(())
        } else {
            Err(self.conflict("a check was false".to_owned()))
        }
    }

    /// Records a conflict, and returns the error that tells the body of it.
    pub(super) fn conflict(&mut self, reason: String) -> UpdateError {
        self.failure
            .get_or_insert_with(|| Failure::Conflict(reason.clone()));
        let attempts = self.number;
        UpdateError::Conflict { attempts, reason }
    }
}

impl<DB: Target> fmt::Debug for Attempt<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Attempt")
            .field("number", &self.number)
            .field("failed", &self.failure.is_some())
            .finish_non_exhaustive()
    }
}

/// What an [`Attempt`] runs on: one of sqlx's databases, or [`NoDatabase`]. It is sealed.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a database that lock-runtime was built for",
    note = "turn on its `postgres`, `mysql` or `sqlite` feature"
)]
pub trait Target: 'static {
    #[doc(hidden)]
    type Session: Session;
}

/// One call's use of its target, through all its attempts.
pub trait Session: Send + 'static {
    /// Equal for two sessions on the same database.
    fn database(&self) -> Option<u64>;

    fn begin(&mut self, attempt: u32) -> impl Future<Output = Result<(), Failure>> + Send;

    /// `stacked` counts the guarded calls that wrap this update and nothing else.
    fn commit(&mut self, stacked: usize) -> impl Future<Output = Result<(), Failure>> + Send;

    /// Also ends an attempt whose `begin` or `commit` failed. An error means that some of its writes
    /// may be stored, so that it must not run again.
    fn roll_back(&mut self) -> impl Future<Output = Result<(), UpdateError>> + Send;
}

/// The target of an update without `db`. It has no transaction, so nothing is rolled back.
#[derive(Debug)]
#[non_exhaustive]
pub struct NoDatabase;

impl Target for NoDatabase {
    type Session = Self;
}

impl Session for NoDatabase {
    fn database(&self) -> Option<u64> {
        None
    }

    async fn begin(&mut self, _: u32) -> Result<(), Failure> {
        Ok(())
    }

    async fn commit(&mut self, _: usize) -> Result<(), Failure> {
        Ok(())
    }

    async fn roll_back(&mut self) -> Result<(), UpdateError> {
        Ok(())
    }
}

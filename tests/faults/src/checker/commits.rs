//! An update commits once or not at all, and reports which.

use crate::history::{Call, Outcome};

pub enum Mismatch {
    Lost,
    Repeated,
    FailedButStored,
}

/// Compares what an update reported with how many times the database has its row.
pub fn mismatch(call: &Call, stored: u32) -> Option<Mismatch> {
    match (stored, call.outcome()) {
        (0, Some(Outcome::Done)) => Some(Mismatch::Lost),
        (0, _) => None,
        (2.., _) => Some(Mismatch::Repeated),
        // A commit that was sent goes ahead, even if its caller is then killed or cancelled.
        (_, None | Some(Outcome::Done | Outcome::Cancelled | Outcome::CommitUnknown)) => None,
        _ => Some(Mismatch::FailedButStored),
    }
}

//! The cases. `suite.rs` says which stores each applies to.

pub mod cancellation;
pub mod crashes;
pub mod crowds;
pub mod exclusion;
pub mod fairness;
pub mod footprint;
pub mod jobs;
pub mod keys;
pub mod late_writes;
pub mod network;
pub mod operators;
pub mod outage;
pub mod permits;
pub mod release;
pub mod renewal;
pub mod several_keys;
pub mod shared;
pub mod sql;

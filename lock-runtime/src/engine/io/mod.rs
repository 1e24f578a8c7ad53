//! The engine's contact with the world.

pub(super) mod thread;

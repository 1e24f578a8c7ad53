//! The private servers and the proxy do what the other suites rely on.

mod lifetime;
mod proxy;
mod replication;
mod servers;

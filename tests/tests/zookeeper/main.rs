//! What is particular to the ZooKeeper store. The behaviour suite covers the rest.

mod access;
mod frozen;
mod interop;
mod links;
mod nodes;
mod outages;
mod site;
#[path = "../redis/system_ca.rs"]
mod system_ca;

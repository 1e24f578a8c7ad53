//! The network between a worker and a server.

use lock_tests::{Deployment, Proxy};

use crate::supervisor::SLOTS;

pub struct Link {
    pub proxy: Proxy,
    /// The URL that leads through the proxy. SQLite has no network, so its URL is the file's.
    pub url: String,
}

impl Link {
    /// A link for each slot.
    pub fn for_each_slot(servers: &Deployment, url: &str) -> [Self; SLOTS] {
        std::array::from_fn(|_| {
            let proxy = Proxy::new(servers.ports());
            let url = match servers {
                Deployment::Sqlite(_) => url.to_owned(),
                _ => proxy.reroute(url),
            };
            Self { proxy, url }
        })
    }
}

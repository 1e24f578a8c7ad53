//! What the URLs of Postgres and MySQL have in common: hosts and a login.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::time::timeout;

use crate::store::url::Host;
use crate::store::{StoreError, StoreUrl};

/// Enough for every batch that can be in flight, and a sweep or a listing beside them.
pub(super) const CONNECTIONS: usize = 8;

/// Below the store's timeout, or the request would be dropped before the next host was tried.
const NEXT_HOST_AFTER: Duration = Duration::from_secs(2);

/// Takes a parameter that goes by several names.
pub(super) fn take_any(url: &mut StoreUrl, names: &[&'static str]) -> Option<String> {
    names.iter().find_map(|name| url.take(name))
}

/// The servers of a URL, of which one at a time takes writes. `O` is how to connect to one.
pub(super) struct Servers<O> {
    options: Vec<O>,
    /// The index of the one to try first, modulo their number.
    current: AtomicUsize,
    limit: Duration,
}

impl<O> Servers<O> {
    /// Takes the hosts, the login and their parameters out of the URL. `options` is called with
    /// each host and its port, or once without a host if the URL has none.
    pub fn take(
        url: &mut StoreUrl,
        options: impl Fn(&StoreUrl, Option<&str>, Option<u16>) -> Result<O, StoreError>,
    ) -> Result<Self, StoreError> {
        let port = url.take_parsed("port", "a number from 1 to 65535", |port| {
            port.parse().ok().filter(|&port| port > 0)
        })?;
        if let Some(name) = take_any(url, &["host", "socket"]) {
            let port = url.hosts.first().and_then(|host| host.port);
            url.hosts = vec![Host { name, port }];
        }
        url.user = url.take("user").or(url.user.take());
        url.password = url.take("password").or(url.password.take());
        url.path = url.take("dbname").unwrap_or(std::mem::take(&mut url.path));
        let seconds = url.take_parsed("connect_timeout", "a number of seconds", |seconds| {
            seconds.parse::<u16>().ok()
        })?;
        let options = match &url.hosts[..] {
            [] => vec![options(url, None, port)?],
            hosts => (hosts.iter())
                .map(|host| options(url, Some(&host.name), port.or(host.port)))
                .collect::<Result<_, _>>()?,
        };
        let mut limit = match seconds {
            Some(seconds @ 1..) => Duration::from_secs(seconds.into()),
            _ => Duration::MAX,
        };
        if options.len() > 1 {
            limit = limit.min(NEXT_HOST_AFTER);
        }
        Ok(Self {
            options,
            current: AtomicUsize::new(0),
            limit,
        })
    }

    /// Tries each server in turn, from the one that worked last.
    pub async fn connect<'a, T, F>(&'a self, connect: impl Fn(&'a O) -> F) -> sqlx::Result<T>
    where
        F: Future<Output = sqlx::Result<T>>,
    {
        let first = self.current.load(Ordering::Relaxed);
        let mut errors = Vec::new();
        for place in (first..first + self.options.len()).map(|place| place % self.options.len()) {
            match timeout(self.limit, connect(&self.options[place])).await {
                Ok(Ok(connection)) => return Ok(connection),
                Ok(Err(error)) => errors.push(error),
                Err(_) => errors.push(std::io::Error::from(std::io::ErrorKind::TimedOut).into()),
            }
            self.current.store(place + 1, Ordering::Relaxed);
        }
        // Prefer a server's own error, such as a refused login, to a network error from another.
        let error = errors
            .into_iter()
            .max_by_key(|error| !matches!(error, sqlx::Error::Io(_)));
        Err(error.expect("there is at least one server"))
    }
}

/// The error for a server that answers, but must not keep locks now.
pub(super) fn read_only() -> sqlx::Error {
    std::io::Error::other("the server is a read-only replica").into()
}

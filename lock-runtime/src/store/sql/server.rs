//! What the URLs of Postgres and MySQL have in common: hosts, a login and TLS.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::time::timeout;

use crate::store::crypto::ensure_provider;
use crate::store::url::Host;
use crate::store::{StoreError, StoreUrl};

/// Enough for every batch that can be in flight, and a sweep or a listing beside them.
pub(super) const CONNECTIONS: usize = 8;

/// Less than the store's timeout, which would drop the attempt before it had moved on.
const NEXT_HOST_AFTER: Duration = Duration::from_secs(2);

/// Takes a parameter that goes by several names.
pub(super) fn take_any(url: &mut StoreUrl, names: &[&'static str]) -> Option<String> {
    names.iter().find_map(|name| url.take(name))
}

/// The servers of a URL, of which one at a time takes writes. `O` is how to connect to one.
pub(super) struct Servers<O> {
    options: Vec<O>,
    /// Counts the failures, and so points at the one to try first.
    current: AtomicUsize,
    limit: Duration,
}

impl<O> Servers<O> {
    /// Takes the hosts, the login and their parameters out of the URL. `options` gets each host,
    /// or `None` if there is none, with what is left.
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
                Ok(Ok(link)) => return Ok(link),
                Ok(Err(error)) => errors.push(error),
                Err(_) => errors.push(std::io::Error::from(std::io::ErrorKind::TimedOut).into()),
            }
            self.current.store(place + 1, Ordering::Relaxed);
        }
        // A server's own words, such as a refused login, say more than another's silence.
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

/// How much a connection demands of TLS, from the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum TlsMode {
    Disable,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

/// The TLS parameters, in the spellings of libpq, MySQL and sqlx.
pub(super) struct Tls {
    /// `None` leaves it to the driver.
    pub mode: Option<TlsMode>,
    pub ca: Option<String>,
    pub certificate: Option<String>,
    pub key: Option<String>,
}

impl Tls {
    pub fn take(url: &mut StoreUrl) -> Result<Self, StoreError> {
        let mode = take_any(url, &["sslmode", "ssl-mode", "ssl_mode"]);
        let mode = mode.map(|mode| tls_mode(&mode)).transpose()?;
        let switch = url.take_parsed("ssl", "true or false", |switch| match switch {
            "true" => Some(TlsMode::Require),
            "false" => Some(TlsMode::Disable),
            _ => None,
        })?;
        let mode = mode.max(switch);
        let ca = take_any(
            url,
            &[
                "sslrootcert",
                "ssl-root-cert",
                "ssl-ca",
                "ssl_ca",
                "sslca",
                "tls_ca",
            ],
        );
        let mut tls = Self {
            // Whoever names a CA means the server's certificate to be checked.
            mode: match (mode, &ca) {
                (None, Some(_)) => Some(TlsMode::VerifyFull),
                (Some(TlsMode::Prefer | TlsMode::Require), Some(_)) => Some(TlsMode::VerifyCa),
                _ => mode,
            },
            ca: ca.filter(|ca| ca != "system"),
            certificate: take_any(url, &["sslcert", "ssl-cert", "ssl_cert", "tls_cert"]),
            key: take_any(url, &["sslkey", "ssl-key", "ssl_key", "tls_key"]),
        };
        let files = [
            ("CA", &tls.ca),
            ("client certificate", &tls.certificate),
            ("client key", &tls.key),
        ];
        for (what, path) in files {
            if let Some(Err(error)) = path.as_ref().map(std::fs::File::open) {
                let problem = format!("cannot open the URL's {what} file: {error}");
                return Err(StoreError::misconfigured(problem));
            }
        }
        // In every other mode sqlx brings its own.
        if tls.mode == Some(TlsMode::VerifyCa) {
            ensure_provider();
        }
        tls.demand(tls.mode)?;
        Ok(tls)
    }

    /// Raises the mode to at least `mode`.
    pub fn demand(&mut self, mode: Option<TlsMode>) -> Result<(), StoreError> {
        self.mode = self.mode.max(mode);
        if self.mode >= Some(TlsMode::Require) && !cfg!(feature = "tls") {
            return Err(StoreError::feature_is_off("tls"));
        }
        Ok(())
    }
}

fn tls_mode(name: &str) -> Result<TlsMode, StoreError> {
    match name.to_ascii_lowercase().replace('_', "-").as_str() {
        "disable" | "disabled" => Ok(TlsMode::Disable),
        "allow" | "prefer" | "preferred" => Ok(TlsMode::Prefer),
        "require" | "required" => Ok(TlsMode::Require),
        "verify-ca" => Ok(TlsMode::VerifyCa),
        "verify-full" | "verify-identity" => Ok(TlsMode::VerifyFull),
        _ => Err(StoreError::misconfigured(
            "the parameter `sslmode` must be disable, prefer, require, verify-ca or verify-full",
        )),
    }
}

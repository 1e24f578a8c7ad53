//! A backend's URL, taken apart.
//!
//! General URL parsers refuse a list of hosts and quote their input in errors. This one takes the
//! list, and its errors quote nothing that could be part of a password.

use std::str::FromStr;
use std::time::Duration;

use percent_encoding::percent_decode_str;

use super::StoreError;
use crate::duration::parse_duration;

pub(super) const LONGEST_RECOVERY_PAUSE: Duration = Duration::from_hours(1);

/// `scheme://[user[:password]@]host[:port][,host[:port]...][/path][?name=value&...]`, decoded.
/// It has no `Debug`, because it holds the password.
#[derive(Clone)]
#[allow(dead_code, reason = "which stores are built depends on the features")]
pub(crate) struct StoreUrl {
    pub scheme: Scheme,
    pub user: Option<String>,
    pub password: Option<String>,
    pub hosts: Vec<Host>,
    /// What follows the hosts, without the first slash. For SQLite, all that follows `://`.
    pub path: String,
    parameters: Vec<(String, String)>,
    /// The parameters that were asked for, to offer in place of an unknown one.
    known: Vec<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scheme {
    Memory,
    Sqlite,
    Redis { topology: Topology, tls: bool },
    Postgres,
    MySql,
    ZooKeeper,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Topology {
    Single,
    Sentinel,
    Cluster,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Host {
    /// An IPv6 address is without its brackets.
    pub name: String,
    pub port: Option<u16>,
}

const SCHEMES: [(&str, Scheme); 13] = {
    const fn redis(topology: Topology, tls: bool) -> Scheme {
        Scheme::Redis { topology, tls }
    }
    [
        ("memory", Scheme::Memory),
        ("sqlite", Scheme::Sqlite),
        ("redis", redis(Topology::Single, false)),
        ("rediss", redis(Topology::Single, true)),
        ("redis+sentinel", redis(Topology::Sentinel, false)),
        ("rediss+sentinel", redis(Topology::Sentinel, true)),
        ("redis+cluster", redis(Topology::Cluster, false)),
        ("rediss+cluster", redis(Topology::Cluster, true)),
        ("postgres", Scheme::Postgres),
        ("postgresql", Scheme::Postgres),
        ("mysql", Scheme::MySql),
        ("mariadb", Scheme::MySql),
        ("zookeeper", Scheme::ZooKeeper),
    ]
};

impl FromStr for StoreUrl {
    type Err = StoreError;

    fn from_str(url: &str) -> Result<Self, StoreError> {
        let (scheme, rest) = split_scheme(url.trim())?;
        let (location, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, path) = match scheme {
            Scheme::Sqlite => ("", location),
            _ => location.split_once('/').unwrap_or((location, "")),
        };
        // A raw `/` or `?` in a password would move the rest of it to where errors quote it.
        if scheme != Scheme::Sqlite && (path.contains('@') || query.contains('@')) {
            return Err(StoreError::misconfigured(
                "the URL has an `@` after a `/` or `?`: in a password or a parameter, \
                 write `/` as %2F, `?` as %3F and `@` as %40",
            ));
        }
        let (login, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        Ok(Self {
            scheme,
            user: Some(decode(user)?).filter(|user| !user.is_empty()),
            password: Some(decode(password)?).filter(|password| !password.is_empty()),
            hosts: parts(hosts, ',').map(host).collect::<Result<_, _>>()?,
            path: decode(path)?,
            parameters: parts(query, '&').map(parameter).collect::<Result<_, _>>()?,
            known: Vec::new(),
        })
    }
}

impl StoreUrl {
    /// Removes a parameter and returns its value.
    pub fn take(&mut self, name: &'static str) -> Option<String> {
        self.known.push(name);
        let mut given = self.parameters.iter().map(|(given, _)| given);
        let place = given.position(|given| given.eq_ignore_ascii_case(name))?;
        Some(self.parameters.remove(place).1)
    }

    /// Removes a parameter and reads its value. `expected` completes "must be ...".
    pub fn take_parsed<T>(
        &mut self,
        name: &'static str,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>, StoreError> {
        let invalid =
            || StoreError::misconfigured(format!("the parameter `{name}` must be {expected}"));
        let value = self.take(name);
        value
            .map(|value| parse(&value).ok_or_else(invalid))
            .transpose()
    }

    /// Removes `recovery_pause`: how long nothing is granted after the store has lost data.
    #[allow(dead_code, reason = "which stores are built depends on the features")]
    pub fn take_recovery_pause(&mut self) -> Result<Duration, StoreError> {
        // As long as the default lease.
        const DEFAULT: Duration = Duration::from_secs(30);
        let allowed = Duration::from_secs(1)..=LONGEST_RECOVERY_PAUSE;
        let parse = |text: &str| {
            let pause = parse_duration(text).ok();
            pause.filter(|pause| pause.is_zero() || allowed.contains(pause))
        };
        let pause = self.take_parsed("recovery_pause", "from 1s to 1h, or 0s for none", parse)?;
        Ok(pause.unwrap_or(DEFAULT))
    }

    /// Refuses any parameter that was not taken. A store calls this before it connects.
    pub fn finish(&self) -> Result<(), StoreError> {
        let Some((name, _)) = self.parameters.first() else {
            return Ok(());
        };
        let repeated = self
            .known
            .iter()
            .any(|known| known.eq_ignore_ascii_case(name));
        Err(StoreError::misconfigured(if repeated {
            format!("the URL gives the parameter {name:?} twice")
        } else {
            let known = self.known.join(", ");
            format!("unknown URL parameter {name:?}; this store takes: {known}")
        }))
    }
}

fn split_scheme(url: &str) -> Result<(Scheme, &str), StoreError> {
    let is_word = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '+');
    let problem = match url.split_once("://") {
        Some((name, rest)) if is_word(name) => {
            match SCHEMES
                .iter()
                .find(|(known, _)| known.eq_ignore_ascii_case(name))
            {
                Some(&(_, scheme)) => return Ok((scheme, rest)),
                None => format!("unknown URL scheme {name:?}"),
            }
        }
        _ => "the URL does not start with a scheme".to_owned(),
    };
    let schemes = SCHEMES.map(|(name, _)| format!("{name}://")).join(", ");
    Err(StoreError::misconfigured(format!(
        "{problem}; use one of {schemes}"
    )))
}

fn parts(list: &str, separator: char) -> impl Iterator<Item = &str> {
    list.split(separator)
        .map(str::trim)
        .filter(|part| !part.is_empty())
}

fn host(text: &str) -> Result<Host, StoreError> {
    let (name, port) = match text.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        Some((address, rest)) => (address, rest.strip_prefix(':').unwrap_or(rest)),
        None => text.split_once(':').unwrap_or((text, "")),
    };
    let port = match port.parse() {
        Ok(port @ 1..) => Some(port),
        _ if port.is_empty() => None,
        _ => {
            return Err(StoreError::misconfigured(
                "the URL's port must be a number from 1 to 65535 (an IPv6 host goes in brackets)",
            ));
        }
    };
    if name.is_empty() {
        return Err(StoreError::misconfigured("the URL has a port but no host"));
    }
    let name = decode(name)?;
    Ok(Host { name, port })
}

fn parameter(text: &str) -> Result<(String, String), StoreError> {
    let (name, value) = text.split_once('=').ok_or_else(|| {
        StoreError::misconfigured("each URL parameter must be name=value; write `&` in one as %26")
    })?;
    Ok((decode(name)?, decode(value)?))
}

fn decode(text: &str) -> Result<String, StoreError> {
    match percent_decode_str(text).decode_utf8() {
        Ok(text) => Ok(text.into_owned()),
        Err(_) => Err(StoreError::misconfigured(
            "the URL has a %-escape that is not UTF-8; write `%` itself as %25",
        )),
    }
}

#[cfg(test)]
mod tests {
    use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_url_comes_apart() {
        let text = "Redis+Sentinel://me:p:@ss@one:1, [::1]:2,three/a%2Fb/2?Namespace=a=b&";
        let mut url: StoreUrl = text.parse().unwrap();
        let hosts: Vec<_> = url
            .hosts
            .iter()
            .map(|host| (&*host.name, host.port))
            .collect();
        assert_eq!(hosts, [("one", Some(1)), ("::1", Some(2)), ("three", None)]);
        assert_eq!(
            (url.user.as_deref(), url.password.as_deref()),
            (Some("me"), Some("p:@ss"))
        );
        assert_eq!(url.path, "a/b/2");
        assert!(url.finish().is_err());
        assert_eq!(url.take("namespace").unwrap(), "a=b");
        url.finish().unwrap();
    }

    #[test]
    fn a_sqlite_url_is_all_path() {
        for path in ["locks.db", "/var/me@home/locks.db", "C:/locks.db"] {
            assert_eq!(
                format!("sqlite://{path}").parse::<StoreUrl>().unwrap().path,
                path
            );
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(3000))]

        #[test]
        fn any_text_is_parsed_or_refused(text in r"(redis://|sqlite://)?([:/@?&=%,\[\]0a]|\PC){0,24}") {
            if let Err(error) = text.parse::<StoreUrl>() {
                prop_assert_eq!(error.kind(), crate::store::StoreErrorKind::Misconfigured);
            }
        }

        #[test]
        fn an_escaped_password_arrives_whole(password in ".{1,20}") {
            let escaped = utf8_percent_encode(&password, NON_ALPHANUMERIC);
            let url: StoreUrl = format!("redis://:{escaped}@host").parse().unwrap();
            prop_assert_eq!(url.password, Some(password));
        }

        #[test]
        fn a_raw_password_reaches_no_other_part(before in "[:/@?&=%,#]{0,4}", after in "[:/@?&=%,#]{0,4}") {
            let shown = match format!("redis://me:{before}zzz{after}@host/0").parse::<StoreUrl>() {
                Ok(url) => format!("{:?}", (url.user, url.hosts, url.path, url.parameters)),
                Err(error) => error.to_string(),
            };
            prop_assert!(!shown.contains("zzz"), "{}", shown);
        }
    }
}

//! The parameters of a Postgres URL.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use sqlx::ConnectOptions;
use sqlx::postgres::{PgConnectOptions, PgSslMode};

use super::super::database::table_name;
use super::super::server::{Servers, take_any};
use super::super::tls::{Destination, Protocol, TlsMode, TlsOptions, Tunnel};
use crate::store::schema::Tables;
use crate::store::{Dialect, StoreError, StoreUrl};

pub(in crate::store::sql) struct PostgresOptions {
    pub servers: Servers<PgConnectOptions>,
    /// Present if a CA is pinned.
    tunnel: Option<Tunnel>,
    /// The address to connect to in place of the host's own.
    hostaddr: Option<String>,
    pub tables: Tables,
    /// Whether the URL says that there is a pooler, which is needed for one that we cannot detect.
    pub pooled: bool,
}

impl PostgresOptions {
    pub fn parse(mut url: StoreUrl) -> Result<Self, StoreError> {
        let mut table = table_name(&mut url);
        if let Some(schema) = take_any(&mut url, &["schema", "currentSchema"])
            && !table.contains('.')
        {
            table = format!("{schema}.{table}");
        }
        let tables = Tables::new(Dialect::Postgres, &table)?;

        let pgbouncer = url.take_parsed("pgbouncer", "true or false", |flag| flag.parse().ok())?;
        let cache = url.take_parsed("statement-cache-capacity", "a number", |capacity| {
            capacity.parse::<usize>().ok()
        })?;
        // Standbys are passed over in any case.
        url.take_parsed(
            "target_session_attrs",
            "read-write, primary or any",
            |kind| matches!(kind, "read-write" | "primary" | "any").then_some(()),
        )?;

        let mut tls = TlsOptions::take(&mut url)?;
        // sqlx has no channel binding. A full check of the certificate keeps out the same impostor.
        let binding = url.take_parsed("channel_binding", "disable, prefer or require", |mode| {
            matches!(mode, "disable" | "prefer" | "require").then_some(mode == "require")
        })?;
        tls.demand((binding == Some(true)).then_some(TlsMode::VerifyFull))?;
        tls.fill_from_environment()?;
        let tunnel = tls.tunnel()?;
        let hostaddr = url.take("hostaddr").or(std::env::var("PGHOSTADDR").ok());
        let hostaddr = hostaddr.filter(|address| !address.is_empty());
        let mode = tls.mode().map(|mode| match mode {
            TlsMode::Disable => "disable",
            TlsMode::Prefer => "prefer",
            TlsMode::Require => "require",
            TlsMode::VerifyCa => "verify-ca",
            TlsMode::VerifyFull => "verify-full",
        });
        let has_ca_file = tls.ca_file().is_some();
        let common = [
            ("sslmode", mode.map(str::to_owned)),
            ("sslrootcert", tls.ca_file().map(str::to_owned)),
            ("sslcert", tls.certificate),
            ("sslkey", tls.key),
            ("hostaddr", hostaddr.clone()),
            ("application_name", url.take("application_name")),
            ("options", url.take("options")),
        ];
        let servers = Servers::take(&mut url, |url, host, port| {
            let own = [
                ("host", host.map(str::to_owned)),
                ("port", port.map(|port| port.to_string())),
                ("user", url.user.clone()),
                ("password", Some(password(url))),
                (
                    "dbname",
                    Some(url.path.clone()).filter(|name| !name.is_empty()),
                ),
            ];
            // sqlx would take `PGSSLROOTCERT=system` for the name of a file.
            server(own.iter().chain(&common)).map(|options| match has_ca_file {
                true => options,
                false => options.ssl_root_cert_from_pem(Vec::new()),
            })
        })?;
        url.finish()?;
        Ok(Self {
            servers,
            tunnel,
            hostaddr,
            tables,
            pooled: pgbouncer == Some(true) || cache == Some(0),
        })
    }

    /// Calls `connect` with the options that lead to `server`, through the tunnel if there is one.
    pub async fn reach<T, F>(
        &self,
        server: &PgConnectOptions,
        connect: impl FnOnce(PgConnectOptions) -> F,
    ) -> sqlx::Result<T>
    where
        F: Future<Output = sqlx::Result<T>>,
    {
        let (host, options) = (server.get_host(), server.clone());
        let is_tcp = server.get_socket().is_none() && !host.starts_with('/');
        let Some(tunnel) = self.tunnel.as_ref().filter(|_| is_tcp) else {
            return connect(options).await;
        };
        let destination = Destination {
            host,
            address: self.hostaddr.as_deref().unwrap_or(host),
            port: server.get_port(),
            protocol: Protocol::Postgres,
        };
        let options = options.ssl_mode(PgSslMode::Disable);
        tunnel
            .connect(destination, |socket| connect(options.socket(socket)))
            .await
    }
}

/// Given none, sqlx would read `.pgpass`, and log any malformed line of it with its password.
fn password(url: &StoreUrl) -> String {
    let password = url.password.clone();
    password
        .or_else(|| std::env::var("PGPASSWORD").ok())
        .unwrap_or_default()
}

/// Goes through sqlx's own URL, which fills the gaps from the `PG*` variables.
fn server<'a>(
    parameters: impl Iterator<Item = &'a (&'a str, Option<String>)>,
) -> Result<PgConnectOptions, StoreError> {
    let given = parameters.filter_map(|(name, value)| {
        let value = utf8_percent_encode(value.as_ref()?, NON_ALPHANUMERIC);
        Some(format!("{name}={value}&"))
    });
    let url = format!("postgres://?{}", given.collect::<String>());
    let options: PgConnectOptions = url.parse().map_err(StoreError::misconfigured)?;
    // PgBouncer refuses a login that names `extra_float_digits`.
    Ok(options.extra_float_digits(None).disable_statement_logging())
}

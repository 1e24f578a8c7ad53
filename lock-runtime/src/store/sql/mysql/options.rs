//! The parameters of a MySQL URL, and connecting by them.

use sqlx::mysql::{MySqlConnectOptions, MySqlSslMode};
use sqlx::{ConnectOptions, MySqlConnection};

use crate::store::sql::server::Servers;
use crate::store::sql::tls::{Destination, Protocol, TlsMode, TlsOptions, Tunnel};
use crate::store::{StoreError, StoreUrl};

pub(in crate::store::sql) struct MySqlOptions {
    pub servers: Servers<MySqlConnectOptions>,
    /// Present if a CA is pinned.
    tunnel: Option<Tunnel>,
    password: String,
}

impl MySqlOptions {
    pub fn parse(mut url: StoreUrl) -> Result<Self, StoreError> {
        let tls = TlsOptions::take(&mut url)?;
        let base = secured(MySqlConnectOptions::new(), &tls).disable_statement_logging();
        // These suit the application's queries. Ours send only bytes and numbers, and prepare
        // nothing.
        for name in [
            "charset",
            "collation",
            "timezone",
            "time-zone",
            "statement-cache-capacity",
        ] {
            url.take(name);
        }
        let servers = Servers::take(&mut url, |url, host, port| {
            let mut options = match host {
                Some(socket) if socket.starts_with('/') => base.clone().socket(socket),
                Some(host) => base.clone().host(host),
                None => base.clone(),
            };
            if let Some(port) = port {
                options = options.port(port);
            }
            if let Some(user) = &url.user {
                options = options.username(user);
            }
            if let Some(password) = &url.password {
                options = options.password(password);
            }
            if !url.path.is_empty() {
                options = options.database(&url.path);
            }
            Ok(options)
        })?;
        url.finish()?;
        Ok(Self {
            servers,
            tunnel: tls.tunnel()?,
            password: url.password.unwrap_or_default(),
        })
    }

    /// Connects to `server`, through the tunnel if there is one.
    pub async fn reach(&self, server: &MySqlConnectOptions) -> sqlx::Result<MySqlConnection> {
        let Some(tunnel) = self
            .tunnel
            .as_ref()
            .filter(|_| server.get_socket().is_none())
        else {
            return server.connect().await;
        };
        let host = server.get_host();
        let destination = Destination {
            host,
            address: host,
            port: server.get_port(),
            protocol: Protocol::MySql {
                password: &self.password,
            },
        };
        let options = server.clone().ssl_mode(MySqlSslMode::Disabled);
        let connect = |socket| async move { options.socket(socket).connect().await };
        tunnel.connect(destination, connect).await
    }
}

fn secured(mut options: MySqlConnectOptions, tls: &TlsOptions) -> MySqlConnectOptions {
    if let Some(ca) = tls.ca_file() {
        options = options.ssl_ca(ca);
    }
    if let Some(certificate) = &tls.certificate {
        options = options.ssl_client_cert(certificate);
    }
    if let Some(key) = &tls.key {
        options = options.ssl_client_key(key);
    }
    options.ssl_mode(match tls.mode() {
        Some(TlsMode::Disable) => MySqlSslMode::Disabled,
        Some(TlsMode::Prefer) | None => MySqlSslMode::Preferred,
        Some(TlsMode::Require) => MySqlSslMode::Required,
        Some(TlsMode::VerifyCa) => MySqlSslMode::VerifyCa,
        Some(TlsMode::VerifyFull) => MySqlSslMode::VerifyIdentity,
    })
}

//! Opening a connection, and one exchange on it.
//!
//! The crate's `ConnectionManager` is not used, because it keeps a connection after a timeout or a
//! `READONLY`, and shares it between tasks, which one `WAIT` would all block.

use std::fmt;
use std::time::Duration;

use redis::aio::{MultiplexedConnection, PubSub};
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, ConnectionAddr, FromRedisValue, IntoConnectionInfo, Pipeline,
    RedisConnectionInfo, RedisResult, Value,
};

use super::error::explain;
use super::tls::Tls;
use crate::store::StoreError;

/// Shorter than the engine's own timeout, whose error could not name the server.
const TIMEOUT: Duration = Duration::from_millis(2500);

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Address {
    host: String,
    port: u16,
}

impl Address {
    pub fn new(host: &str, port: u16) -> Self {
        let host = host.to_owned();
        Self { host, port }
    }

    /// Completes an address that this server has announced. An empty host means its own.
    pub fn resolve(&self, host: &str, port: u16) -> Self {
        Self::new(if host.is_empty() { &self.host } else { host }, port)
    }

    /// Reads a reply, or explains the error in it.
    pub fn read<T: FromRedisValue>(&self, reply: Value) -> Result<T, StoreError> {
        let read = || Ok(redis::from_redis_value(reply.extract_error()?)?);
        read().map_err(|error| explain(self, &error))
    }

    /// Limits the time of a step, and explains its failure.
    pub async fn within_timeout<T>(
        &self,
        step: impl Future<Output = RedisResult<T>>,
    ) -> Result<T, StoreError> {
        match tokio::time::timeout(TIMEOUT, step).await {
            Ok(result) => result.map_err(|error| explain(self, &error)),
            Err(_) => Err(StoreError::timed_out(TIMEOUT).at(self)),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') {
            write!(f, "[{host}]:{port}")
        } else {
            write!(f, "{host}:{port}")
        }
    }
}

#[derive(Clone)]
pub(super) struct Connector {
    pub login: RedisConnectionInfo,
    pub tls: Option<Tls>,
}

impl Connector {
    pub async fn connect(&self, address: &Address) -> Result<Connection, StoreError> {
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None);
        let client = self.client(address)?;
        let connecting = client.get_multiplexed_async_connection_with_config(&config);
        Ok(Connection {
            connection: address.within_timeout(connecting).await?,
            address: address.clone(),
        })
    }

    pub async fn connect_pubsub(&self, address: &Address) -> Result<PubSub, StoreError> {
        let client = self.client(address)?;
        address.within_timeout(client.get_async_pubsub()).await
    }

    fn client(&self, Address { host, port }: &Address) -> Result<redis::Client, StoreError> {
        let build = || {
            let plain = ConnectionAddr::Tcp(host.clone(), *port)
                .into_connection_info()?
                .set_redis_settings(self.login.clone())
                .set_tcp_settings(TcpSettings::default().set_nodelay(true));
            match &self.tls {
                Some(tls) => tls.client(plain, host, *port),
                None => redis::Client::open(plain),
            }
        };
        build().map_err(StoreError::misconfigured)
    }
}

/// A connection that one task uses at a time. After a failed or dropped exchange it is dropped too.
pub(super) struct Connection {
    connection: MultiplexedConnection,
    address: Address,
}

impl Connection {
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Returns a reply for each command. An error reply is a value like any other.
    pub async fn exchange(&mut self, commands: &Pipeline) -> Result<Vec<Value>, StoreError> {
        if commands.is_empty() {
            return Ok(Vec::new());
        }
        let sending = self
            .connection
            .send_packed_commands(commands, 0, commands.len());
        self.address.within_timeout(sending).await
    }

    /// Reads the replies as a tuple, and fails if any is an error.
    pub async fn query<T: FromRedisValue>(&mut self, commands: &Pipeline) -> Result<T, StoreError> {
        let replies = self.exchange(commands).await?;
        self.address.read(Value::Array(replies))
    }
}

//! Finds the server, opens connections to it and refuses one that is unsafe for locks.
//!
//! Nothing outside this file depends on how many servers there are or how they are reached.

use crate::errors::{from_client, too_old};
use crate::layout::LockKey;
use dlock_core::backend::Endpoint;
use dlock_core::{Error, ErrorKind, Result};
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, FromRedisValue, InfoDict,
    IntoConnectionInfo, ProtocolVersion, PushInfo, PushKind, RedisConnectionInfo, RedisResult,
    Value,
};
use std::collections::HashMap;
use std::time::Duration;
use tokio::sync::watch;

/// How many keys one `SCAN` looks at.
const SCAN_COUNT: usize = 1000;

#[derive(Clone)]
pub(crate) struct Server {
    client: Client,
    allow_eviction: bool,
    pub timeout: Duration,
}

impl Server {
    pub fn new(mut endpoint: Endpoint) -> Result<Self> {
        if endpoint.scheme != "redis" {
            let scheme = &endpoint.scheme;
            return Err(Error::config(format!(
                "the Redis backend takes redis://, not {scheme}://"
            )));
        }
        let allow_eviction = endpoint.take_parsed("allow_eviction")?.unwrap_or(false);
        endpoint.finish()?;
        let [(host, port)] = &endpoint.hosts[..] else {
            return Err(Error::config("a redis:// URL names exactly one host"));
        };
        let database = match &endpoint.path[..] {
            "" => Ok(0),
            path => path.parse::<u16>(),
        };
        let database = database
            .map_err(|_| Error::config("the path of a redis:// URL is a database's number"))?;
        let mut login = RedisConnectionInfo::default()
            .set_protocol(ProtocolVersion::RESP3)
            .set_skip_set_lib_name()
            .set_db(database.into());
        // Without a password, the client would ignore the user and act as `default`.
        if endpoint.user.is_some() || endpoint.password.is_some() {
            login = login
                .set_username(endpoint.user.as_deref().unwrap_or("default"))
                .set_password(endpoint.password.as_deref().unwrap_or_default());
        }
        let address = ConnectionAddr::Tcp(host.clone(), port.unwrap_or(6379));
        let info = address.into_connection_info().map_err(from_client)?.set_redis_settings(login);
        let client = Client::open(info.set_tcp_settings(TcpSettings::default().set_nodelay(true)));
        Ok(Self { client: client.map_err(from_client)?, allow_eviction, timeout: endpoint.timeout })
    }

    /// Keys of one shard can be in one script, and draw from the counter in the slot of that
    /// number. A single server is one shard.
    pub fn shard(&self, _key: &LockKey) -> u16 {
        0
    }

    /// Opens a connection on the current runtime, which passes on each message published to it.
    pub async fn open(&self, hear: impl Fn(&[u8]) + Send + Sync + 'static) -> Result<Connection> {
        let (close, closed) = watch::channel(false);
        let on_push = move |push: PushInfo| {
            match (push.kind, &push.data[..]) {
                (PushKind::Message, [_, Value::BulkString(message)]) => hear(message),
                (PushKind::Disconnection, _) => drop(close.send_replace(true)),
                _ => {}
            }
            Ok::<_, ()>(())
        };
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None)
            .set_push_sender(on_push);
        let opened = self.client.get_multiplexed_async_connection_with_config(&config).await;
        Ok(Connection { inner: opened.map_err(from_client)?, closed })
    }

    /// Bounds a step that no batch's timeout covers.
    pub async fn in_time<T>(&self, step: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::time::timeout(self.timeout, step).await.unwrap_or_else(|_| {
            Err(Error::unavailable(format!("Redis did not answer within {:?}", self.timeout)))
        })
    }

    /// Refuses a server that cannot keep locks.
    pub async fn vet(&self, connection: &mut Connection) -> Result<()> {
        let hello: HashMap<String, Value> = connection.ask(&redis::cmd("HELLO")).await?;
        let field = |name| hello.get(name).and_then(|text| String::from_redis_value_ref(text).ok());
        let [version, mode, role] = ["version", "mode", "role"].map(field);
        vet_identity(&version.unwrap_or_default(), mode.as_deref(), role.as_deref())?;
        if self.allow_eviction {
            return Ok(());
        }
        let memory = connection.ask::<InfoDict>(redis::cmd("INFO").arg("memory")).await;
        let memory = memory.map_err(|error| match error.kind() {
            ErrorKind::Denied => Error::new(
                ErrorKind::Denied,
                "this Redis user may not run INFO, which tells whether the server can evict locks; \
                 grant it `+info`, or accept the risk with `?allow_eviction=true`",
            ),
            _ => error,
        })?;
        match memory.get::<String>("maxmemory_policy") {
            Some(policy) if policy != "noeviction" && memory.get("maxmemory") != Some(0u64) => {
                Err(Error::config(format!(
                    "this Redis can evict a held lock, because its maxmemory-policy is {policy:?}; \
                     set that to `noeviction`, or accept the risk with `?allow_eviction=true`"
                )))
            }
            _ => Ok(()),
        }
    }
}

fn vet_identity(version: &str, mode: Option<&str>, role: Option<&str>) -> Result<()> {
    let major = version.split('.').next().and_then(|major| major.parse::<u32>().ok());
    if major.is_some_and(|major| major < 7) {
        Err(too_old(&version.escape_debug().to_string()))
    } else if let Some(mode @ ("cluster" | "sentinel")) = mode {
        Err(Error::config(format!(
            "this Redis runs in {mode} mode; a redis:// URL needs a standalone server"
        )))
    } else if role == Some("replica") {
        Err(Error::config(
            "this Redis is a replica, which cannot keep locks; connect to its primary",
        ))
    } else {
        Ok(())
    }
}

pub(crate) struct Connection {
    inner: MultiplexedConnection,
    closed: watch::Receiver<bool>,
}

impl Connection {
    pub fn is_closed(&self) -> bool {
        *self.closed.borrow()
    }

    /// Resolves once the other end has closed the connection.
    pub async fn closed(&mut self) {
        let _ = self.closed.wait_for(|closed| *closed).await;
    }

    /// Sends a command whose keys are all of one shard.
    pub async fn send<T: FromRedisValue>(&mut self, command: &Cmd) -> RedisResult<T> {
        command.query_async(&mut self.inner).await
    }

    async fn ask<T: FromRedisValue>(&mut self, command: &Cmd) -> Result<T> {
        self.send(command).await.map_err(from_client)
    }

    /// Subscribes, and proves that this user may also publish.
    pub async fn subscribe(&mut self, channel: &str) -> Result<()> {
        self.inner.subscribe(channel).await.map_err(from_client)?;
        self.ask(redis::cmd("PUBLISH").arg(channel).arg("")).await
    }

    /// Proves that the server is there. A refusal does that as well as an answer.
    pub async fn ping(&mut self) -> Result<()> {
        self.inner.send_packed_command(&redis::cmd("PING")).await.map(drop).map_err(from_client)
    }

    /// Gives the next cursor, if any, and some of the keys that match.
    pub async fn scan(
        &mut self,
        pattern: &str,
        cursor: Option<&str>,
    ) -> Result<(Option<String>, Vec<Vec<u8>>)> {
        let cursor = cursor.map_or(Ok(0), str::parse::<u64>);
        let cursor = cursor.map_err(|_| Error::config("the cursor is not from a Redis listing"))?;
        let mut scan = redis::cmd("SCAN");
        scan.arg(cursor).arg("MATCH").arg(pattern).arg("COUNT").arg(SCAN_COUNT);
        let (next, keys): (String, _) = self.ask(&scan).await?;
        Ok((Some(next).filter(|next| next != "0"), keys))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_before_seven_are_refused_with_the_cure() {
        let vet = |version| vet_identity(version, Some("standalone"), Some("master"));
        let refusal = vet("6.2.14").unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Config);
        assert_eq!(refusal.to_string(), "the server is Redis 6.2.14; upgrade it to 7.0 or later");
        assert!(vet("7.0.0").is_ok() && vet("10.1.0").is_ok());
    }
}

//! Finds the server, opens connections to it and refuses one that is unsafe for locks.
//!
//! Nothing outside this file and `connection` depends on how many servers there are or how they are reached.

use crate::connection::Connection;
use crate::errors::too_old;
use crate::layout::LockKey;
use dlock_core::backend::Endpoint;
use dlock_core::{Error, ErrorKind, Result};
use redis::{Cmd, FromRedisValue, InfoDict, Value};
use std::collections::HashMap;
use std::time::Duration;

/// How many keys one `SCAN` looks at.
const SCAN_COUNT: usize = 1000;

#[derive(Clone)]
pub(crate) struct Server {
    host: String,
    port: u16,
    /// What each connection starts with.
    greeting: Vec<Cmd>,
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
        let mut hello = redis::cmd("HELLO");
        hello.arg(3);
        if endpoint.user.is_some() || endpoint.password.is_some() {
            hello.arg("AUTH").arg(endpoint.user.as_deref().unwrap_or("default"));
            hello.arg(endpoint.password.as_deref().unwrap_or_default());
        }
        let select = (database != 0).then(|| redis::cmd("SELECT").arg(database).clone());
        Ok(Self {
            host: host.clone(),
            port: port.unwrap_or(6379),
            greeting: [hello].into_iter().chain(select).collect(),
            allow_eviction,
            timeout: endpoint.timeout,
        })
    }

    /// Keys of one shard can be in one script, and draw from the counter in the slot of that
    /// number. A single server is one shard.
    pub fn shard(&self, _key: &LockKey) -> u16 {
        0
    }

    /// Opens a connection on the current runtime.
    pub async fn open(&self) -> Result<Connection> {
        let mut connection = Connection::dial(&self.host, self.port).await?;
        for command in &self.greeting {
            connection.ask::<()>(command).await?;
        }
        Ok(connection)
    }

    /// Gives the next cursor, if any, and some of the keys that match.
    pub async fn scan(
        &self,
        connection: &mut Connection,
        pattern: &str,
        cursor: Option<&str>,
    ) -> Result<(Option<String>, Vec<Vec<u8>>)> {
        let cursor = cursor.map_or(Ok(0), str::parse::<u64>);
        let cursor = cursor.map_err(|_| Error::config("the cursor is not from a Redis listing"))?;
        let mut scan = redis::cmd("SCAN");
        scan.arg(cursor).arg("MATCH").arg(pattern).arg("COUNT").arg(SCAN_COUNT);
        let (next, keys): (String, _) = connection.ask(&scan).await?;
        Ok((Some(next).filter(|next| next != "0"), keys))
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

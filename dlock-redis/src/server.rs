//! One primary, and what this client knows of it.

use crate::connection::Connection;
use crate::health::{Health, Replicas, evicts, vet_identity};
use crate::layout::Layout;
use crate::listener::Inbox;
use crate::settings::{Address, Deployment, Settings};
use dlock_core::{Error, ErrorKind, Result};
use parking_lot::{Mutex, RwLock};
use redis::{Cmd, FromRedisValue, InfoDict, Value};
use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;
use tokio::sync::Notify;

const QUICK_WAIT_MILLIS: u64 = 10;

/// What all of a backend's servers share.
pub(crate) struct Client {
    pub settings: Settings,
    pub layout: Layout,
    pub inbox: Inbox,
    /// Rung by any sign that primaries, replicas or slots have changed.
    pub stale: Notify,
}

pub(crate) struct Server {
    pub client: Arc<Client>,
    pub address: Address,
    pub subscribed: AtomicBool,
    pub slots: RwLock<Vec<RangeInclusive<u16>>>,
    health: Mutex<Health>,
}

impl Server {
    pub fn new(client: Arc<Client>, address: Address, announced: Option<Replicas>) -> Self {
        let mut health = Health::default();
        health.announced = announced;
        let (subscribed, slots) = Default::default();
        Self { client, address, subscribed, slots, health: health.into() }
    }

    pub fn announce(&self, replicas: Option<Replicas>) {
        self.health.lock().announced = replicas;
    }

    /// Opens a connection on the current runtime, and learns the server's state through it.
    pub async fn open(&self) -> Result<Connection> {
        let settings = &self.client.settings;
        let mut connection = settings.open(&self.address).await?;
        let mode = if settings.is_cluster() { "cluster" } else { "standalone" };
        let is_replica = identify(&mut connection, mode).await?;
        self.health.lock().demoted = is_replica;
        if let Some(probe) = self.probe() {
            let info = connection.ask(&probe).await.map_err(|error| match error.kind() {
                ErrorKind::Denied => Error::new(
                    ErrorKind::Denied,
                    "this Redis user may not run INFO, which tells whether the server can evict \
                     locks or has replicas; grant it `+info`, or accept both risks with \
                     `?allow_eviction=true&allow_unreplicated=true`",
                ),
                _ => error,
            })?;
            self.learn(&info);
        }
        Ok(connection)
    }

    /// The question that [`learn`](Self::learn) takes the answer to, unless it is of no concern.
    pub fn probe(&self) -> Option<Cmd> {
        let Settings { allow_eviction, allow_unreplicated, .. } = self.client.settings;
        let wanted = !(allow_eviction && allow_unreplicated);
        wanted.then(|| redis::cmd("INFO").arg("memory").arg("replication").clone())
    }

    pub fn learn(&self, info: &InfoDict) {
        let mut health = self.health.lock();
        health.read(info, Instant::now());
        if health.is_disputed() {
            self.client.stale.notify_one();
        }
    }

    /// Fails if the server was a replica when it was last heard.
    pub fn vet_role(&self) -> Result<()> {
        if !self.health.lock().demoted {
            return Ok(());
        }
        self.client.stale.notify_one();
        Err(Error::unavailable(format!(
            "Redis at {} is a read-only replica, which cannot keep locks; connect to its primary",
            self.address
        )))
    }

    /// Fails if the server must not be given new locks.
    pub fn vet_memory(&self) -> Result<()> {
        match &self.health.lock().eviction {
            Some(policy) if !self.client.settings.allow_eviction => {
                Err(evicts(&self.address, policy))
            }
            _ => Ok(()),
        }
    }

    /// Refuses, when connecting, a primary that cannot keep locks.
    pub fn vet(&self) -> Result<()> {
        self.vet_role().map_err(|error| match self.client.settings.deployment {
            Deployment::Standalone => Error::config(error.to_string()),
            _ => error,
        })?;
        self.vet_memory()
    }

    /// How many replicas must acknowledge a grant, renewal or mark.
    pub fn witnesses(&self) -> usize {
        if self.client.settings.allow_unreplicated { 0 } else { self.health.lock().witnesses() }
    }

    /// A short wait for the replicas, if there are any, to [chase](Connection::chase) a script
    /// with. It mostly saves [`confirm`](Self::confirm) its round trip.
    pub fn quick_confirmation(&self) -> Option<Cmd> {
        let wanted = self.witnesses();
        (wanted > 0).then(|| redis::cmd("WAIT").arg(wanted).arg(QUICK_WAIT_MILLIS).take())
    }

    /// Waits until the replicas have all that this connection has written. The outer error is the
    /// connection's.
    pub async fn confirm(&self, connection: &mut Connection, wanted: usize) -> Result<Result<()>> {
        if matches!(connection.chased(), Some(&Value::Int(count)) if count >= wanted as i64) {
            return Ok(Ok(()));
        }
        let patience = (self.client.settings.timeout / 3).as_millis().max(1) as u64;
        let acknowledged: usize =
            connection.ask(redis::cmd("WAIT").arg(wanted).arg(patience)).await?;
        if acknowledged >= wanted {
            return Ok(Ok(()));
        }
        self.client.stale.notify_one();
        Ok(Err(Error::unavailable(format!(
            "only {acknowledged} of {wanted} replicas of Redis at {} acknowledged within \
             {patience}ms, so a failover could lose the lock; mend the replication, or accept the \
             risk with `?allow_unreplicated=true`",
            self.address
        ))))
    }

    /// Says what about this server could lose a lock.
    pub async fn warnings(&self) -> Result<Vec<String>> {
        let mut connection = self.open().await?;
        let mut config = redis::cmd("CONFIG");
        config.arg("GET").arg("appendonly").arg("appendfsync");
        let config = connection.ask::<HashMap<String, String>>(&config).await.unwrap_or_default();
        let is = |name, value: &str| config.get(name).is_some_and(|found| found == value);
        let (health, mut risks) = (self.health.lock(), Vec::new());
        if !(is("appendonly", "yes") && is("appendfsync", "always")) {
            let doubt = if config.is_empty() { "will not say whether it loses" } else { "loses" };
            risks.push(format!(
                "{doubt} locks in a crash; `appendonly yes` and `appendfsync always` keep them"
            ));
        }
        if let Some(policy) = &health.eviction {
            risks.push(format!(
                "can evict a held lock, because its maxmemory-policy is {policy:?}; set that to \
                 `noeviction`"
            ));
        }
        if self.client.settings.allow_unreplicated && health.witnesses() > 0 {
            risks.push("can lose a lock in a failover; remove `allow_unreplicated`".into());
        }
        if self.probe().is_none() {
            risks.push(
                "is not checked for eviction or replicas; remove `allow_eviction` and \
                 `allow_unreplicated`"
                    .into(),
            );
        }
        Ok(risks.iter().map(|risk| format!("Redis at {} {risk}", self.address)).collect())
    }
}

/// Refuses a server that is too old or not in this mode, and says whether it is a replica.
pub(crate) async fn identify(connection: &mut Connection, expected: &str) -> Result<bool> {
    let hello: HashMap<String, Value> = connection.ask(&redis::cmd("HELLO")).await?;
    let field = |name| hello.get(name).and_then(|text| String::from_redis_value_ref(text).ok());
    let [version, mode, role] = ["version", "mode", "role"].map(field);
    vet_identity(&version.unwrap_or_default(), mode.as_deref(), expected)?;
    Ok(role.as_deref() == Some("replica"))
}

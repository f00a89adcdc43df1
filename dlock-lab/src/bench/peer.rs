//! What a lock must offer to be measured.

use super::site::{Access, Backend};
use super::workload::{Keys, Workload};
use super::{Result, Section, async_trait, etcd, interfaces, local, redis, sql, zookeeper};
use dlock::Mode;
use futures_util::future::{BoxFuture, FutureExt};
use std::sync::Arc;

/// One client of a lock, with connections of its own.
#[async_trait]
pub(super) trait Client: Send + Sync + 'static {
    /// Takes the lock of this number, runs the section and releases.
    async fn cycle(&self, key: u64, section: &mut Section) -> Result<()>;

    /// Whether `cycle` blocks, and so needs a thread for each task.
    fn blocks(&self) -> bool {
        false
    }

    /// Finishes whatever would otherwise run on into the next measurement.
    async fn close(&self) {}
}

/// The name that every peer gives the lock of this number.
pub(super) fn key_name(key: u64) -> String {
    format!("bench:{key}")
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// dlock with its defaults, awaiting each release.
    Subject,
    /// dlock through another interface. It runs only where its own cost shows: without contention.
    Interface,
    /// Another lock, which ratios are taken to.
    Rival,
}

type Connect = dyn Fn(Access) -> BoxFuture<'static, Result<Arc<dyn Client>>>;

/// One row of the table.
pub(super) struct Peer {
    pub name: String,
    pub role: Role,
    pub connect: Box<Connect>,
    /// It has the workload's mode. Without it, it takes plain locks.
    has_mode: bool,
}

impl Peer {
    pub fn rival<C, F>(name: &str, connect: impl Fn(Access) -> F + 'static) -> Self
    where
        C: Client,
        F: Future<Output = Result<C>> + Send + 'static,
    {
        let share = |client: C| Arc::new(client) as Arc<dyn Client>;
        let connect = move |access| connect(access).map(move |client| client.map(share)).boxed();
        Self { name: name.into(), role: Role::Rival, connect: Box::new(connect), has_mode: false }
    }

    pub fn role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    pub fn has_mode(self, has_mode: bool) -> Self {
        Self { has_mode, ..self }
    }
}

/// The locks that take part in a workload, dlock first.
pub(super) fn list(access: &Access, workload: Workload) -> Vec<Peer> {
    let (shape, mut peers) = (workload.shape(), interfaces::peers());
    peers.retain(|peer| peer.role != Role::Interface || shape.keys == Keys::Fresh);
    peers.extend(match access.backend {
        Backend::Redis => redis::alone(),
        Backend::RedisCluster => redis::cluster(),
        Backend::RedisReplica => redis::replicated(),
        Backend::Etcd => etcd::peers(),
        Backend::Zk => zookeeper::peers(),
        Backend::Postgres => sql::postgres(shape.mode),
        Backend::Mysql => sql::mysql(),
        Backend::Local => local::peers(shape.mode),
    });
    for peer in peers.iter_mut().filter(|peer| shape.mode != Mode::Exclusive && !peer.has_mode) {
        peer.name += " (exclusive)";
    }
    peers
}

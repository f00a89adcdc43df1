//! The `DistributedLock` that a `Locker` drives.

use crate::errors::garbled;
use crate::layout::Layout;
use crate::listener::{Inbox, Listener};
use crate::op::{Action, LockOp, Op, Reply};
use crate::server::Server;
use crate::transport::Sender;
use dlock_core::backend::{
    Batcher, Capabilities, DistributedLock, Endpoint, Lease, Limits, Notices, Recheck, Removal,
    Ticket, Turn, async_trait,
};
use dlock_core::{Key, LockInfo, Page, Result};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

/// The most operations in one script, which keeps Redis from other clients for a few milliseconds
/// at worst.
const BATCH: usize = 256;

/// A client of one Redis server.
pub struct RedisBackend {
    batcher: Batcher<Sender>,
    listener: Listener,
}

impl RedisBackend {
    /// Connects to `redis://[user[:password]@]host[:port][/database]`. The backend does not depend
    /// on the runtime that this is called from.
    ///
    /// # Errors
    /// - `Config` for a wrong URL, a replica, a cluster node, a server older than 7.0, or one that
    ///   can evict keys. The option `allow_eviction=true` accepts the last.
    /// - `Denied` if the server refuses the login.
    /// - `Unavailable` if it does not answer within the endpoint's timeout.
    pub async fn connect(endpoint: Endpoint) -> Result<Self> {
        let layout = Layout::new(&endpoint.namespace);
        let server = Server::new(endpoint)?;
        let inbox = Arc::new(Inbox::new(layout.clone()));
        let listener = Listener::start(server.clone(), inbox.clone()).await?;
        let limits = Limits { batch: BATCH, in_flight: 2, timeout: server.timeout };
        Ok(Self { batcher: Batcher::new(Sender::new(server, layout, inbox), limits), listener })
    }

    fn sender(&self) -> &Sender {
        self.batcher.transport()
    }

    fn op(&self, name: &str, action: Action) -> Op {
        Op::Lock(LockOp { key: self.sender().layout.lock(name), action })
    }

    fn submit(&self, name: &str, action: Action) -> impl Future<Output = Result<Reply>> + use<> {
        self.batcher.submit(self.op(name, action))
    }

    async fn turn(&self, ticket: &Ticket, action: fn(Ticket) -> Action) -> Result<Turn> {
        let lease = Some(Lease::fresh(ticket.lease()));
        match self.submit(ticket.key().as_str(), action(ticket.clone())).await? {
            Reply::Granted { order } => Ok(Turn::Granted { order, lease }),
            Reply::Queued { holder, recheck } => {
                let subscribed = self.sender().inbox.is_subscribed();
                let recheck = if subscribed { recheck } else { Recheck::Poll };
                Ok(Turn::Queued { holder, lease, recheck })
            }
            Reply::Absent { holder } => Ok(Turn::Absent { holder }),
            _ => Err(garbled()),
        }
    }

    async fn verdict(&self, key: &Key, action: Action) -> Result<bool> {
        self.submit(key.as_str(), action).await.and_then(verdict)
    }

    /// Submits at once, so that calls made together share a batch.
    fn describe(&self, name: &str) -> impl Future<Output = Result<LockInfo>> + use<> {
        let (reply, key) = (self.submit(name, Action::Inspect), name.to_owned());
        async move {
            match reply.await? {
                Reply::Tickets(info) => Ok(LockInfo { key, ..*info }),
                _ => Err(garbled()),
            }
        }
    }
}

fn verdict(reply: Reply) -> Result<bool> {
    match reply {
        Reply::Verdict(yes) => Ok(yes),
        _ => Err(garbled()),
    }
}

#[async_trait]
impl DistributedLock for RedisBackend {
    fn name(&self) -> &'static str {
        "redis"
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::ALL
    }

    fn attach(&self, notices: Notices) {
        let _ = self.sender().inbox.notices.set(notices);
    }

    async fn try_enter(&self, ticket: &Ticket) -> Result<Turn> {
        self.turn(ticket, Action::Try).await
    }

    async fn enter(&self, ticket: &Ticket) -> Result<Turn> {
        self.turn(ticket, Action::Enter).await
    }

    async fn check(&self, ticket: &Ticket) -> Result<Turn> {
        self.turn(ticket, Action::Check).await
    }

    async fn renew(&self, tickets: &[Ticket]) -> Vec<Result<Option<Lease>>> {
        let submit =
            |ticket: &Ticket| self.submit(ticket.key().as_str(), Action::Renew(ticket.clone()));
        let replies: Vec<_> = tickets.iter().map(submit).collect();
        let mut leases = Vec::with_capacity(tickets.len());
        for (ticket, reply) in tickets.iter().zip(replies) {
            leases.push(reply.await.and_then(|reply| match reply {
                Reply::Renewed | Reply::Granted { .. } | Reply::Queued { .. } => {
                    Ok(Some(Lease::fresh(ticket.lease())))
                }
                Reply::Absent { .. } => Ok(None),
                _ => Err(garbled()),
            }));
        }
        leases
    }

    async fn remove(&self, ticket: &Ticket) -> Result<bool> {
        self.verdict(ticket.key(), Action::Remove(ticket.clone())).await
    }

    fn start_removal(&self, removal: Removal) {
        let ticket = removal.ticket();
        let op = self.op(ticket.key().as_str(), Action::Remove(ticket.clone()));
        self.batcher.submit_then(op, |reply| removal.finish(reply.and_then(verdict)));
    }

    async fn is_marked(&self, ticket: &Ticket) -> Result<bool> {
        let key = self.sender().layout.lock(ticket.key().as_str());
        self.batcher.submit(Op::IsMarked(key)).await.and_then(verdict)
    }

    async fn mark(&self, ticket: &Ticket, keep: Duration, remove: bool) -> Result<bool> {
        self.verdict(ticket.key(), Action::Mark { ticket: ticket.clone(), keep, remove }).await
    }

    async fn inspect(&self, key: &Key) -> Result<LockInfo> {
        self.describe(key.as_str()).await
    }

    async fn list(&self, prefix: &str, cursor: Option<&str>) -> Result<Page> {
        let layout = &self.sender().layout;
        let scan = Op::Scan { pattern: layout.pattern(prefix), cursor: cursor.map(Into::into) };
        let Reply::Keys { next, keys } = self.batcher.submit(scan).await? else {
            return Err(garbled());
        };
        let names = keys.iter().filter_map(|key| layout.name(str::from_utf8(key).ok()?));
        let replies: Vec<_> = names.map(|name| self.describe(name)).collect();
        let mut locks = Vec::new();
        for reply in replies {
            let info = reply.await?;
            // Outside a namespace, a foreign value that no one waits for is just the user's data.
            let held =
                info.holders.iter().any(|holder| holder.token.is_some() || !layout.is_bare());
            if held || !info.waiters.is_empty() {
                locks.push(info);
            }
        }
        Ok(Page { locks, next })
    }

    async fn force_release(&self, key: &Key, order: u64) -> Result<bool> {
        self.verdict(key, Action::Force { order }).await
    }

    async fn close(&self) {
        self.listener.stop();
        self.batcher.disconnect();
    }
}

impl fmt::Debug for RedisBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisBackend").finish_non_exhaustive()
    }
}

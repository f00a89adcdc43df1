//! The backend's operations.

use crate::errors::malformed;
use crate::inspect;
use crate::layout::Layout;
use crate::leases::{Leases, round};
use crate::link::Link;
use crate::transport::{Op, Outcome, STEPS, Transactions, by_revision};
use crate::version;
use crate::watcher::{Target, Watch, Watcher};
use dlock_core::backend::{
    Batcher, Capabilities, DistributedLock, Endpoint, Host, Landing, Lease, Limits, Notices,
    Recheck, Removal, Session, SessionServer, Sessions, Ticket, Tls, Turn, async_trait, blockers,
};
use dlock_core::{Error, Key, LockInfo, Page, Result};
use etcd_client::{
    Compare, CompareOp, ConnectOptions, GetOptions, PutOptions, SortOrder, Txn, TxnOp,
    TxnOpResponse,
};
use parking_lot::Mutex;
use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use tokio::task::AbortHandle;

const DEFAULT_PORT: u16 = 2379;
/// etcd closes a connection that pings more often than every 5 s, or while it has no stream.
const PING: Duration = Duration::from_secs(10);

/// Locks on an etcd cluster, which exclude `etcdctl lock` and Go's `concurrency.Mutex`.
pub struct EtcdBackend {
    link: Arc<Link>,
    batcher: Batcher<Transactions>,
    sessions: Sessions<Leases>,
    watcher: Arc<Watcher>,
    watching: OnceLock<AbortHandle>,
}

/// What the backend keeps with each ticket.
struct Note {
    session: Arc<Session<Leases>>,
    revision: OnceLock<i64>,
    /// `None` once the ticket is leaving.
    watches: Mutex<Option<Watches>>,
}

#[derive(Default)]
struct Watches {
    own: Option<Watch>,
    ahead: Option<Watch>,
}

impl EtcdBackend {
    /// Connects to the members that an `etcd://` URL names.
    ///
    /// # Errors
    /// `Config` for a bad URL or TLS file, `Denied` for a refused login or a user who may not read
    /// the namespace, and `Unavailable` if no member with a leader answers.
    pub async fn connect(endpoint: Endpoint) -> Result<Self> {
        let options = ConnectOptions::new().with_keep_alive(PING, PING);
        Self::connect_with(endpoint, options.with_keep_alive_while_idle(false)).await
    }

    /// Does what [`connect`](Self::connect) does, with your own client settings. A login or TLS
    /// options in the URL override them, and requests always require a leader.
    pub async fn connect_with(mut endpoint: Endpoint, mut options: ConnectOptions) -> Result<Self> {
        if let Some(tls) = endpoint.take_tls()? {
            options = with_tls(options, tls)?;
        }
        endpoint.finish()?;
        if endpoint.hosts.is_empty() || !endpoint.path.is_empty() {
            return Err(Error::config(
                "an etcd:// URL has hosts and no path; keep locks apart with `?namespace=`",
            ));
        }
        match (&endpoint.user, &endpoint.password) {
            (Some(user), Some(password)) => options = options.with_user(user, password),
            (None, None) => {}
            _ => return Err(Error::config("an etcd login needs both a user and a password")),
        }
        let (layout, timeout) = (Layout::new(&endpoint.namespace), endpoint.timeout);
        let link = Link::new(endpoint.addresses(DEFAULT_PORT), options, layout, timeout);
        link.control().await?;
        version::require(&link).await?;
        let limits = Limits { batch: STEPS / 2, in_flight: 2, timeout };
        Ok(Self {
            batcher: Batcher::new(Transactions(link.clone()), limits),
            sessions: Sessions::new(Leases(link.clone()), timeout),
            watcher: Watcher::new(link.clone()),
            watching: OnceLock::new(),
            link,
        })
    }

    async fn admit<'a>(&self, ticket: &'a Ticket) -> Result<&'a Note> {
        let session = self.sessions.get(round(ticket.lease())).await?;
        let watches = Mutex::new(Some(Watches::default()));
        ticket.set_note(Note { session, revision: OnceLock::new(), watches });
        note(ticket)
    }

    async fn put(&self, ticket: &Ticket, note: &Note, op: Op) -> Result<Outcome> {
        note.session.guard(ticket, Landing::Late, self.batcher.submit(op)).await
    }

    /// Says where a ticket stands in what was read, and watches for what would change that.
    fn judge(&self, ticket: &Ticket, note: &Note, read: &Outcome) -> Turn {
        let path = self.path(ticket);
        let Some(index) = read.queue.iter().position(|entry| entry.key == path.as_bytes()) else {
            return Turn::Absent { holder: None };
        };
        let (ahead, revision) = (&read.queue[..index], read.queue[index].revision);
        let modes: Vec<_> = ahead.iter().map(|entry| entry.mode).collect();
        let target = match blockers(ticket.mode(), &modes).map(|range| &ahead[range]) {
            None => return self.grant(ticket, note, revision),
            Some([blocker]) => Target::Blocker(blocker.key.clone()),
            Some(_) => Target::Directory,
        };
        self.follow(ticket, note, revision, Some((target, read.revision)));
        let holder = ahead.first().filter(|_| !read.partial).map(|entry| entry.holder.clone());
        Turn::Queued { holder, lease: Some(note.session.lease()), recheck: Recheck::Announced }
    }

    fn grant(&self, ticket: &Ticket, note: &Note, revision: i64) -> Turn {
        self.follow(ticket, note, revision, None);
        Turn::Granted { order: revision as u64, lease: Some(note.session.lease()) }
    }

    fn follow(&self, ticket: &Ticket, note: &Note, revision: i64, ahead: Option<(Target, i64)>) {
        let _ = note.revision.set(revision);
        let Some(watches) = &mut *note.watches.lock() else { return };
        watches.own.get_or_insert_with(|| self.watcher.watch(ticket, Target::Own, revision));
        if watches.ahead.as_ref().map(|watch| &watch.target) != ahead.as_ref().map(|(to, _)| to) {
            watches.ahead = ahead.map(|(target, seen)| self.watcher.watch(ticket, target, seen));
        }
    }

    async fn find(&self, tickets: Vec<&Ticket>, limit: Duration) -> Result<Vec<bool>> {
        let mut found = Vec::with_capacity(tickets.len());
        for tickets in tickets.chunks(STEPS) {
            let reply = self.link.call_within(limit, |to| async move {
                let count = Some(GetOptions::new().with_count_only());
                let steps =
                    tickets.iter().map(|ticket| TxnOp::get(self.path(ticket), count.clone()));
                let steps: Vec<_> = steps.collect();
                to.kv().txn(Txn::new().and_then(steps)).await
            });
            for step in reply.await?.op_responses() {
                let TxnOpResponse::Get(read) = step else { return Err(malformed()) };
                found.push(read.count() > 0);
            }
        }
        Ok(found)
    }

    /// Wraps a request that removes the ticket, so that its lease cannot keep it if that fails.
    async fn leave<T>(
        &self,
        ticket: &Ticket,
        request: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let Some(note) = ticket.note::<Note>() else { return request.await };
        note.watches.lock().take();
        note.session.guard(ticket, Landing::InOrder, request).await
    }

    async fn put_mark(&self, ticket: &Ticket, keep: Duration, remove: bool) -> Result<bool> {
        // The mark's lease starts a request before the mark does.
        let (lease, _) = self.sessions.server().open(round(keep + self.link.timeout)).await?;
        let (mark, id) = (&self.link.layout.mark(ticket.key().as_str()), ticket.id().encode());
        let reply = self.link.call(|to| async move {
            let lasting = Some(PutOptions::new().with_lease(lease.id));
            let mut steps = vec![TxnOp::put(&**mark, id, lasting)];
            steps.extend(remove.then(|| TxnOp::delete(self.path(ticket), None)));
            let live = Compare::create_revision(self.path(ticket), CompareOp::Greater, 0);
            let txn = Txn::new().when([live]).and_then(steps).or_else([TxnOp::get(&**mark, None)]);
            to.kv().txn(txn).await
        });
        let reply = reply.await?;
        if reply.succeeded() {
            return Ok(true);
        }
        self.sessions.server().close(lease).await;
        let Some(TxnOpResponse::Get(read)) = reply.op_responses().pop() else {
            return Err(malformed());
        };
        Ok(read.kvs().iter().any(|pair| pair.value() == id))
    }

    fn path(&self, ticket: &Ticket) -> String {
        self.link.layout.ticket(ticket.key().as_str(), ticket.id())
    }

    fn stop_watching(&self) {
        self.watching.get().map(AbortHandle::abort).unwrap_or_default();
    }
}

fn note(ticket: &Ticket) -> Result<&Note> {
    ticket.note().ok_or_else(|| Error::config("the ticket was not entered on etcd"))
}

#[cfg(feature = "tls")]
fn with_tls(options: ConnectOptions, tls: Tls) -> Result<ConnectOptions> {
    use etcd_client::{Certificate, Identity, TlsOptions};
    let mut settings = match tls.ca {
        Some(ca) => TlsOptions::new().ca_certificate(Certificate::from_pem(ca)),
        None => TlsOptions::new().with_enabled_roots(),
    };
    if let Some((chain, key)) = tls.identity {
        settings = settings.identity(Identity::from_pem(chain, key));
    }
    Ok(options.with_tls(settings))
}

#[cfg(not(feature = "tls"))]
fn with_tls(_: ConnectOptions, _: Tls) -> Result<ConnectOptions> {
    Err(Error::config("TLS needs the `tls` feature of dlock-rs"))
}

#[async_trait]
impl DistributedLock for EtcdBackend {
    fn name(&self) -> &'static str {
        "etcd"
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::ALL
    }

    fn attach(&self, notices: Notices) {
        self.sessions.attach(notices.clone());
        let start = || Host::library().spawn(self.watcher.clone().run(notices)).abort_handle();
        self.watching.get_or_init(start);
    }

    async fn try_enter(&self, ticket: &Ticket) -> Result<Turn> {
        let note = self.admit(ticket).await?;
        let mut read =
            self.put(ticket, note, Op::Claim(ticket.clone(), note.session.clone())).await?;
        if read.done {
            return Ok(self.grant(ticket, note, read.revision));
        }
        if ticket.mode().is_granted_behind(read.queue.iter().map(|entry| entry.mode)) {
            read = self.put(ticket, note, Op::Enter(ticket.clone(), note.session.clone())).await?;
            if let granted @ Turn::Granted { .. } = self.judge(ticket, note, &read) {
                return Ok(granted);
            }
            // The entry was sent, even if its removal was not.
            self.remove(ticket)
                .await
                .map_err(|error| Error::new(error.kind(), error.to_string()))?;
        }
        Ok(Turn::Absent { holder: read.queue.first().map(|entry| entry.holder.clone()) })
    }

    async fn enter(&self, ticket: &Ticket) -> Result<Turn> {
        let note = self.admit(ticket).await?;
        let read = self.put(ticket, note, Op::Enter(ticket.clone(), note.session.clone())).await?;
        Ok(self.judge(ticket, note, &read))
    }

    async fn check(&self, ticket: &Ticket) -> Result<Turn> {
        let note = note(ticket)?;
        let last = note.revision.get().copied().unwrap_or_default();
        let read = self.batcher.submit(Op::Read(ticket.clone(), last)).await?;
        let mut turn = self.judge(ticket, note, &read);
        if let Turn::Queued { holder: holder @ None, .. } = &mut turn {
            let first = by_revision(SortOrder::Ascend, 1);
            let mut front = inspect::queue(&self.link, ticket.key().as_str(), first).await?;
            *holder = front.pop().map(|entry| entry.holder);
        }
        Ok(turn)
    }

    async fn renew(&self, tickets: &[Ticket]) -> Vec<Result<Option<Lease>>> {
        let find = |lease: &Session<Leases>, tickets| self.find(tickets, lease.patience());
        self.sessions.renew(tickets, |ticket| Some(&*ticket.note::<Note>()?.session), find).await
    }

    async fn remove(&self, ticket: &Ticket) -> Result<bool> {
        Ok(self.leave(ticket, self.batcher.submit(Op::Remove(ticket.clone()))).await?.done)
    }

    fn start_removal(&self, removal: Removal) {
        let ticket = removal.ticket().clone();
        if let Some(note) = ticket.note::<Note>() {
            note.watches.lock().take();
        }
        let finish = |reply: Result<Outcome>| removal.finish(reply.map(|outcome| outcome.done));
        self.batcher.submit_then(Op::Remove(ticket), finish);
    }

    async fn is_marked(&self, ticket: &Ticket) -> Result<bool> {
        let mark = &self.link.layout.mark(ticket.key().as_str());
        let read = self.link.call(|to| async move { to.kv().get(&**mark, None).await });
        Ok(read.await?.count() > 0)
    }

    async fn mark(&self, ticket: &Ticket, keep: Duration, remove: bool) -> Result<bool> {
        let request = self.put_mark(ticket, keep, remove);
        if remove { self.leave(ticket, request).await } else { request.await }
    }

    async fn inspect(&self, key: &Key) -> Result<LockInfo> {
        inspect::inspect(&self.link, key.as_str()).await
    }

    async fn list(&self, prefix: &str, cursor: Option<&str>) -> Result<Page> {
        inspect::list(&self.link, prefix, cursor).await
    }

    async fn force_release(&self, key: &Key, order: u64) -> Result<bool> {
        inspect::force_release(&self.link, key.as_str(), order).await
    }

    async fn warnings(&self) -> Result<Vec<String>> {
        Ok(version::warning(&self.link).await?.into_iter().collect())
    }

    async fn close(&self) {
        self.stop_watching();
        self.sessions.close().await;
        self.batcher.disconnect();
        self.link.disconnect();
    }
}

impl Drop for EtcdBackend {
    fn drop(&mut self) {
        self.stop_watching();
    }
}

impl fmt::Debug for EtcdBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EtcdBackend").field("layout", &self.link.layout).finish_non_exhaustive()
    }
}

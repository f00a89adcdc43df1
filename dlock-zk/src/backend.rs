//! The backend: tickets as ephemeral nodes on shared sessions.

use crate::errors::{convert, found};
use crate::link::Link;
use crate::queue::{Node, Standing, standing};
use crate::sentry::Sentry;
use crate::server::{Server, submit};
use crate::writer::{Op, Reply};
use dlock_core::backend::{
    Capabilities, DistributedLock, Endpoint, Landing, Lease, Notices, Recheck, Session,
    SessionServer, Sessions, Ticket, Turn, async_trait,
};
use dlock_core::{Error, ErrorKind, Key, LockInfo, Page, Result};
use futures_util::future::{FutureExt, select_all};
use parking_lot::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use zookeeper_client::Connector;

/// The lengths of sessions, in seconds. A lease is rounded up to one of them.
const LENGTHS: [u64; 15] = [1, 2, 3, 4, 6, 10, 15, 20, 30, 40, 60, 120, 600, 3600, 86_400];
/// The length of the session that serves requests without a ticket: that of the default lease.
const PLAIN_LENGTH: Duration = Duration::from_secs(30);
/// A session's end is one transaction that lists all of its nodes. An ensemble cannot pass on or
/// reload one of over 1 MB, so tickets beyond this many bytes of paths go on another session.
const SESSION_BYTES: usize = 900_000;
const SESSIONS_PER_LENGTH: u64 = 32;
/// The most that a ticket's name adds to its directory's in that transaction.
const NAME_BYTES: usize = 80;

/// Keeps locks in ZooKeeper, under the node names that Curator uses.
pub struct ZkBackend {
    sessions: Sessions<Server>,
}

/// What is known of a ticket that has been sent.
struct Note {
    session: Arc<Session<Server>>,
    directory: String,
    /// Its node's name and zxid.
    node: OnceLock<(String, u64)>,
    blockers: Mutex<Vec<String>>,
    /// Watches its node while it holds.
    sentry: Mutex<Option<Sentry>>,
}

impl ZkBackend {
    /// Connects to the servers of a `zk://` URL.
    ///
    /// # Errors
    /// `Config` for a bad option, `Denied` if the login may not write under the namespace, and
    /// `Unavailable` if no server answers.
    pub async fn connect(endpoint: Endpoint) -> Result<Self> {
        Self::open(endpoint, None).await
    }

    /// Connects with your own client settings, such as SASL or certificates that rotate.
    ///
    /// The backend sets the connector's timeouts, and turns read-only mode off. It uses the
    /// connector's TLS options if the URL says `tls=true`. The connector must not be detached or
    /// name a session.
    pub async fn with_connector(endpoint: Endpoint, connector: Connector) -> Result<Self> {
        Self::open(endpoint, Some(connector)).await
    }

    async fn open(mut endpoint: Endpoint, connector: Option<Connector>) -> Result<Self> {
        let server = Server::new(&mut endpoint, connector)?;
        let backend = Self { sessions: Sessions::new(server, endpoint.timeout) };
        match backend.link().await {
            Err(error) if error.kind() == ErrorKind::Unavailable => Err(Error::unavailable(
                format!("cannot reach {endpoint} (check its quorum and TLS settings): {error}"),
            )),
            link => link.map(|_| backend),
        }
    }

    async fn session(&self, length: Duration) -> Result<Arc<Session<Server>>> {
        let session = self.sessions.get(length).await?;
        if !is_over(&session) {
            return Ok(session);
        }
        self.sessions.get(length).await
    }

    async fn link(&self) -> Result<Link> {
        self.session(PLAIN_LENGTH).await?.transport().link()
    }

    /// Finds the ticket a session with room for it.
    async fn place(&self, ticket: &Ticket) -> Result<Note> {
        let mut lengths = LENGTHS.into_iter().map(Duration::from_secs);
        let length = lengths.find(|length| *length >= ticket.lease()).unwrap_or(ticket.lease());
        for index in 0..SESSIONS_PER_LENGTH {
            // Lengths that differ by nanoseconds are the same to the server, but not to `Sessions`.
            let session = self.session(length + Duration::from_nanos(index)).await?;
            let directory = self.sessions.server().layout.directory(ticket.key());
            let note = Note {
                session,
                directory,
                node: OnceLock::new(),
                blockers: Mutex::default(),
                sentry: Mutex::default(),
            };
            let load = note.session.transport().load.fetch_add(note.bytes(), Relaxed);
            if load + note.bytes() <= SESSION_BYTES {
                return Ok(note);
            }
        }
        let limit = format!("this client's tickets fill {SESSIONS_PER_LENGTH} ZooKeeper sessions");
        Err(Error::config(limit).unsent())
    }

    async fn send(&self, ticket: &Ticket, queues: bool) -> Result<Turn> {
        ticket.set_note(self.place(ticket).await?);
        let note = ticket.note::<Note>().ok_or_else(|| Error::config("the ticket is not new"))?;
        let entry = async {
            let entered = submit(&note.session, Op::Enter(ticket.clone())).await?;
            let Reply::Entered { name, order, children } = entered else {
                return Err(Error::unavailable("ZooKeeper's reply does not match the request"));
            };
            let _ = note.node.set((name, order));
            let Some(children) = children else {
                return Ok(Turn::Granted { order, lease: Some(note.session.lease()) });
            };
            let link = note.link()?;
            let queue = link.sort(&note.directory, children).await.map_err(convert)?;
            match note.judge(&link, &queue, Some(note.session.lease())).await {
                Turn::Queued { holder, .. } if !queues => {
                    note.finish(ticket, None, true).await?;
                    Ok(Turn::Absent { holder })
                }
                Turn::Absent { .. } => Err(Error::unavailable("the new ticket was removed")),
                turn => Ok(turn),
            }
        };
        self.post_sentry(ticket, note.session.guard(ticket, Landing::InOrder, entry).await)
    }

    fn post_sentry(&self, ticket: &Ticket, turn: Result<Turn>) -> Result<Turn> {
        if let (Ok(Turn::Granted { .. }), Some(note)) = (&turn, ticket.note::<Note>())
            && let (Some((name, _)), Some(notices)) =
                (note.node.get(), self.sessions.server().notices.get())
        {
            let path = format!("{}/{name}", note.directory);
            *note.sentry.lock() = Some(Sentry::post(&note.session, path, ticket, notices.clone()));
        }
        turn
    }
}

/// Whether the session has ended, which it is then known to have.
fn is_over(session: &Session<Server>) -> bool {
    if session.transport().is_over() {
        session.end();
    }
    session.has_ended()
}

impl Note {
    fn bytes(&self) -> usize {
        self.directory.len() + NAME_BYTES
    }

    fn link(&self) -> Result<Link> {
        self.session.transport().link()
    }

    /// Takes a failure to mean `gone` if the session, and so the ticket, has ended.
    fn unless_over<T>(&self, reply: Result<T>, gone: T) -> Result<T> {
        reply.or_else(|error| if is_over(&self.session) { Ok(gone) } else { Err(error) })
    }

    async fn judge(&self, link: &Link, queue: &[Node], lease: Option<Lease>) -> Turn {
        let Some((name, order)) = self.node.get() else { return Turn::Absent { holder: None } };
        match standing(queue, name) {
            Standing::Granted => Turn::Granted { order: *order, lease },
            Standing::Absent => Turn::Absent { holder: None },
            Standing::Behind { first, blockers } => {
                *self.blockers.lock() = blockers;
                let holder = link.holder(&self.directory, &first).await;
                Turn::Queued { holder, lease, recheck: Recheck::Announced }
            }
        }
    }

    async fn check(&self) -> Result<Turn> {
        let link = self.link()?;
        let queue = link.queue(&self.directory).await.map_err(convert)?;
        Ok(self.judge(&link, &queue, None).await)
    }

    async fn wait(&self) -> Result<Turn> {
        let blockers = self.blockers.lock().clone();
        let watchers = self.link()?.watch(&self.directory, &blockers).await.map_err(convert)?;
        if let Some(watchers) = watchers.filter(|watchers| !watchers.is_empty()) {
            select_all(watchers.into_iter().map(|watcher| watcher.changed().boxed())).await;
        }
        self.check().await
    }

    async fn finish(&self, ticket: &Ticket, mark: Option<Duration>, remove: bool) -> Result<bool> {
        let Some((name, _)) = self.node.get() else { return Ok(false) };
        self.sentry.lock().take_if(|_| remove);
        let op = Op::Finish { ticket: ticket.clone(), name: name.clone(), mark, remove };
        Ok(matches!(submit(&self.session, op).await?, Reply::Found(true)))
    }
}

impl Drop for Note {
    fn drop(&mut self) {
        self.session.transport().load.fetch_sub(self.bytes(), Relaxed);
    }
}

/// Says which of a session's tickets still have their nodes.
async fn find(session: &Session<Server>, tickets: Vec<&Ticket>) -> Result<Vec<bool>> {
    let notes = tickets.into_iter().filter_map(Ticket::note::<Note>);
    let path = |note: &Note| Some(format!("{}/{}", note.directory, note.node.get()?.0));
    let paths = Vec::from_iter(notes.filter_map(path));
    let paths = Vec::from_iter(paths.iter().map(String::as_str));
    let nodes = session.transport().link()?.read(&paths).await.map_err(convert)?;
    nodes.into_iter().map(|node| Ok(found(node).map_err(convert)?.is_some())).collect()
}

/// The session that keeps the ticket's node.
fn session_of(ticket: &Ticket) -> Option<&Session<Server>> {
    let note = ticket.note::<Note>()?;
    (note.node.get().is_some() && !is_over(&note.session)).then_some(&note.session)
}

#[async_trait]
impl DistributedLock for ZkBackend {
    fn name(&self) -> &'static str {
        "zk"
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::ALL
    }

    fn attach(&self, notices: Notices) {
        let _ = self.sessions.server().notices.set(notices.clone());
        self.sessions.attach(notices);
    }

    async fn try_enter(&self, ticket: &Ticket) -> Result<Turn> {
        self.send(ticket, false).await
    }

    async fn enter(&self, ticket: &Ticket) -> Result<Turn> {
        self.send(ticket, true).await
    }

    async fn check(&self, ticket: &Ticket) -> Result<Turn> {
        let gone = Turn::Absent { holder: None };
        let Some(note) = ticket.note::<Note>() else { return Ok(gone) };
        self.post_sentry(ticket, note.unless_over(note.check().await, gone))
    }

    async fn wait(&self, ticket: &Ticket) -> Result<Turn> {
        let gone = Turn::Absent { holder: None };
        let Some(note) = ticket.note::<Note>() else { return Ok(gone) };
        self.post_sentry(ticket, note.unless_over(note.wait().await, gone))
    }

    async fn renew(&self, tickets: &[Ticket]) -> Vec<Result<Option<Lease>>> {
        self.sessions.renew(tickets, session_of, find).await
    }

    async fn remove(&self, ticket: &Ticket) -> Result<bool> {
        let Some(note) = ticket.note::<Note>() else { return Ok(false) };
        let removal = async {
            if note.node.get().is_none() {
                return self
                    .sessions
                    .server()
                    .evict(&note.session, ticket.key(), ticket.id())
                    .await;
            }
            note.unless_over(note.finish(ticket, None, true).await, false)
        };
        note.session.guard(ticket, Landing::InOrder, removal).await
    }

    async fn is_marked(&self, ticket: &Ticket) -> Result<bool> {
        // The ticket's own session has seen everything that came before its grant.
        let note = ticket.note::<Note>().ok_or_else(|| Error::config("the ticket was not sent"))?;
        let link = note.link()?;
        link.is_marked(&link.layout.mark_directory(ticket.key())).await.map_err(convert)
    }

    async fn mark(&self, ticket: &Ticket, keep: Duration, remove: bool) -> Result<bool> {
        let Some(note) = ticket.note::<Note>() else { return Ok(false) };
        let marking = note.finish(ticket, Some(keep), remove);
        let marked = match remove {
            true => note.session.guard(ticket, Landing::InOrder, marking).await,
            false => marking.await,
        };
        if marked.is_ok() || !is_over(&note.session) {
            return marked;
        }
        // An earlier try may have landed before the session ended.
        let link = self.link().await?;
        link.heartbeat().await.map_err(convert)?;
        link.has_marked(ticket).await.map_err(convert)
    }

    async fn inspect(&self, key: &Key) -> Result<LockInfo> {
        self.link().await?.inspect(key).await.map_err(convert)
    }

    async fn list(&self, prefix: &str, cursor: Option<&str>) -> Result<Page> {
        self.link().await?.list(prefix, cursor).await.map_err(convert)
    }

    async fn force_release(&self, key: &Key, order: u64) -> Result<bool> {
        self.link().await?.force_release(key, order).await.map_err(convert)
    }

    async fn close(&self) {
        self.sessions.close().await;
    }
}

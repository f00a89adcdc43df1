//! Keeps one connection to each primary, on the library's thread, for its news and its state.

use crate::connection::{Connection, parse};
use crate::layout::slot;
use crate::server::Server;
use crate::settings::Deployment;
use dlock_core::backend::Notices;
use dlock_core::{ErrorKind, Result};
use redis::{PushKind, Value};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use tokio::sync::oneshot;
use tokio::time::sleep;

/// How often a server is asked for its state, and the longest pause in redialling.
const HEARTBEAT: Duration = Duration::from_secs(1);
const FIRST_REDIAL: Duration = Duration::from_millis(10);

/// This client, as other clients' scripts reach it.
pub(crate) struct Inbox {
    id: String,
    pub notices: OnceLock<Notices>,
    /// The Redis user has no right to channels.
    mute: AtomicBool,
}

impl Inbox {
    pub fn new() -> Self {
        let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
        Self { id: format!("{:016x}", high ^ low), notices: OnceLock::new(), mute: false.into() }
    }

    /// The client's name in its tickets. `-` warns others that it announces nothing.
    pub fn client(&self) -> &str {
        if self.is_mute() { "-" } else { &self.id }
    }

    pub fn is_mute(&self) -> bool {
        self.mute.load(SeqCst)
    }

    /// News may have been missed.
    pub fn check_all(&self) {
        if let Some(notices) = self.notices.get() {
            notices.check_all();
        }
    }
}

/// Listens for good, and gives `first` the outcome of the first attempt.
pub(crate) async fn listen(server: Arc<Server>, first: oneshot::Sender<Result<()>>) {
    let (client, mut first, mut pause) = (&server.client, Some(first), FIRST_REDIAL);
    let probe = server.probe().unwrap_or_else(|| redis::cmd("PING"));
    loop {
        let opened = client.settings.in_time(subscribe(&server)).await;
        if let Some(first) = first.take() {
            let _ = first.send(opened.as_ref().map_err(Clone::clone).and_then(|_| server.vet()));
        }
        let error = match opened {
            Ok(connection) => {
                pause = FIRST_REDIAL;
                let hear = |value| hear(&server, value);
                let patience = client.settings.timeout;
                let Err(error) = connection.listen(&probe, HEARTBEAT, patience, hear).await;
                server.subscribed.store(false, SeqCst);
                client.inbox.check_all();
                error
            }
            Err(error) => error,
        };
        tracing::debug!(server = %server.address, %error, "not subscribed to Redis");
        client.stale.notify_one();
        sleep(pause).await;
        pause = (pause * 2).min(HEARTBEAT);
    }
}

async fn subscribe(server: &Server) -> Result<Connection> {
    let (mut connection, inbox) = (server.open().await?, &server.client.inbox);
    // This connection reads no key, so tracking tells it only of a flush. A server may refuse.
    connection.exchange(&[redis::cmd("CLIENT").arg("TRACKING").arg("ON").clone()]).await?;
    let channel = format!("dlock:{}", inbox.id);
    let subscribe = async {
        // Others rely on this client to announce their turns, so it must be able to publish too.
        connection.ask::<()>(redis::cmd("PUBLISH").arg(&channel).arg("")).await?;
        connection.ask::<()>(redis::cmd("SUBSCRIBE").arg(&channel)).await
    };
    let mute = match subscribe.await {
        Ok(()) => false,
        Err(error) if error.kind() == ErrorKind::Denied => {
            tracing::debug!(%error, "no right to Redis channels, so waiters will poll");
            true
        }
        Err(error) => return Err(error),
    };
    inbox.mute.store(mute, SeqCst);
    server.subscribed.store(!mute, SeqCst);
    inbox.check_all();
    Ok(connection)
}

fn hear(server: &Server, value: Value) -> Result<()> {
    match value {
        Value::Push { kind: PushKind::Message, data } => {
            if let [_, Value::BulkString(message)] = &data[..] {
                pass_on(server, message);
            }
        }
        Value::Push { kind: PushKind::Invalidate, .. } => server.client.inbox.check_all(),
        Value::Push { .. } => {}
        reply => {
            if let (Some(_), Ok(info)) = (server.probe(), parse(reply)) {
                server.learn(&info);
            }
            // The address may lead to the new primary when it is dialled again.
            server.vet_role()?;
        }
    }
    Ok(())
}

/// Passes on `<ticket> <order> <key>` or `<ticket> gone <key>`, and ignores anything else.
fn pass_on(server: &Server, message: &[u8]) -> Option<()> {
    let (id, rest) = str::from_utf8(message).ok()?.split_once(' ')?;
    let (news, key) = rest.split_once(' ')?;
    // A Cluster repeats each message on every node.
    let slot = slot(key);
    server.slots.read().iter().find(|slots| slots.contains(&slot))?;
    let (client, id) = (&server.client, id.parse().ok()?);
    let (notices, name) = (client.inbox.notices.get()?, client.layout.name(key)?);
    match news {
        "gone" => notices.gone(name, id),
        // In a Cluster the node that relays a grant may not be the one that made it.
        order
            if !matches!(client.settings.deployment, Deployment::Cluster)
                && server.witnesses() == 0
                && server.vet().is_ok() =>
        {
            notices.granted(name, id, order.parse().ok()?);
        }
        // The check writes the ticket again, and waits for the replicas.
        _ => notices.check(name, id),
    }
    Some(())
}

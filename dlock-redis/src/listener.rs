//! Keeps a subscription to this client's channel, on the library's thread.

use crate::connection::Connection;
use crate::layout::Layout;
use crate::server::Server;
use dlock_core::backend::{Host, Notices};
use dlock_core::{Error, ErrorKind, Result};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use tokio::task::AbortHandle;
use tokio::time::sleep;

/// How long the subscription may be quiet before it is pinged, and the longest pause in redialling.
const HEARTBEAT: Duration = Duration::from_secs(1);
const FIRST_REDIAL: Duration = Duration::from_millis(10);

/// This client, as other clients' scripts reach it.
pub(crate) struct Inbox {
    id: String,
    layout: Layout,
    pub notices: OnceLock<Notices>,
    subscribed: AtomicBool,
    /// The Redis user has no right to channels.
    mute: AtomicBool,
}

impl Inbox {
    pub fn new(layout: Layout) -> Self {
        let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
        Self {
            id: format!("{:016x}", high ^ low),
            layout,
            notices: OnceLock::new(),
            subscribed: AtomicBool::new(false),
            mute: AtomicBool::new(false),
        }
    }

    /// The client's name in its tickets. `-` warns others that it announces nothing.
    pub fn client(&self) -> &str {
        if self.mute.load(SeqCst) { "-" } else { &self.id }
    }

    pub fn is_subscribed(&self) -> bool {
        self.subscribed.load(SeqCst)
    }

    /// Passes on `<ticket> <order> <key>` or `<ticket> gone <key>`, and ignores anything else.
    fn hear(&self, message: &[u8]) -> Option<()> {
        let (id, rest) = str::from_utf8(message).ok()?.split_once(' ')?;
        let (news, key) = rest.split_once(' ')?;
        let (notices, name, id) = (self.notices.get()?, self.layout.name(key)?, id.parse().ok()?);
        match news {
            "gone" => notices.gone(name, id),
            order => notices.granted(name, id, order.parse().ok()?),
        }
        Some(())
    }

    /// Whichever way this changes, news may have been missed.
    fn set_subscribed(&self, subscribed: bool) {
        self.subscribed.store(subscribed, SeqCst);
        if let Some(notices) = self.notices.get() {
            notices.check_all();
        }
    }

    async fn subscribe(&self, mut connection: Connection) -> Result<Connection> {
        let channel = format!("dlock:{}", self.id);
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
        self.mute.store(mute, SeqCst);
        self.set_subscribed(!mute);
        Ok(connection)
    }

    async fn keep_subscribed(self: Arc<Self>, server: Server, mut connection: Connection) {
        loop {
            let hear = |message: &[u8]| _ = self.hear(message);
            let Err(error) = connection.listen(HEARTBEAT, server.timeout, hear).await;
            tracing::debug!(%error, "the Redis subscription has dropped");
            self.set_subscribed(false);
            let mut pause = FIRST_REDIAL;
            connection = loop {
                sleep(pause).await;
                match server.in_time(async { self.subscribe(server.open().await?).await }).await {
                    Ok(connection) => break connection,
                    Err(error) => tracing::debug!(%error, "could not subscribe to Redis"),
                }
                pause = (pause * 2).min(HEARTBEAT);
            };
        }
    }
}

/// The task that keeps the subscription. It ends when this is dropped.
pub(crate) struct Listener(AbortHandle);

impl Listener {
    /// Vets the server, and subscribes on the same connection.
    pub async fn start(server: Server, inbox: Arc<Inbox>) -> Result<Self> {
        let started = Host::library().spawn(async move {
            let first = async {
                let mut connection = server.open().await?;
                server.vet(&mut connection).await?;
                inbox.subscribe(connection).await
            };
            let connection = server.in_time(first).await?;
            Ok(Self(tokio::spawn(inbox.keep_subscribed(server, connection)).abort_handle()))
        });
        started.await.map_err(|error| Error::unavailable("connecting failed").with_source(error))?
    }

    pub fn stop(&self) {
        self.0.abort();
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.stop();
    }
}

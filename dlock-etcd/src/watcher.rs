//! One watch stream, on the library's thread, that turns deletions into notices.
//!
//! Watches start from "now", and the ticket is checked once its watch stands. A watch from a past
//! revision would wait for etcd's 100 ms catch-up loop, and fail after a compaction.

use crate::errors::{Cause, convert};
use crate::link::{Link, Reply};
use dlock_core::backend::{Notices, Ticket, TicketId};
use dlock_core::{Key, Result};
use etcd_client::{WatchFilterType, WatchOptions, WatchRequestSender, WatchResponseStream};
use foldhash::HashMap;
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

/// A ticket's own key is watched from this age on, so brief holds cost no watch.
const GRACE: Duration = Duration::from_millis(100);
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(400);

/// The keys whose deletion concerns a ticket.
#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Target {
    Own,
    Blocker(Vec<u8>),
    /// Any of several tickets may make room.
    Directory,
}

pub(crate) struct Watcher {
    link: Arc<Link>,
    state: Mutex<State>,
    bell: Notify,
}

#[derive(Default)]
struct State {
    last_id: i64,
    wishes: HashMap<i64, Wish>,
    /// Watches to create, or to cancel if they are no longer wished for.
    due: Vec<i64>,
    young: VecDeque<(Instant, i64)>,
}

struct Wish {
    key: Key,
    ticket: TicketId,
    target: Target,
    /// The revision at which the target was last read.
    seen: i64,
    sent: bool,
}

/// Ends its watch when dropped.
pub(crate) struct Watch {
    watcher: Arc<Watcher>,
    id: i64,
    pub(crate) target: Target,
}

impl Watcher {
    pub(crate) fn new(link: Arc<Link>) -> Arc<Self> {
        Arc::new(Self { link, state: Mutex::default(), bell: Notify::new() })
    }

    pub(crate) fn watch(self: &Arc<Self>, ticket: &Ticket, target: Target, seen: i64) -> Watch {
        let (key, ticket) = (ticket.key().clone(), ticket.id());
        let mut state = self.state.lock();
        state.last_id += 1;
        let id = state.last_id;
        state.wishes.insert(id, Wish { key, ticket, target: target.clone(), seen, sent: false });
        if target == Target::Own {
            state.young.push_back((Instant::now() + GRACE, id));
        } else {
            state.due.push(id);
        }
        if target != Target::Own || state.young.len() == 1 {
            self.bell.notify_one();
        }
        Watch { watcher: self.clone(), id, target }
    }

    /// Keeps a stream open while anything is watched. It never returns.
    pub(crate) async fn run(self: Arc<Self>, notices: Notices) {
        let mut pause = FIRST_PAUSE;
        loop {
            self.until_due().await;
            let start = Instant::now();
            if let Err(error) = self.serve(&notices).await {
                tracing::debug!(%error, "the etcd watch stream ended");
            }
            let lasted = start.elapsed() > LONGEST_PAUSE;
            pause = if lasted { FIRST_PAUSE } else { LONGEST_PAUSE.min(pause * 2) };
            sleep(pause).await;
            let State { wishes, due, young, .. } = &mut *self.state.lock();
            wishes.values_mut().for_each(|wish| wish.sent = false);
            *due = wishes.keys().copied().collect();
            young.clear();
        }
    }

    async fn until_due(&self) {
        loop {
            let has_young = {
                let State { wishes, due, young, .. } = &mut *self.state.lock();
                let now = Instant::now();
                while let Some((_, id)) = young.pop_front_if(|(ripe, _)| *ripe <= now) {
                    due.extend(wishes.contains_key(&id).then_some(id));
                }
                if wishes.capacity() > 1024.max(wishes.len() * 8) {
                    wishes.shrink_to(wishes.len() * 2);
                    young.shrink_to_fit();
                }
                if !due.is_empty() {
                    return;
                }
                !young.is_empty()
            };
            if has_young {
                let _ = timeout(GRACE / 2, self.bell.notified()).await;
            } else {
                self.bell.notified().await;
            }
        }
    }

    async fn serve(&self, notices: &Notices) -> Result<()> {
        let link = &self.link;
        let connection = link.control().await?;
        let stream = async {
            // A stream opens with a watch. This one has the id 0, and never fires.
            let mut client = connection.client.watch_client();
            let opening = client.watch(link.layout.probe(), None);
            let (requests, responses) =
                link.observe(&connection, link.timeout, opening).await?.split();
            tokio::select! {
                end = self.send(requests) => end,
                end = self.receive(responses, notices) => end,
            }
        };
        let end = tokio::select! {
            end = stream => end,
            () = link.replaced(&connection) => return Ok(()),
        };
        link.give_up(&connection, end.as_ref().map_or_else(Cause::of, |cause| *cause));
        end.map(drop).map_err(convert)
    }

    async fn send(&self, mut requests: WatchRequestSender) -> Reply<Cause> {
        loop {
            self.until_due().await;
            let due = std::mem::take(&mut self.state.lock().due);
            for id in due {
                let request = self.state.lock().wishes.get_mut(&id).map(|wish| {
                    wish.sent = true;
                    let (layout, name) = (&self.link.layout, wish.key.as_str());
                    let options = WatchOptions::new()
                        .with_watch_id(id)
                        .with_filters([WatchFilterType::NoPut]);
                    match &wish.target {
                        Target::Own => (layout.ticket(name, wish.ticket).into_bytes(), options),
                        Target::Blocker(key) => (key.clone(), options),
                        Target::Directory => (layout.directory(name).into(), options.with_prefix()),
                    }
                });
                match request {
                    Some((key, options)) => requests.watch(key, Some(options)).await?,
                    None => requests.cancel(id).await?,
                }
            }
        }
    }

    /// Passes on news until the stream is of no more use, and says why.
    async fn receive(&self, mut responses: WatchResponseStream, notices: &Notices) -> Reply<Cause> {
        while let Some(response) = responses.message().await? {
            let wish =
                self.state.lock().wishes.get(&response.watch_id()).map(|wish| {
                    (wish.key.clone(), wish.ticket, wish.target == Target::Own, wish.seen)
                });
            if response.canceled() && (response.created() || wish.is_some()) {
                // A stream keeps the token that it was opened with, however old.
                return Ok(Cause::Token);
            }
            let Some((key, ticket, own, seen)) = wish else { continue };
            let deleted = !response.events().is_empty();
            if deleted && own {
                notices.gone(key.as_str(), ticket);
            } else if deleted || response.header().is_none_or(|header| header.revision() != seen) {
                notices.check(key.as_str(), ticket);
            }
        }
        Ok(Cause::Member)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let mut state = self.watcher.state.lock();
        if state.wishes.remove(&self.id).is_some_and(|wish| wish.sent) {
            state.due.push(self.id);
            self.watcher.bell.notify_one();
        }
    }
}

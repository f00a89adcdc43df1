//! Tells a holder at once that its node has been deleted.

use crate::errors::found;
use crate::server::Writes;
use dlock_core::backend::{Host, Notices, Ticket};
use std::sync::Arc;
use std::time::Duration;
use tokio::task::AbortHandle;
use tokio::time::sleep;

/// A node is watched from this age on, so brief holds cost no request.
const GRACE: Duration = Duration::from_millis(100);

/// Watches one node until it is dropped.
pub(crate) struct Sentry(AbortHandle);

impl Sentry {
    pub(crate) fn post(session: &Writes, path: String, ticket: &Ticket, notices: Notices) -> Self {
        let (session, key, id) = (Arc::downgrade(session), ticket.key().clone(), ticket.id());
        let task = Host::library().spawn(async move {
            loop {
                sleep(GRACE).await;
                let Some(Ok(link)) = session.upgrade().map(|open| open.transport().link()) else {
                    return;
                };
                let watched = found(link.client.get_and_watch_data(&path).await);
                // A link would keep the session open.
                drop(link);
                match watched {
                    Ok(Some((.., watcher))) => drop(watcher.changed().await),
                    Ok(None) => return notices.gone(key.as_str(), id),
                    Err(_) => continue,
                }
                notices.check(key.as_str(), id);
            }
        });
        Self(task.abort_handle())
    }
}

impl Drop for Sentry {
    fn drop(&mut self) {
        self.0.abort();
    }
}

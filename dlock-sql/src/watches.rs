//! Who waits for which ticket, and what the server's announcements mean to them.
//!
//! An announcement is `gone <seq>`; `front <seq>`, if the ticket had no other ahead of it;
//! `ended <seq>`, if it is still pinned; or `forced <ticket id> <key in hex>`.

use dlock_core::Key;
use dlock_core::backend::{Notices, TicketId};
use foldhash::HashMap;
use parking_lot::Mutex;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

#[derive(Default)]
pub struct Watches {
    pub notices: OnceLock<Notices>,
    listening: AtomicBool,
    by_blocker: Mutex<HashMap<i64, HashMap<TicketId, Watch>>>,
}

/// A waiter's interest in one ticket ahead of it. Tickets ahead only ever leave, so what was judged
/// when the queue was read still holds when the news comes.
pub struct Watch {
    pub key: Key,
    pub order: u64,
    /// The waiter is granted once that ticket has gone.
    pub granted_if_gone: bool,
    /// It is granted once that ticket, and all ahead of it, have gone.
    pub granted_if_front: bool,
}

pub fn gone(seq: i64, front: bool) -> String {
    format!("{} {seq}", if front { "front" } else { "gone" })
}

#[cfg(feature = "postgres")]
pub fn ended(seq: i64) -> String {
    format!("ended {seq}")
}

pub fn forced(id: &[u8], key: &str) -> String {
    format!("forced {} {}", hex::encode(id), hex::encode(key))
}

impl Watches {
    pub fn is_listening(&self) -> bool {
        self.listening.load(SeqCst)
    }

    pub fn watch(&self, blocker: i64, waiter: TicketId, watch: Watch) {
        self.by_blocker.lock().entry(blocker).or_default().insert(waiter, watch);
    }

    pub fn unwatch(&self, blockers: &[i64], waiter: TicketId) {
        for blocker in blockers {
            let mut all = self.by_blocker.lock();
            if let Some(waiters) = all.get_mut(blocker) {
                waiters.remove(&waiter);
                if waiters.is_empty() {
                    all.remove(blocker);
                }
            }
        }
    }
}

#[cfg(feature = "postgres")]
impl Watches {
    /// Announcements may have been missed on either side of a change.
    pub fn set_listening(&self, listening: bool) {
        if self.listening.swap(listening, SeqCst) != listening {
            self.notices.get().into_iter().for_each(Notices::check_all);
        }
    }

    /// Gives `None` for an announcement that is malformed or concerns nobody here.
    pub fn hear(&self, news: &str) -> Option<()> {
        let (notices, (kind, subject)) = (self.notices.get()?, news.split_once(' ')?);
        if kind == "forced" {
            let (id, key) = subject.split_once(' ')?;
            notices.gone(str::from_utf8(&hex::decode(key).ok()?).ok()?, id.parse().ok()?);
            return Some(());
        }
        let waiters = self.by_blocker.lock().remove(&subject.parse().ok()?)?;
        for (id, Watch { key, order, granted_if_gone, granted_if_front }) in waiters {
            match kind {
                "gone" if granted_if_gone => notices.granted(key.as_str(), id, order),
                "front" if granted_if_front => notices.granted(key.as_str(), id, order),
                _ => notices.check(key.as_str(), id),
            }
        }
        Some(())
    }
}

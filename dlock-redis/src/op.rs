//! What a batch carries, and what comes back.

use crate::layout::LockKey;
use dlock_core::backend::{Recheck, Ticket};
use dlock_core::{Holder, LockInfo};
use std::time::Duration;

pub(crate) enum Op {
    Lock(LockOp),
    IsMarked(LockKey),
    Scan { pattern: String, cursor: Option<String> },
}

pub(crate) struct LockOp {
    pub key: LockKey,
    pub action: Action,
}

pub(crate) enum Action {
    Enter(Ticket),
    Try(Ticket),
    Renew(Ticket),
    /// Renews, and always says where the ticket stands.
    Check(Ticket),
    Remove(Ticket),

    Mark {
        ticket: Ticket,
        keep: Duration,
        remove: bool,
    },
    Force {
        order: u64,
    },
    Inspect,
}

pub(crate) enum Reply {
    Granted {
        order: u64,
    },
    /// A renewal of a lone holder, whose order the script did not read.
    Renewed,
    Queued {
        holder: Option<Holder>,
        recheck: Recheck,
    },
    Absent {
        holder: Option<Holder>,
    },
    Verdict(bool),
    /// With no key yet.
    Tickets(Box<LockInfo>),
    Keys {
        next: Option<String>,
        keys: Vec<Vec<u8>>,
    },
}

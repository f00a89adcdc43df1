//! The removal of a dropped guard's ticket.

use crate::Result;
use crate::host::Moment;
use crate::meters::Operation;
use crate::shared::Shared;
use crate::ticket::Ticket;
use std::sync::Arc;
use tokio::runtime::Handle;

/// A removal that nobody awaits, offered to
/// [`start_removal`](super::DistributedLock::start_removal).
///
/// If it is dropped unfinished, the `Locker` calls [`remove`](super::DistributedLock::remove).
pub struct Removal {
    shared: Arc<Shared>,
    ticket: Ticket,
    started: Moment,
    finished: bool,
}

impl Removal {
    pub(crate) fn new(shared: Arc<Shared>, ticket: Ticket, started: Moment) -> Self {
        Self { started, shared, ticket, finished: false }
    }

    /// The ticket to remove.
    pub fn ticket(&self) -> &Ticket {
        &self.ticket
    }

    /// Reports what [`remove`](super::DistributedLock::remove) would have answered.
    pub fn finish(mut self, found: Result<bool>) {
        self.finished = true;
        let now = self.shared.answered(Operation::Remove, self.started);
        match found {
            Ok(found) => self.shared.removed(&self.ticket, found, now),
            Err(_) => self.shared.take_over(&self.ticket),
        }
    }
}

impl Drop for Removal {
    fn drop(&mut self) {
        if !self.finished {
            self.shared.remove_after(self.ticket.clone(), Handle::try_current().ok(), async {});
        }
    }
}

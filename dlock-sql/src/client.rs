//! A client's connections, leases and records of its tickets.

use crate::batch::{Op, Reply, Sender};
use crate::dialect::{At, Dialect};
use crate::settings::Settings;
use crate::watches::Watches;
use dlock_core::backend::{Batcher, Session, SessionServer, TicketId};
use dlock_core::{Error, Key, Result};
use parking_lot::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

/// What a client knows about one of its tickets.
pub struct Record {
    pub id: TicketId,
    pub name: Vec<u8>,
    /// Known once the row has been read back.
    pub seq: OnceLock<i64>,
    /// How many tickets were ahead of it at its last poll.
    pub ahead: AtomicUsize,
    pub watching: Mutex<Vec<i64>>,
    pub watches: Arc<Watches>,
    pub settings: Arc<Settings>,
}

/// What the backend notes on a ticket.
pub struct Note<D: Dialect> {
    pub record: Arc<Record>,
    pub session: Arc<Session<Client<D>>>,
}

impl Record {
    pub fn at(&self) -> Option<At<'_>> {
        Some(At { name: &self.name, seq: *self.seq.get()? })
    }

    pub fn stop_watching(&self) {
        self.watches.unwatch(&std::mem::take(&mut *self.watching.lock()), self.id);
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        self.stop_watching();
    }
}

pub struct Client<D: Dialect> {
    pub batcher: Arc<Batcher<Sender<D>>>,
    /// Connections for leases alone, which never wait behind a gate or a sweep.
    pub renewals: Batcher<Sender<D>>,
}

impl<D: Dialect> Client<D> {
    pub fn record(&self, key: &Key, id: TicketId) -> Arc<Record> {
        let Sender { settings, watches, .. } = &**self.batcher.transport();
        Arc::new(Record {
            id,
            name: settings.name(key.as_str()),
            seq: OnceLock::new(),
            ahead: AtomicUsize::new(0),
            watching: Mutex::default(),
            watches: watches.clone(),
            settings: settings.clone(),
        })
    }

    /// Submits at once, so that calls made together share a batch.
    pub fn ask(&self, op: Op) -> impl Future<Output = Result<bool>> + use<D> {
        let reply = match op {
            Op::OpenLease(..) | Op::ExtendLease(..) | Op::IsPresent(_) => self.renewals.submit(op),
            _ => self.batcher.submit(op),
        };
        async { reply.await.and_then(verdict) }
    }
}

pub fn verdict(reply: Reply) -> Result<bool> {
    match reply {
        Reply::Verdict(yes) => Ok(yes),
        _ => Err(unanswered()),
    }
}

pub fn unanswered() -> Error {
    Error::unavailable("the database left a request unanswered")
}

/// A session is a row of the leases table: its id and its length.
impl<D: Dialect> SessionServer for Client<D> {
    type Session = (i64, Duration);

    async fn open(&self, length: Duration) -> Result<(Self::Session, Duration)> {
        let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
        let id = (high ^ low) as i64;
        self.ask(Op::OpenLease(id, length)).await?;
        Ok(((id, length), length))
    }

    async fn keep_alive(&self, &(id, length): &Self::Session) -> Result<bool> {
        self.ask(Op::ExtendLease(id, length)).await
    }

    async fn evict(&self, _: &Self::Session, key: &Key, id: TicketId) -> Result<bool> {
        self.ask(Op::Remove { record: self.record(key, id), front: false }).await
    }

    async fn close(&self, (id, _): Self::Session) {
        let _ = self.ask(Op::ExtendLease(id, Duration::ZERO)).await;
    }
}

//! A whole backend that only tries, renews and removes, and its harness. Start your own from it.
//!
//! Its "server" is a table in memory. Each method is one atomic step on that table, as it would be
//! one script, transaction or conditional write on a real server.

use dlock_conformance::Harness;
use dlock_core::backend::{Endpoint, Lease, Ticket, TicketId, Turn, async_trait};
use dlock_core::{DistributedLock, Holder, Result};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

/// Rows by key.
type Table = BTreeMap<String, Row>;

struct Row {
    ticket: TicketId,
    holder: Holder,
    expires: Instant,
}

static TABLES: Mutex<BTreeMap<String, Table>> = Mutex::new(BTreeMap::new());
/// One counter for all keys, so that tokens rise though a released key leaves no row.
static GRANTS: AtomicU64 = AtomicU64::new(1);

/// Locks a namespace's table. The server's clock, never a client's, says which rows have expired.
fn live_rows(namespace: &str) -> MappedMutexGuard<'static, Table> {
    let mut table = MutexGuard::map(TABLES.lock(), |all| all.entry(namespace.into()).or_default());
    let now = Instant::now();
    table.retain(|_, row| row.expires > now);
    table
}

struct Minimal {
    namespace: String,
}

#[async_trait]
impl DistributedLock for Minimal {
    fn name(&self) -> &'static str {
        "minimal"
    }

    async fn try_enter(&self, ticket: &Ticket) -> Result<Turn> {
        let (mut rows, key) = (live_rows(&self.namespace), ticket.key().as_str());
        if let Some(row) = rows.get(key) {
            return Ok(Turn::Absent { holder: Some(row.holder.clone()) });
        }
        let (holder, expires) = (ticket.holder().clone(), Instant::now() + ticket.lease());
        rows.insert(key.into(), Row { ticket: ticket.id(), holder, expires });
        let order = GRANTS.fetch_add(1, Ordering::Relaxed);
        Ok(Turn::Granted { order, lease: Some(Lease::fresh(ticket.lease())) })
    }

    async fn renew(&self, tickets: &[Ticket]) -> Vec<Result<Option<Lease>>> {
        let mut rows = live_rows(&self.namespace);
        let mut renew = |ticket: &Ticket| {
            let row =
                rows.get_mut(ticket.key().as_str()).filter(|row| row.ticket == ticket.id())?;
            row.expires = Instant::now() + ticket.lease();
            Some(Lease::fresh(ticket.lease()))
        };
        tickets.iter().map(|ticket| Ok(renew(ticket))).collect()
    }

    async fn remove(&self, ticket: &Ticket) -> Result<bool> {
        let (mut rows, key) = (live_rows(&self.namespace), ticket.key().as_str());
        let is_ours = rows.get(key).is_some_and(|row| row.ticket == ticket.id());
        Ok(is_ours && rows.remove(key).is_some())
    }
}

struct MinimalHarness;

impl Harness for MinimalHarness {
    type Backend = Minimal;

    fn start() -> Self {
        Self
    }

    /// With a real server: `format!("minimal://{}", route(self.address))`.
    fn url(&self, _route: &dyn Fn(SocketAddr) -> SocketAddr) -> String {
        "minimal://".into()
    }

    async fn connect(endpoint: Endpoint) -> Result<Minimal> {
        endpoint.finish()?;
        Ok(Minimal { namespace: endpoint.namespace })
    }

    async fn residue(&self, namespace: &str) -> usize {
        live_rows(namespace).len()
    }
}

dlock_conformance::suite!(MinimalHarness, without: [queue, modes, inspect, marks, network, login]);

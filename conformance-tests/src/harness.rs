//! What a backend supplies to the suite.

use dlock_core::Result;
use dlock_core::backend::{DistributedLock, Endpoint};
use std::net::SocketAddr;
use std::time::Duration;

/// Starts a backend's server and connects to it. One value serves every case of a
/// [`suite!`](crate::suite), from many threads at once; each case has a namespace of its own.
pub trait Harness: Sync + Sized + 'static {
    /// The backend under test.
    type Backend: DistributedLock;

    /// Starts the server. The value is never dropped, so the server must end with the process.
    fn start() -> Self;

    /// The server's URL, with each of its addresses replaced by what `route` gives for it. That puts
    /// a [`Proxy`](crate::Proxy) between each client and the server.
    fn url(&self, route: &dyn Fn(SocketAddr) -> SocketAddr) -> String;

    /// Connects one client. This also runs in child processes, which have only the URL.
    fn connect(endpoint: Endpoint) -> impl Future<Output = Result<Self::Backend>> + Send;

    /// How many keys, nodes or rows the server keeps in this namespace for particular locks.
    fn residue(&self, namespace: &str) -> impl Future<Output = usize> + Send;

    /// The server's URL with a wrong password in it, unless the suite runs without `login`.
    fn url_with_password(&self, _password: &str) -> Option<String> {
        None
    }

    /// The times that the cases work with.
    fn timing(&self) -> Timing {
        Timing::default()
    }

    /// The end of the server's log, which is shown when a case fails.
    fn log(&self) -> String {
        String::new()
    }
}

/// How long things take on a backend.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// A short lease that the server grants exactly. Cases sleep for a few of these.
    pub lease: Duration,
    /// How long after its lease a ticket may still be on the server.
    pub slack: Duration,
    /// The bound on whatever needs no timer: a few requests, a reconnection or a poll, on a loaded
    /// machine. It must stay below the `Locker`'s safety check, or it hides lost wake-ups.
    pub prompt: Duration,
}

impl Default for Timing {
    fn default() -> Self {
        let (lease, prompt) = (Duration::from_millis(1500), Duration::from_secs(2));
        Self { lease, slack: Duration::ZERO, prompt }
    }
}

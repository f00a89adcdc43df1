//! The in-process backend.

use dlock_conformance::Harness;
use dlock_core::Result;
use dlock_core::backend::Endpoint;
use dlock_local::LocalBackend;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::net::SocketAddr;

/// A client of the server that stands for this namespace.
fn client_of(namespace: &str) -> LocalBackend {
    static SERVERS: Mutex<BTreeMap<String, LocalBackend>> = Mutex::new(BTreeMap::new());
    SERVERS.lock().entry(namespace.into()).or_default().another_client()
}

pub struct Local;

impl Harness for Local {
    type Backend = LocalBackend;

    fn start() -> Self {
        Self
    }

    fn url(&self, _route: &dyn Fn(SocketAddr) -> SocketAddr) -> String {
        "local://".into()
    }

    async fn connect(endpoint: Endpoint) -> Result<LocalBackend> {
        endpoint.finish()?;
        Ok(client_of(&endpoint.namespace))
    }

    async fn residue(&self, namespace: &str) -> usize {
        client_of(namespace).keys_stored()
    }
}

dlock_conformance::suite!(Local, without: [network, login]);

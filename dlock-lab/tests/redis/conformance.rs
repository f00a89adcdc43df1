//! The conformance suite, on one `redis-server` with a password.

use dlock_conformance::Harness;
use dlock_core::Result;
use dlock_core::backend::Endpoint;
use dlock_lab::servers::Redis;
use dlock_redis::RedisBackend;
use std::net::SocketAddr;

const PASSWORD: &str = "conformance";

fn url(password: &str, address: SocketAddr) -> String {
    format!("redis://:{password}@{address}")
}

struct Standalone(Redis);

impl Harness for Standalone {
    type Backend = RedisBackend;

    fn start() -> Self {
        Self(Redis::start_with(&["--requirepass", PASSWORD]))
    }

    fn url(&self, route: &dyn Fn(SocketAddr) -> SocketAddr) -> String {
        url(PASSWORD, route(self.0.address()))
    }

    fn url_with_password(&self, password: &str) -> Option<String> {
        Some(url(password, self.0.address()))
    }

    async fn connect(endpoint: Endpoint) -> Result<RedisBackend> {
        RedisBackend::connect(endpoint).await
    }

    /// Every key but the token counters, of which there is at most one for each slot.
    async fn residue(&self, namespace: &str) -> usize {
        let mut server = redis::Client::open(url(PASSWORD, self.0.address())).unwrap();
        let keys = redis::cmd("KEYS").arg(format!("{namespace}:*")).query(&mut server);
        let keys: Vec<Vec<u8>> = keys.unwrap();
        keys.iter().filter(|key| !key.ends_with(b"}order")).count()
    }

    fn log(&self) -> String {
        self.0.log()
    }
}

dlock_conformance::suite!(Standalone);

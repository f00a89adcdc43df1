//! Redis's peers: `rslock`, and the bare commands.

use super::{Client, Field, Peer, Result, Role, Section, async_trait, interfaces, key_name};
use crate::servers::Redis;
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{AsyncConnectionConfig, IntoConnectionInfo, Script};
use std::time::Duration;

/// dlock's default.
const LEASE: Duration = Duration::from_secs(30);

pub(super) fn field() -> Field {
    let server = Redis::start();
    let (rslock, bare) = (server.url(), server.url());
    let rivals = vec![
        Peer::new("rslock", Role::Rival, move || {
            std::future::ready(Ok(rslock::LockManager::new(vec![rslock.as_str()])))
        }),
        Peer::new("bare", Role::Rival, move || Bare::connect(bare.clone())),
    ];
    Field { connect: interfaces::to_url(server.url()), rivals, _server: Box::new(server) }
}

#[async_trait]
impl Client for rslock::LockManager {
    async fn cycle(&self, key: u64, section: &mut Section) -> Result<()> {
        let lock = self.acquire_no_guard(key_name(key).as_bytes(), LEASE).await?;
        section.run();
        self.unlock(&lock).await;
        Ok(())
    }
}

/// `SET NX PX` and a delete script on one multiplexed connection, polling each millisecond.
struct Bare {
    connection: MultiplexedConnection,
    delete: Script,
}

impl Bare {
    async fn connect(url: String) -> Result<Self> {
        let tcp = TcpSettings::default().set_nodelay(true);
        let client = redis::Client::open(url.into_connection_info()?.set_tcp_settings(tcp))?;
        let config = AsyncConnectionConfig::new().set_response_timeout(None);
        let connection = client.get_multiplexed_async_connection_with_config(&config).await?;
        Ok(Self { connection, delete: Script::new(include_str!("delete_own.lua")) })
    }
}

#[async_trait]
impl Client for Bare {
    async fn cycle(&self, key: u64, section: &mut Section) -> Result<()> {
        let (name, owner, mut connection) =
            (key_name(key), fastrand::u64(..), self.connection.clone());
        let mut set = redis::cmd("SET");
        set.arg(&name).arg(owner).arg("NX").arg("PX").arg(LEASE.as_millis() as u64);
        while !set.query_async::<bool>(&mut connection).await? {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        section.run();
        Ok(self.delete.key(&name).arg(owner).invoke_async(&mut connection).await?)
    }
}

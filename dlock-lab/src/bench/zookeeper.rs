//! ZooKeeper's peer: the lock recipe of `zookeeper-client`.

use super::{Client, Field, Peer, Result, Role, Section, async_trait, interfaces, key_name};
use crate::servers::ZooKeeper;
use std::time::Duration;
use zookeeper_client::{Acls, CreateMode, LockOptions, LockPrefix};

/// dlock's default.
const LEASE: Duration = Duration::from_secs(30);

pub(super) fn field() -> Field {
    let server = ZooKeeper::start_for_benchmark();
    let address = server.address();
    let connect = move || async move {
        let connector = zookeeper_client::Client::connector().with_session_timeout(LEASE);
        Ok(connector.connect(&address.to_string()).await?)
    };
    let rivals = vec![Peer::new("zookeeper-client", Role::Rival, connect)];
    Field { connect: interfaces::to_url(server.url()), rivals, _server: Box::new(server) }
}

#[async_trait]
impl Client for zookeeper_client::Client {
    async fn cycle(&self, key: u64, section: &mut Section) -> Result<()> {
        let directory = format!("/peer/{}", key_name(key));
        let parents = CreateMode::Container.with_acls(Acls::anyone_all());
        let options = LockOptions::new(Acls::anyone_all()).with_ancestor_options(parents)?;
        let lock = self.lock(LockPrefix::new_curator(&directory, "lock-")?, b"", options).await?;
        section.run();
        // The recipe has no release to await: dropping its guard queues the deletion.
        drop(lock);
        Ok(())
    }
}

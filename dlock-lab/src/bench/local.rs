//! The local backend beside a sharded map of tokio's mutexes.

use super::{Client, Field, Peer, Result, Role, Section, async_trait, key_name};
use dlock::{LocalBackend, Locker};
use futures_util::FutureExt;
use parking_lot::Mutex;
use std::collections::HashMap;
use std::future::ready;
use std::hash::BuildHasher;
use std::rc::Rc;
use std::sync::Arc;

pub(super) fn field() -> Field {
    let server = LocalBackend::new();
    let connect = move || ready(Locker::builder().build(server.another_client())).boxed();
    let map = MutexMap { shards: (0..64).map(|_| Mutex::default()).collect() };
    let rivals = vec![Peer::new("mutex map", Role::Rival, move || ready(Ok(map.clone())))];
    Field { connect: Rc::new(connect), rivals, _server: Box::new(()) }
}

type Shard = Mutex<HashMap<String, Arc<tokio::sync::Mutex<()>>, foldhash::fast::RandomState>>;

#[derive(Clone)]
struct MutexMap {
    shards: Arc<[Shard]>,
}

#[async_trait]
impl Client for MutexMap {
    async fn cycle(&self, key: u64, section: &mut Section) -> Result<()> {
        let name = key_name(key);
        let hash = foldhash::fast::FixedState::default().hash_one(&name);
        let shard = &self.shards[hash as usize % self.shards.len()];
        let mutex = shard.lock().entry(name.clone()).or_default().clone();
        let guard = mutex.lock_owned().await;
        section.run();
        // Like dlock, it keeps nothing for a name that is no longer in use.
        let mut map = shard.lock();
        drop(guard);
        if map.get(&name).is_some_and(|mutex| Arc::strong_count(mutex) == 1) {
            map.remove(&name);
        }
        Ok(())
    }
}

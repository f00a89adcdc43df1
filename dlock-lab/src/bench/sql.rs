//! The databases' peers: their own session locks, which write no row and give no token.

use super::{Client, Field, Peer, Result, Role, Section, async_trait, interfaces, key_name};
use crate::servers;
use dlock::sql::sqlx::pool::PoolOptions;
use dlock::sql::sqlx::{Database, MySql, Pool, Postgres, query, query_scalar};
use tokio::sync::Mutex;

const CONNECTIONS: u32 = 16;

pub(super) fn postgres() -> Field {
    let server = servers::Postgres::start();
    let url = server.url();
    let rivals = vec![
        #[cfg(feature = "postgres-peer")]
        library::peer(server.url()),
        Peer::new("bare", Role::Rival, move || Bare::<Postgres>::connect(url.clone())),
    ];
    Field { connect: interfaces::to_url(server.url()), rivals, _server: Box::new(server) }
}

pub(super) fn mysql() -> Field {
    let server = servers::MySql::start();
    let url = server.url();
    let rivals = vec![Peer::new("bare", Role::Rival, move || Bare::<MySql>::connect(url.clone()))];
    Field { connect: interfaces::to_url(server.url()), rivals, _server: Box::new(server) }
}

/// Keeps its connections out of sqlx's pool, whose pings would add round trips.
struct Bare<D: Database> {
    pool: Pool<D>,
    idle: Mutex<Vec<D::Connection>>,
    slots: tokio::sync::Semaphore,
}

impl<D: Database> Bare<D> {
    async fn connect(url: String) -> Result<Self> {
        let pool = PoolOptions::new().connect_lazy(&url)?;
        Ok(Self {
            pool,
            idle: Mutex::default(),
            slots: tokio::sync::Semaphore::new(CONNECTIONS as usize),
        })
    }

    async fn connection(&self) -> Result<D::Connection> {
        let idle = self.idle.lock().await.pop();
        Ok(match idle {
            Some(connection) => connection,
            None => self.pool.acquire().await?.detach(),
        })
    }
}

#[async_trait]
impl Client for Bare<Postgres> {
    async fn cycle(&self, key: u64, section: &mut Section) -> Result<()> {
        let _slot = self.slots.acquire().await?;
        let mut connection = self.connection().await?;
        query("SELECT pg_advisory_lock($1)").bind(key as i64).execute(&mut connection).await?;
        section.run();
        query("SELECT pg_advisory_unlock($1)").bind(key as i64).execute(&mut connection).await?;
        self.idle.lock().await.push(connection);
        Ok(())
    }
}

#[async_trait]
impl Client for Bare<MySql> {
    async fn cycle(&self, key: u64, section: &mut Section) -> Result<()> {
        let _slot = self.slots.acquire().await?;
        let (mut connection, name) = (self.connection().await?, key_name(key));
        let lock = query_scalar::<_, i32>("SELECT GET_LOCK(?, 600)").bind(&name);
        if lock.fetch_all(&mut connection).await? != [1] {
            return Err("GET_LOCK timed out".into());
        }
        section.run();
        query("SELECT RELEASE_LOCK(?)").bind(&name).execute(&mut connection).await?;
        self.idle.lock().await.push(connection);
        Ok(())
    }
}

#[cfg(feature = "postgres-peer")]
mod library {
    use super::{Client, Peer, Result, Role, Section, async_trait, key_name};
    use distributed_lock_core::traits::{DistributedLock, LockHandle, LockProvider};
    use distributed_lock_postgres::PostgresLockProvider;

    pub(super) fn peer(url: String) -> Peer {
        Peer::new("library", Role::Rival, move || {
            let url = url.clone();
            async { Ok(PostgresLockProvider::new(url).await?) }
        })
    }

    #[async_trait]
    impl Client for PostgresLockProvider {
        async fn cycle(&self, key: u64, section: &mut Section) -> Result<()> {
            let handle = self.create_lock(&key_name(key)).acquire(None).await?;
            section.run();
            Ok(handle.release().await?)
        }
    }
}

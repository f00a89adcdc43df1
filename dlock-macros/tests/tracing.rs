//! `#[lock]` beside `#[instrument]`, and what it logs. Its output must also pass strict lints.

#![deny(unused, clippy::pedantic, clippy::panic, clippy::unwrap_used, clippy::shadow_unrelated)]

use async_trait::async_trait;
use dlock::{Locker, Result};
use std::io::read_to_string;
use std::sync::Arc;
use tracing::{info, instrument};

#[dlock::lock(locker = locks, prefix = "k", lease = "1s", on_busy = skip)]
#[instrument(skip(locks))]
async fn outside(locks: &Locker, #[key] id: u8) -> Result<()> {
    info!("ran");
    Ok(())
}

#[instrument(skip(locks))]
#[dlock::lock(locker = locks, prefix = "k", permits = 2)]
async fn inside(locks: &Locker, #[key] id: u8) -> Result<()> {
    info!("ran");
    Ok(())
}

#[async_trait]
trait Job {
    async fn method(&self, ids: (u8, u8)) -> Result<()>;
}

#[async_trait]
impl Job for Locker {
    #[instrument(skip_all)]
    #[dlock::lock(locker = self, prefix = "k", guard = held)]
    async fn method(&self, #[key] (id, _): (u8, u8)) -> Result<()> {
        info!("ran under {}, {}", held.key(), held.is_held());
        Ok(())
    }
}

#[tokio::test]
async fn spans_cover_the_body_and_a_skip_is_logged() -> Result<(), Box<dyn std::error::Error>> {
    let (reader, writer) = std::io::pipe()?;
    let subscriber = tracing_subscriber::fmt().with_ansi(false).with_writer(Arc::new(writer));
    let logging = tracing::subscriber::set_default(subscriber.finish());
    let locks = dlock::local();
    outside(&locks, 1).await?;
    inside(&locks, 2).await?;
    locks.method((3, 9)).await?;
    let _guard = locks.lock("k:4").await?;
    outside(&locks, 4).await?;
    drop(logging);

    let log = read_to_string(reader)?;
    for expected in [
        "outside{id=1}: tracing: ran",
        "inside{id=2}: tracing: ran",
        "method: tracing: ran under k:3, true",
        "outside{id=4}: dlock: skipped a call error=lock \"k:4\": busy",
    ] {
        assert!(log.contains(expected), "{expected} is not in:\n{log}");
    }
    Ok(())
}

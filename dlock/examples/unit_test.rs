//! Unit tests of contention, loss and outage, with no server and no real sleep.
//!
//! ```sh
//! cargo test -p dlock-rs --example unit_test
//! ```

use dlock::Locker;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use tokio::time::sleep;

const MINUTE: Duration = Duration::from_secs(60);

/// The code under test. It is given its `Locker`, so each test can have a server of its own.
struct Exporter {
    locks: Locker,
    published: AtomicBool,
}

impl Exporter {
    fn new(locks: Locker) -> Self {
        Self { locks, published: AtomicBool::new(false) }
    }

    #[dlock::lock(locker = self.locks, prefix = "export", wait = "1m", lease = "30s")]
    async fn export(&self, #[key] account: u64) -> dlock::Result<()> {
        sleep(10 * MINUTE).await;
        self.published.store(true, SeqCst);
        Ok(())
    }
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn main() -> dlock::Result<()> {
    Exporter::new(dlock::testing::Server::new().locker()).export(7).await?;
    println!("exported; run the tests with `cargo test -p dlock-rs --example unit_test`");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use dlock::ErrorKind;
    use dlock::testing::Server;
    use tokio::time::Instant;

    /// Starts an export, causes a fault a minute into it, and gives the error and when it came.
    async fn interrupted(server: &Server, fault: impl FnOnce()) -> (ErrorKind, Duration) {
        let (exporter, start) = (Exporter::new(server.locker()), Instant::now());
        let (result, ()) = tokio::join!(exporter.export(7), async {
            sleep(MINUTE).await;
            fault();
        });
        assert!(!exporter.published.load(SeqCst));
        (result.unwrap_err().kind(), start.elapsed())
    }

    #[tokio::test(start_paused = true)]
    async fn it_waits_a_minute_for_a_rival() {
        let (server, start) = (Server::new(), Instant::now());
        let exporter = Exporter::new(server.locker());
        let rival = server.hold("export:7").await.unwrap();
        assert_eq!(exporter.export(7).await.unwrap_err().kind(), ErrorKind::Busy);
        assert_eq!(start.elapsed().as_secs(), 60);

        drop(rival);
        exporter.export(7).await.unwrap();
        assert!(exporter.published.load(SeqCst));
        assert_eq!(server.grants().len(), 2);
    }

    #[tokio::test(start_paused = true)]
    async fn a_loss_stops_it_at_once() {
        let server = Server::new();
        let outcome = interrupted(&server, || assert!(server.revoke("export:7"))).await;
        assert_eq!(outcome, (ErrorKind::Lost, MINUTE));
    }

    #[tokio::test(start_paused = true)]
    async fn an_outage_stops_it_within_a_lease() {
        let server = Server::new();
        let (kind, after) = interrupted(&server, || server.set_unavailable(true)).await;
        assert_eq!(kind, ErrorKind::Lost);
        assert!(after < MINUTE + Duration::from_secs(30), "{after:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn it_does_not_start_during_an_outage() {
        let server = Server::new();
        server.set_unavailable(true);
        let error = Exporter::new(server.locker()).export(7).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(server.grants().is_empty());
    }
}

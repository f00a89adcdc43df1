//! A payment that is retried for 24 hours is charged once, and a declined one can be retried.

use dlock::Locker;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

struct Till {
    locks: Locker,
    taken: AtomicU64,
}

impl Till {
    /// Gives `None` if the payment has already been made.
    ///
    /// A crash between the charge and the mark repeats the charge, so a real one also sends `id` to
    /// the provider as its idempotency key.
    #[dlock::lock(locker = self.locks, prefix = "payment", once = "24h")]
    async fn pay(&self, #[key] id: u64, card: &str, cents: u64) -> Result<Option<String>> {
        tokio::time::sleep(Duration::from_millis(20)).await;
        if card == "expired" {
            return Err("the card was declined".into());
        }
        self.taken.fetch_add(cents, SeqCst);
        Ok(Some(format!("receipt for payment {id}")))
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let till = Till { locks: dlock::local(), taken: AtomicU64::new(0) };
    println!("first try:    {}", till.pay(9, "expired", 500).await.unwrap_err());

    let clicks = tokio::try_join!(till.pay(9, "valid", 500), till.pay(9, "valid", 500))?;
    println!("double click: {clicks:?}");
    assert_ne!(clicks.0.is_some(), clicks.1.is_some());

    assert_eq!(till.pay(9, "valid", 500).await?, None);
    assert_eq!(till.taken.into_inner(), 500);
    Ok(())
}

//! Transfers in opposite directions lock both accounts, and neither deadlock nor lose money.

use dlock::Locker;
use futures_util::future::try_join_all;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

/// Stands for database rows: each read and write is atomic, but a read and then a write is not.
struct Bank {
    locks: Locker,
    balances: [AtomicU64; 2],
}

impl Bank {
    /// Says whether the money moved.
    #[dlock::lock(locker = self.locks, prefix = "account", all = [from, to])]
    async fn transfer(&self, from: usize, to: usize, cents: u64) -> dlock::Result<bool> {
        let [source, target] = [from, to].map(|account| self.balances[account].load(SeqCst));
        if from == to || source < cents {
            return Ok(false);
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
        self.balances[from].store(source - cents, SeqCst);
        self.balances[to].store(target + cents, SeqCst);
        Ok(true)
    }
}

#[tokio::main]
async fn main() -> dlock::Result<()> {
    let bank = Bank { locks: dlock::local(), balances: [1000, 1000].map(AtomicU64::new) };
    let transfers = (0..10).flat_map(|_| [bank.transfer(0, 1, 30), bank.transfer(1, 0, 10)]);
    try_join_all(transfers).await?;
    assert!(!bank.transfer(0, 1, 5000).await?, "an overdraft is refused");

    let balances = bank.balances.map(AtomicU64::into_inner);
    println!("balances after 20 transfers at once: {balances:?}");
    assert_eq!(balances, [800, 1200]);
    Ok(())
}

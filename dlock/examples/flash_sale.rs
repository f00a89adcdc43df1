//! Buyers race for limited stock, first without a lock and then with one.
//!
//! ```sh
//! cargo run -p dlock-rs --example flash_sale
//! DLOCK_URL=redis://127.0.0.1:6379 cargo run -p dlock-rs --features redis --example flash_sale
//! ```

use dlock::Locker;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};
use tokio::sync::Barrier;
use tokio::task::JoinSet;

const BUYERS: usize = 40;
const STOCK: u32 = 10;
const PAYMENT: Duration = Duration::from_millis(20);

/// Stands for a database row: each read and write is atomic, but a read and then a write is not.
struct Shelf {
    stock: AtomicU32,
}

struct Purchase {
    bought: bool,
    waited: Duration,
}

impl Shelf {
    async fn buy(&self, arrived: Instant) -> Purchase {
        let waited = arrived.elapsed();
        let stock = self.stock.load(SeqCst);
        if stock > 0 {
            tokio::time::sleep(PAYMENT).await;
            self.stock.store(stock - 1, SeqCst);
        }
        Purchase { bought: stock > 0, waited }
    }

    #[dlock::lock(locker = locks, prefix = "flash-sale", wait = "30s")]
    async fn buy_locked(
        &self,
        locks: &Locker,
        #[key] item: &str,
        arrived: Instant,
    ) -> dlock::Result<Purchase> {
        Ok(self.buy(arrived).await)
    }
}

/// Lets all buyers in at once. Those who have a `Locker` use it.
async fn sale(buyers: impl Iterator<Item = Option<Locker>>) -> dlock::Result<Vec<Purchase>> {
    let shelf = Arc::new(Shelf { stock: AtomicU32::new(STOCK) });
    let doors = Arc::new(Barrier::new(BUYERS));
    let mut tasks = JoinSet::new();
    for locks in buyers {
        let (shelf, doors) = (shelf.clone(), doors.clone());
        tasks.spawn(async move {
            doors.wait().await;
            match locks {
                Some(locks) => shelf.buy_locked(&locks, "sneakers", Instant::now()).await,
                None => Ok(shelf.buy(Instant::now()).await),
            }
        });
    }
    tasks.join_all().await.into_iter().collect()
}

/// One `Locker` for each buyer: a client of its own if `DLOCK_URL` names a server.
async fn lockers() -> dlock::Result<Vec<Locker>> {
    let Some(url) = std::env::var_os("DLOCK_URL").filter(|url| !url.is_empty()) else {
        println!("{BUYERS} buyers, {STOCK} in stock; the buyers share an in-process Locker");
        return Ok(vec![dlock::local(); BUYERS]);
    };
    let mut lockers = Vec::new();
    for _ in 0..BUYERS {
        lockers.push(dlock::connect(url.to_string_lossy()).await?);
    }
    let backend = lockers[0].backend_name();
    println!("{BUYERS} buyers, {STOCK} in stock; each buyer is a separate {backend} client");
    Ok(lockers)
}

/// Prints a sale's outcome, and says whether it oversold.
fn report(title: &str, purchases: &[Purchase]) -> bool {
    let sold = purchases.iter().filter(|purchase| purchase.bought).count();
    let excess = sold.saturating_sub(STOCK as usize);
    let verdict = if excess > 0 { format!("OVERSOLD by {excess}") } else { "none oversold".into() };
    println!("{title:<21}sold {sold} of {STOCK}, {verdict}");
    excess > 0
}

async fn compare() -> dlock::Result<ExitCode> {
    let lockers = lockers().await?;
    report("without a lock:", &sale(std::iter::repeat_n(None, BUYERS)).await?);
    let mut purchases = sale(lockers.iter().cloned().map(Some)).await?;
    let oversold = report("with #[dlock::lock]:", &purchases);

    purchases.sort_by_key(|purchase| purchase.waited);
    let [least, median, most] = [0, BUYERS / 2, BUYERS - 1].map(|rank| purchases[rank].waited);
    println!("waits for the lock:  least {least:.1?}, median {median:.1?}, most {most:.1?}");
    for locks in lockers {
        locks.shutdown().await;
    }
    Ok(if oversold { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

#[tokio::main]
async fn main() -> ExitCode {
    compare().await.unwrap_or_else(|error| {
        eprintln!("flash_sale: {error}");
        ExitCode::FAILURE
    })
}

//! A holder stalls between its read and its write, and the store refuses its stale token.

use dlock::testing::Server;

/// Stands for a database row that keeps the highest token that it has seen.
struct Row {
    stock: u32,
    fence: i64,
}

#[derive(Debug, PartialEq)]
struct Stale;

impl Row {
    /// `UPDATE item SET fence = $1 WHERE fence <= $1 RETURNING stock`
    fn read(&mut self, token: i64) -> Result<u32, Stale> {
        if token < self.fence {
            return Err(Stale);
        }
        self.fence = token;
        Ok(self.stock)
    }

    /// `UPDATE item SET stock = $2 WHERE fence = $1`
    fn write(&mut self, token: i64, stock: u32) -> Result<(), Stale> {
        if token != self.fence {
            return Err(Stale);
        }
        self.stock = stock;
        Ok(())
    }
}

#[tokio::main]
async fn main() -> dlock::Result<()> {
    let (server, mut row) = (Server::new(), Row { stock: 10, fence: 0 });

    let stalled = server.locker().lock("item:7").await?;
    let old = stalled.token().as_i64();
    let old_stock = row.read(old).expect("no later token has been seen");
    server.revoke("item:7"); // as when a lease runs out during a long pause

    let successor = server.locker().lock("item:7").await?;
    let new = successor.token().as_i64();
    let stock = row.read(new).expect("tokens rise");

    // The read has moved the fence, so the stale write fails even before the new one is made.
    assert_eq!(row.write(old, old_stock - 1), Err(Stale));
    assert_eq!(row.write(new, stock - 3), Ok(()));
    assert_eq!(row.read(old), Err(Stale));
    assert_eq!(row.stock, 7);
    println!("token {old} was refused, token {new} wrote; {} in stock", row.stock);
    successor.release().await
}

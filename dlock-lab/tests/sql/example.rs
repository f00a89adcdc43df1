//! Runs the `transaction` example, which needs a database.

#[expect(dead_code, reason = "its `main` only reads the URL")]
#[path = "../../../dlock/examples/transaction.rs"]
mod transaction;

#[tokio::test]
async fn withdrawals_never_overspend() {
    let server = dlock_lab::servers::Postgres::start();
    assert_eq!(transaction::race(&server.url()).await.unwrap(), 3);
}

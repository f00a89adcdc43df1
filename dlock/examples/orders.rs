//! An axum service in which equal orders never run at the same time.
//!
//! ```sh
//! cargo run -p dlock-rs --example orders    # or `-- 127.0.0.1:3001` for another address
//! url='http://127.0.0.1:3000/orders/place-fast?user=7&order=42'
//! curl -X POST "$url" & curl -X POST "$url"
//! ```
//!
//! Its locks are in-process unless `DLOCK_URL` names a server.

use axum::Router;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use dlock::{ErrorKind, Locker};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;
use tokio::net::TcpListener;

const WORK: Duration = Duration::from_millis(500);

#[derive(serde::Deserialize, dlock::KeyPart)]
struct Order {
    #[key]
    user: u64,
    #[key]
    order: u64,
}

struct Shop {
    locks: Locker,
    receipts: AtomicU64,
}

type Shared = State<Arc<Shop>>;
type Reply = Result<(StatusCode, String), AppError>;

impl Shop {
    async fn place(&self) -> Reply {
        tokio::time::sleep(WORK).await;
        let receipt = self.receipts.fetch_add(1, SeqCst) + 1;
        Ok((StatusCode::OK, format!("placed, receipt {receipt}\n")))
    }
}

#[dlock::lock(locker = shop.locks, prefix = "order", wait = "0s")]
async fn place_fast(shop: Shared, #[key] Query(order): Query<Order>) -> Reply {
    shop.place().await
}

#[dlock::lock(locker = shop.locks, prefix = "order", wait = "5s")]
async fn place_wait(shop: Shared, #[key] Query(order): Query<Order>) -> Reply {
    shop.place().await
}

#[dlock::lock(locker = shop.locks, prefix = "order", wait = "0s", fallback = queue)]
async fn place_or_queue(shop: Shared, #[key] Query(order): Query<Order>) -> Reply {
    shop.place().await
}

/// A background task stands for a durable queue.
async fn queue(shop: Shared, order: Query<Order>) -> Reply {
    tokio::spawn(async {
        if let Err(AppError(error)) = place_wait(shop, order).await {
            eprintln!("a queued order failed: {error}");
        }
    });
    Ok((StatusCode::ACCEPTED, "queued\n".into()))
}

struct AppError(dlock::Error);

impl From<dlock::Error> for AppError {
    fn from(error: dlock::Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for AppError {
    /// The error's own text names hosts and processes, so it goes to the log alone.
    fn into_response(self) -> Response {
        eprintln!("{}", self.0);
        match self.0.kind() {
            ErrorKind::Busy => (StatusCode::CONFLICT, "this order is being placed\n"),
            ErrorKind::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, "try again later\n"),
            _ => (StatusCode::INTERNAL_SERVER_ERROR, "the order may not have been placed\n"),
        }
        .into_response()
    }
}

fn app(locks: Locker) -> Router {
    Router::new()
        .route("/orders/place-fast", post(place_fast))
        .route("/orders/place-wait", post(place_wait))
        .route("/orders/place-or-queue", post(place_or_queue))
        .with_state(Arc::new(Shop { locks, receipts: AtomicU64::new(0) }))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let locks = match std::env::var_os("DLOCK_URL") {
        Some(url) if !url.is_empty() => dlock::installed().await?.clone(),
        _ => dlock::local(),
    };
    let address = std::env::args().nth(1).unwrap_or_else(|| "127.0.0.1:3000".into());
    let listener = TcpListener::bind(&address).await;
    let listener = listener.map_err(|error| format!("cannot listen on {address}: {error}"))?;
    println!("listening on http://{}, with {} locks", listener.local_addr()?, locks.backend_name());
    Ok(axum::serve(listener, app(locks)).await?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use dlock::testing::Server;
    use std::net::SocketAddr;
    use std::time::Instant;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpStream;

    async fn serve(locks: Locker) -> SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(axum::serve(listener, app(locks)).into_future());
        address
    }

    /// The status and the body, as in `202 queued`.
    async fn place(address: SocketAddr, how: &str, order: u64) -> String {
        let mut stream = TcpStream::connect(address).await.unwrap();
        let request = format!("POST /orders/place-{how}?user=7&order={order} HTTP/1.0\r\n\r\n");
        stream.write_all(request.as_bytes()).await.unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).await.unwrap();
        let (head, body) = response.split_once("\r\n\r\n").unwrap();
        format!("{} {}", head.split(' ').nth(1).unwrap(), body.trim())
    }

    async fn at_once(address: SocketAddr, how: &str, orders: [u64; 2]) -> [String; 2] {
        let [one, other] = orders.map(|order| place(address, how, order));
        let mut replies: [String; 2] = tokio::join!(one, other).into();
        replies.sort();
        replies
    }

    const BOTH: [&str; 2] = ["200 placed, receipt 1", "200 placed, receipt 2"];

    #[tokio::test]
    async fn place_fast_refuses_one_of_two_equal_orders() {
        let replies = at_once(serve(dlock::local()).await, "fast", [42, 42]).await;
        assert_eq!(replies, ["200 placed, receipt 1", "409 this order is being placed"]);
    }

    #[tokio::test]
    async fn different_orders_do_not_conflict() {
        assert_eq!(at_once(serve(dlock::local()).await, "fast", [1, 2]).await, BOTH);
    }

    #[tokio::test]
    async fn place_wait_takes_equal_orders_in_turn() {
        let start = Instant::now();
        assert_eq!(at_once(serve(dlock::local()).await, "wait", [42, 42]).await, BOTH);
        assert!(start.elapsed() >= 2 * WORK);
    }

    #[tokio::test]
    async fn the_fallback_queues_the_second_order() {
        let address = serve(dlock::local()).await;
        let replies = at_once(address, "or-queue", [42, 42]).await;
        assert_eq!(replies, ["200 placed, receipt 1", "202 queued"]);
        assert_eq!(place(address, "wait", 42).await, "200 placed, receipt 3");
    }

    #[tokio::test]
    async fn an_outage_is_neither_a_conflict_nor_queued() {
        let server = Server::new();
        let address = serve(server.locker()).await;
        server.set_unavailable(true);
        for how in ["fast", "or-queue"] {
            assert_eq!(place(address, how, 42).await, "503 try again later");
        }
    }
}

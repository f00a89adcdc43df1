//! What the Redis-specific tests share.

use dlock::backend::DistributedLock;
use dlock::{ErrorKind, Guard, Locker, Request};
use dlock_lab::servers::Redis;
use redis::FromRedisValue;
use std::time::{Duration, Instant};
use tokio::task::JoinHandle;

/// Far below the default lease, and so below any renewal or expiry that could hide a fault.
pub const PROMPTLY: Duration = Duration::from_secs(2);

pub async fn client(url: &str) -> Locker {
    dlock::connect(url).await.unwrap()
}

pub async fn assert_refused(url: &str, kind: ErrorKind, words: &str) {
    let error = promptly(dlock::connect(url)).await.expect_err(url);
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(words), "{error}");
    assert!(!format!("{error:?} {:?}", std::error::Error::source(&error)).contains("hunter"));
}

pub async fn warnings(url: &str) -> Vec<String> {
    let endpoint = Locker::builder().endpoint(url).unwrap();
    dlock_redis::RedisBackend::connect(endpoint).await.unwrap().warnings().await.unwrap()
}

/// Runs a command as a client that is not dlock. Its words are split at spaces.
pub fn ask<T: FromRedisValue>(server: &Redis, line: &str) -> T {
    send(server, redis::Cmd::new().arg(line.split(' ').collect::<Vec<_>>()))
}

pub fn send<T: FromRedisValue>(server: &Redis, command: &redis::Cmd) -> T {
    command.query(&mut redis::Client::open(server.url()).unwrap()).unwrap()
}

/// Every key on the server, sorted, with bytes that are not ASCII escaped.
pub fn keys(server: &Redis) -> Vec<String> {
    let keys: Vec<Vec<u8>> = ask(server, "KEYS *");
    let mut keys: Vec<_> = keys.iter().map(|key| key.escape_ascii().to_string()).collect();
    keys.sort();
    keys
}

pub async fn promptly<T>(future: impl IntoFuture<Output = T>) -> T {
    tokio::time::timeout(PROMPTLY, future).await.expect("it did not happen promptly")
}

pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !holds().await {
        assert!(start.elapsed() < Duration::from_secs(15), "never happened: {what}");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

/// Starts a request, and returns once it waits on the server.
pub async fn queued(observer: &Locker, key: &str, request: Request) -> JoinHandle<Guard> {
    let waiters = async || observer.inspect(key).await.unwrap().waiters.len();
    let before = waiters().await;
    let waiter = tokio::spawn(async { request.wait_forever().await.unwrap() });
    eventually("the request queues", async || waiters().await > before).await;
    waiter
}

/// Bounds what has to wait for a failover.
pub async fn in_the_end<T>(future: impl IntoFuture<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(40), future).await.expect("it never happened")
}

/// Whether a client that can be told of its turn is connected.
pub fn has_subscriber(server: &Redis) -> bool {
    !ask::<Vec<String>>(server, "PUBSUB CHANNELS dlock:*").is_empty()
}

/// How many commands the server has run, within scripts too.
pub fn commands_run(server: &Redis) -> u64 {
    ask::<redis::InfoDict>(server, "INFO stats").get("total_commands_processed").unwrap()
}

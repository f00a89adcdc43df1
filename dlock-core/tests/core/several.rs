use crate::link::{Fate, Link};
use crate::{kind, ms, secs, settle, tickets, timed};
use dlock_core::{ErrorKind, Key, key};
use dlock_local::testing::Server;
use tokio::time::sleep;

#[tokio::test(start_paused = true)]
async fn free_keys_cost_one_round_trip_in_all() {
    let (link, locks) = Link::to(&Server::new());
    link.set(|_| Fate { back: ms(10), ..Fate::default() });
    let (guard, took) = timed(locks.lock_all((0..1000).map(|n| key!("k", n % 500)))).await;
    assert_eq!((took, link.count("enter")), (ms(10), 500));
    assert_eq!(timed(guard.unwrap().release()).await.1, ms(10));
}

#[tokio::test(start_paused = true)]
async fn a_wait_holds_only_earlier_keys_and_a_failure_holds_none() {
    let server = Server::new();
    let (locks, _other) = (server.locker(), server.hold("b").await.unwrap());
    let all = tokio::spawn(timed(locks.lock_all(["c", "b", "a"])));
    settle().await;
    assert_eq!((tickets(&locks, "a").await, tickets(&locks, "c").await), (1, 0));
    let (result, took) = all.await.unwrap();
    let error = result.unwrap_err();
    assert_eq!((error.kind(), error.key(), took), (ErrorKind::Busy, Some(&"b".into()), secs(5)));
    assert_eq!((locks.list("").await.unwrap().len(), locks.keys_in_use()), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_key_lost_during_the_wait_is_taken_again_and_one_lost_later_loses_all() {
    let server = Server::new();
    let other = server.hold("b").await.unwrap();
    let all = tokio::spawn(server.locker().lock_all(["a", "b"]).wait_forever().into_future());
    sleep(secs(100)).await;
    assert!(server.revoke("a"));
    drop(other);
    let guard = all.await.unwrap().unwrap();
    assert!(guard.is_held() && guard.token_for("a") == Some(guard.token()));
    assert_eq!(guard.token_for("c"), None);
    server.revoke("b");
    guard.lost().await;
    assert_eq!(guard.release().await.unwrap_err().key(), Some(&"b".into()));
}

#[tokio::test(start_paused = true)]
async fn stripes_are_pinned_and_fold_duplicates() {
    let locks = Server::new().locker();
    let name = async |key: Key| locks.lock(key).striped(16).await.unwrap().key().to_string();
    assert_eq!(name("order:42".into()).await, "order:#11");
    assert_eq!(name(Key::builder("a:b").delimiter("/").part(&1).build()).await, "a:b/#12");
    assert_eq!(name("plain".into()).await, "#15");
    let guard = locks.lock_all((0..100).map(|n| key!("k", n))).striped(4).await.unwrap();
    assert_eq!(locks.list("k").await.unwrap().len(), 4);
    assert!(guard.token_for("k:99").is_some());
}

#[tokio::test(start_paused = true)]
async fn no_keys_too_many_keys_and_no_stripes_are_refused() {
    let server = Server::new();
    let locks = server.locker();
    assert_eq!(kind(locks.lock_all(Vec::<Key>::new()).await), ErrorKind::InvalidKey);
    assert_eq!(kind(locks.lock_all((0..).map(|n: u64| key!("k", n))).await), ErrorKind::InvalidKey);
    assert_eq!(kind(locks.lock_all(["a", ""]).await), ErrorKind::InvalidKey);
    assert_eq!(kind(locks.lock("a").striped(0).await), ErrorKind::Config);
    assert_eq!(server.grants(), []);
}

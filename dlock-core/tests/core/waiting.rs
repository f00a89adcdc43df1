use crate::link::{Fate, Link};
use crate::{kind, ms, secs, settle, tickets, timed};
use dlock_core::{ErrorKind, Guard, Locker, Request, Result};
use dlock_local::testing::Server;
use futures_util::future::join_all;
use futures_util::{FutureExt, poll};
use std::time::Duration;
use tokio::task::JoinHandle;
use tokio::time::sleep;

async fn start(request: Request) -> JoinHandle<Result<Guard>> {
    let task = tokio::spawn(request.into_future());
    tokio::task::yield_now().await;
    task
}

#[tokio::test(start_paused = true)]
async fn the_default_wait_ends_as_busy_and_names_the_holder() {
    let server = Server::new();
    let (locks, _other) = (server.locker(), server.hold("k").await.unwrap());
    let (result, took) = timed(locks.lock("k")).await;
    let error = result.unwrap_err();
    assert_eq!((error.kind(), took), (ErrorKind::Busy, secs(5)));
    let holder = error.holder().unwrap();
    assert_eq!((holder.pid(), holder.label()), (Some(std::process::id()), Some("test server")));
    assert_eq!((tickets(&locks, "k").await, locks.keys_in_use()), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn many_tasks_need_one_ticket_and_go_in_order() {
    let server = Server::new();
    let (locks, other) = (server.locker(), server.hold("k").await.unwrap());
    let mut tasks = Vec::new();
    for _ in 0..1000 {
        let request = locks.lock("k");
        tasks.push(tokio::spawn(async { request.await.unwrap().token() }));
        tokio::task::yield_now().await;
    }
    assert_eq!(tickets(&locks, "k").await, 2);
    drop(other);
    let tokens: Vec<_> = join_all(tasks).await.into_iter().map(Result::unwrap).collect();
    assert!(tokens.is_sorted_by(|a, b| a < b));
    // A grant serves its first holder and 255 more.
    assert_eq!(server.grants().len(), 1 + 4);
    assert_eq!(tokens[255].get(), tokens[0].get() + 255);
}

#[tokio::test(start_paused = true)]
async fn hand_over_needs_a_young_grant_of_the_same_lease() {
    for (age, lease, hands_over) in [(1, 30, true), (2, 30, false), (1, 20, false)] {
        let server = Server::new();
        let locks = server.locker();
        let first = locks.lock("k").await.unwrap();
        let (held, next) = (first.held(), start(locks.lock("k").lease(secs(lease))).await);
        let remote = start(server.locker().lock("k")).await;
        sleep(ms(age)).await;
        first.release().await.unwrap();
        settle().await;
        assert!(!held.is_held());
        assert_eq!((next.is_finished(), remote.is_finished()), (hands_over, !hands_over));
    }
}

#[tokio::test(start_paused = true)]
async fn a_ticket_whose_taker_has_gone_is_released() {
    let server = Server::new();
    let locks = server.locker();
    let first = locks.lock("k").await.unwrap();
    let mut taker = locks.lock("k").into_future();
    assert!(poll!(&mut taker).is_pending());
    drop((first, taker));
    assert!(server.locker().try_lock("k").await.unwrap().is_some());
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_gives_up_leaves_its_place_to_the_next() {
    let server = Server::new();
    let (locks, other) = (server.locker(), server.hold("k").await.unwrap());
    let hasty = start(locks.lock("k").wait(secs(1))).await;
    let patient = start(locks.lock("k")).await;
    let remote = start(server.locker().lock("k")).await;
    assert_eq!(kind(hasty.await.unwrap()), ErrorKind::Busy);
    drop(other);
    let (guard, took) = timed(patient).await;
    assert!(guard.as_ref().unwrap().is_ok() && took.is_zero() && !remote.is_finished());
}

#[tokio::test(start_paused = true)]
async fn a_local_writer_holds_back_later_readers() {
    let locks = Server::new().locker();
    let readers =
        (locks.lock("k").shared().await.unwrap(), locks.lock("k").shared().await.unwrap());
    let writer = start(locks.lock("k")).await;
    assert_eq!(kind(locks.lock("k").shared().wait(Duration::ZERO).await), ErrorKind::Busy);
    drop(readers);
    assert!(writer.await.unwrap().is_ok());
}

fn slow_locker(server: &Server) -> (Link, Locker) {
    let (link, locks) = Link::to(server);
    link.set(|_| Fate { there: ms(10), back: ms(10), ..Fate::default() });
    (link, locks)
}

#[tokio::test(start_paused = true)]
async fn a_dropped_or_cancelled_lock_is_free_to_the_next_try() {
    let (_, locks) = slow_locker(&Server::new());
    drop(locks.lock("k").await.unwrap());
    drop(locks.try_lock("k").await.unwrap().unwrap().release().now_or_never());
    sleep(secs(1)).await;
    assert!(locks.lock("k").into_future().now_or_never().is_none());
    assert!(locks.try_lock("k").await.unwrap().is_some());

    let permit = || locks.lock("p").permits(2).wait(Duration::ZERO);
    let (_kept, dropped) = (permit().await.unwrap(), permit().await.unwrap());
    drop(dropped);
    let _again = permit().await.unwrap();
    assert_eq!(kind(permit().await), ErrorKind::Busy);
}

#[tokio::test(start_paused = true)]
async fn a_crowd_of_tries_shares_the_servers_answer() {
    let server = Server::new();
    let ((link, locks), _other) = (slow_locker(&server), server.hold("k").await.unwrap());
    let (tries, took) = timed(join_all((0..500).map(|_| locks.try_lock("k")))).await;
    assert!(tries.into_iter().all(|guard| guard.unwrap().is_none()));
    assert_eq!((link.count("enter"), took), (2, ms(40)));

    let tries = join_all((0..500).map(|_| locks.try_lock("free"))).await;
    assert_eq!(tries.into_iter().filter_map(Result::unwrap).count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_wait_shorter_than_the_round_trip_still_gets_a_free_lock() {
    let (_, locks) = slow_locker(&Server::new());
    assert!(locks.lock("k").wait(ms(1)).await.unwrap().is_held());
}

#[tokio::test(start_paused = true)]
async fn shutdown_releases_holders_and_fails_waiters() {
    let server = Server::new();
    let (locks, _other) = (server.locker(), server.hold("theirs").await.unwrap());
    let guard = locks.lock("ours").await.unwrap();
    let waiters = [start(locks.lock("ours")).await, start(locks.lock("theirs")).await];
    locks.shutdown().await;
    let witness = server.locker();
    assert_eq!((tickets(&witness, "ours").await, tickets(&witness, "theirs").await), (0, 1));
    for waiter in waiters {
        assert_eq!(kind(waiter.await.unwrap()), ErrorKind::Closed);
    }
    assert_eq!(kind(guard.release().await), ErrorKind::Lost);
    assert_eq!((kind(locks.try_lock("new").await), locks.keys_in_use()), (ErrorKind::Closed, 0));
}

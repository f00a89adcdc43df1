use crate::{kind, ms, secs, settle, timed};
use dlock_core::{Error, ErrorKind, Locker, OnLost, Result};
use dlock_local::LocalBackend;
use dlock_local::testing::Server;
use futures_util::future::try_join_all;
use std::time::Duration;
use tokio::time::sleep;

#[tokio::test(start_paused = true)]
async fn siblings_take_turns_at_every_depth_without_the_server() {
    let server = Server::new();
    let locks = &server.locker();
    let leaf = async |held: dlock_core::Held| {
        sleep(ms(10)).await;
        Ok::<_, Error>(held.token())
    };
    let branch = async |_| try_join_all((0..3).map(|_| locks.lock("k").run(leaf))).await;
    let root = async |_| try_join_all((0..2).map(|_| locks.lock("k").run(branch))).await;
    let (tokens, took) = timed(locks.lock("k").run(root)).await;
    assert_eq!((tokens.unwrap().concat(), took), (vec![server.grants()[0].token; 6], ms(60)));
    assert_eq!((server.grants().len(), locks.keys_in_use()), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn only_the_same_locker_inside_run_re_enters() {
    let server = Server::new();
    let locks = server.locker();
    let guard = locks.lock("k").await.unwrap();
    assert!(locks.try_lock("k").await.unwrap().is_none());
    let body = async |held: dlock_core::Held| {
        assert!(server.locker().try_lock("k").await?.is_none());
        let request = || locks.lock("k").wait(Duration::ZERO).into_future();
        assert_eq!(kind(tokio::spawn(request()).await.unwrap()), ErrorKind::Busy);
        assert_eq!(tokio::spawn(held.enter(request())).await.unwrap()?.token(), held.token());
        Ok::<_, Error>(())
    };
    guard.run(body).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn an_upgrade_fails_at_once_and_a_downgrade_works() {
    let locks = &Server::new().locker();
    let ask = |mode| match mode {
        0 => locks.lock("k"),
        1 => locks.lock("k").shared(),
        count => locks.lock("k").permits(count),
    };
    for (outer, inner) in (0..4).flat_map(|outer| (0..4).map(move |inner| (outer, inner))) {
        let (result, took) = timed(ask(outer).run(async |_| ask(inner).await.map(drop))).await;
        let expected = if outer == 0 || outer == inner { Ok(()) } else { Err(ErrorKind::Deadlock) };
        assert_eq!((result.map_err(|error| error.kind()), took), (expected, Duration::ZERO));
    }
}

#[tokio::test(start_paused = true)]
async fn one_permit_is_room_for_one_sibling() {
    let locks = &Server::new().locker();
    let body = async |_| {
        let _first = locks.lock("k").permits(4).await?;
        locks.lock("k").permits(4).await
    };
    assert_eq!(kind(locks.lock("k").permits(4).run(body).await), ErrorKind::Busy);
}

#[tokio::test(start_paused = true)]
async fn an_inner_guard_ends_with_the_outer_hold_and_its_waiters_queue_afresh() {
    let locks = Server::new().locker();
    let body = async |held: dlock_core::Held| {
        let inner = locks.lock("k").await?;
        let waiter = tokio::spawn(held.enter(locks.lock("k").into_future()));
        settle().await;
        Ok::<_, Error>((inner, waiter))
    };
    let (inner, waiter) = locks.lock("k").run(body).await.unwrap();
    inner.lost().await;
    assert!(waiter.await.unwrap().unwrap().token() > inner.token());
    assert_eq!(kind(inner.release().await), ErrorKind::Lost);
}

#[tokio::test(start_paused = true)]
async fn a_lost_hold_cannot_be_re_entered() {
    let server = Server::new();
    let (locks, mut inner) = (server.locker(), None);
    let body = async |_| {
        server.revoke("k");
        inner = Some(kind(locks.lock("k").await));
        Ok::<_, Error>(())
    };
    let outer = kind(locks.lock("k").on_lost(OnLost::Finish).run(body).await);
    assert_eq!((outer, inner), (ErrorKind::Lost, Some(ErrorKind::Lost)));
}

#[tokio::test(start_paused = true)]
async fn a_hold_that_was_handed_over_does_not_share_its_heirs_loss() {
    let server = Server::new();
    let locks = server.locker();
    let first = locks.lock("k").await.unwrap();
    let held = first.held();
    let (_heir, ()) = tokio::join!(biased; locks.lock("k").into_future(), async { drop(first) });
    server.revoke("k");
    assert!(held.enter(locks.lock("k").into_future()).await.unwrap().token() > held.token());
}

#[tokio::test(start_paused = true)]
async fn an_inner_max_hold_ends_the_inner_guard_alone() {
    let locks = Server::new().locker();
    let body =
        async |_| Ok::<_, Error>(timed(locks.lock("k").max_hold(secs(1)).await?.lost()).await.1);
    assert_eq!(locks.lock("k").run(body).await.unwrap(), secs(1));
}

#[test]
fn a_runtime_inside_a_blocking_body_does_not_lend_the_hold_to_its_tasks() -> Result<()> {
    let locks = Locker::new(LocalBackend::new());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    locks.lock("k").run_blocking(|_| {
        let request = || locks.lock("k").wait(Duration::ZERO).into_future();
        assert_eq!(kind(runtime.block_on(runtime.spawn(request())).unwrap()), ErrorKind::Busy);
        runtime.block_on(request()).map(drop)
    })
}

use crate::link::{Fate, Link};
use crate::{kind, ms, secs};
use dlock_core::{Error, ErrorKind, Held, Once, Result};
use dlock_local::testing::Server;
use futures_util::future::try_join_all;
use std::time::Duration;
use tokio::time::sleep;

const DAY: Duration = secs(24 * 60 * 60);

async fn succeed(_: Held) -> Result<()> {
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_failure_can_be_retried_and_a_success_stands_for_its_time() {
    let server = Server::new();
    let fail = async |_| Err::<(), _>(Error::config("declined"));
    assert_eq!(kind(server.locker().lock("pay").once(DAY, fail).await), ErrorKind::Config);
    let mut hours = Vec::new();
    for hour in 0..30 {
        if server.locker().lock("pay").once(DAY, succeed).await.unwrap() == Once::Ran(()) {
            hours.push(hour);
        }
        sleep(DAY / 24).await;
    }
    assert_eq!(hours, [0, 24]);
}

#[tokio::test(start_paused = true)]
async fn a_crowd_runs_the_body_once() {
    let locks = Server::new().locker();
    let runs = try_join_all((0..300).map(|_| locks.lock("k").once(DAY, succeed))).await.unwrap();
    assert_eq!(runs.iter().filter(|run| **run == Once::Ran(())).count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_mark_whose_reply_is_lost_is_confirmed_by_its_repeat() {
    let (link, locks) = Link::to(&Server::new());
    link.once("mark", Fate { loses_reply: true, ..Fate::default() });
    assert_eq!(locks.lock("k").once(DAY, succeed).await.unwrap(), Once::Ran(()));
}

#[tokio::test(start_paused = true)]
async fn an_unconfirmed_mark_is_an_error_and_is_retried() {
    let server = Server::new();
    let body = async |_| {
        server.set_unavailable(true);
        Ok::<_, Error>(())
    };
    let error = server.locker().lock("k").once(DAY, body).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Unavailable && error.to_string().contains("the work ran"));
    sleep(secs(5)).await;
    server.set_unavailable(false);
    assert_eq!(server.locker().lock("k").once(DAY, succeed).await.unwrap(), Once::AlreadyDone);
}

#[tokio::test(start_paused = true)]
async fn a_ticket_that_has_expired_marks_nothing() {
    let server = Server::new();
    let (link, locks) = Link::to(&server);
    link.set(|call| Fate { there: secs(2) * u32::from(call == "mark"), ..Fate::default() });
    assert_eq!(kind(locks.lock("k").lease(secs(1)).once(DAY, succeed).await), ErrorKind::Lost);
    assert_eq!(server.locker().lock("k").once(DAY, succeed).await.unwrap(), Once::Ran(()));
}

#[tokio::test(start_paused = true)]
async fn inside_a_hold_of_its_key_it_marks_and_keeps_the_hold() {
    let locks = Server::new().locker();
    let body = async |held: Held| {
        let once = || locks.lock("k").once(DAY, succeed);
        Ok::<_, Error>((once().await?, once().await?, held.is_held()))
    };
    assert_eq!(locks.lock("k").run(body).await.unwrap(), (Once::Ran(()), Once::AlreadyDone, true));
}

#[tokio::test(start_paused = true)]
async fn it_takes_one_exclusive_plain_key() {
    let locks = Server::new().locker();
    let lock = || locks.lock("k");
    for request in
        [lock().shared(), lock().permits(1), lock().striped(4), locks.lock_all(["a", "b"])]
    {
        assert_eq!(kind(request.once(DAY, succeed).await), ErrorKind::Config);
    }
    assert_eq!(kind(lock().once(ms(0), succeed).await), ErrorKind::Config);
}

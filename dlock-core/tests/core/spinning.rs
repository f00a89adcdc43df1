use crate::{kind, ms, secs, settle, tickets, timed};
use dlock_core::{ErrorKind, Spin};
use dlock_local::testing::Server;

#[test]
fn delays_follow_their_curves() {
    let delays = |spin: Spin| -> Vec<_> {
        (1..=4).map_while(|tries| spin.delay(tries)).map(|delay| delay.as_millis()).collect()
    };
    assert_eq!(delays(Spin::fixed(ms(10))), [10, 10, 10, 10]);
    assert_eq!(delays(Spin::linear(ms(10))), [10, 20, 30, 40]);
    assert_eq!(delays(Spin::exponential(ms(10)).cap(ms(50))), [10, 20, 40, 50]);
    assert_eq!(delays(Spin::linear(ms(10)).attempts(3)), [10, 20]);
    assert_eq!(delays(Spin::custom(|tries| (tries < 2).then_some(ms(7)))), [7]);
    assert_eq!(Spin::exponential(secs(9)).cap(secs(60)).delay(u32::MAX), Some(secs(60)));
}

#[test]
fn jitter_stays_under_the_cap() {
    fastrand::seed(1);
    let spin = Spin::exponential(ms(10)).cap(ms(100)).jitter(0.5);
    let delays: Vec<_> = (0..1000).filter_map(|_| spin.delay(20)).collect();
    assert!(delays.iter().all(|delay| (ms(50)..=ms(100)).contains(delay)));
    assert!(
        delays.iter().any(|delay| *delay < ms(55)) && delays.iter().any(|delay| *delay > ms(95))
    );
}

#[tokio::test(start_paused = true)]
async fn attempts_count_the_first_try() {
    let server = Server::new();
    let _other = server.hold("k").await.unwrap();
    let (result, took) =
        timed(server.locker().lock("k").spin(Spin::linear(ms(100)).attempts(4))).await;
    assert_eq!((kind(result), took), (ErrorKind::Busy, ms(600)));
}

#[tokio::test(start_paused = true)]
async fn a_sleep_is_cut_for_a_last_try_and_holds_no_place() {
    let server = Server::new();
    let (locks, other) = (server.locker(), server.hold("k").await.unwrap());
    let spinner = tokio::spawn(timed(locks.lock("k").wait(secs(1)).spin(Spin::fixed(secs(60)))));
    settle().await;
    assert_eq!((tickets(&locks, "k").await, locks.keys_in_use()), (1, 0));
    drop(other);
    let (guard, took) = spinner.await.unwrap();
    assert_eq!((guard.unwrap().is_held(), took), (true, secs(1)));
}

#[tokio::test(start_paused = true)]
async fn shutdown_wakes_a_spinner() {
    let server = Server::new();
    let (locks, _other) = (server.locker(), server.hold("k").await.unwrap());
    let spinner =
        tokio::spawn(locks.lock("k").wait_forever().spin(Spin::fixed(secs(60))).into_future());
    settle().await;
    locks.shutdown().await;
    let (result, took) = timed(spinner).await;
    assert_eq!((kind(result.unwrap()), took), (ErrorKind::Closed, ms(0)));
}

//! Plain functions, and one `Locker` on many threads and runtimes.

use crate::{BUSY, Outcome};
use dlock::{Locker, Token};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::thread;
use std::time::Duration;
use tokio::task::{JoinSet, spawn_blocking};

/// Loses counts if two calls overlap.
#[dlock::lock(locker = locks, prefix = "count", keys(), wait = "1m")]
fn add(locks: &Locker, count: &AtomicU32) -> Outcome {
    let seen = count.load(SeqCst);
    thread::sleep(Duration::from_millis(2));
    count.store(seen + 1, SeqCst);
    Ok(())
}

#[dlock::lock(locker = locks, prefix = "k", keys(), wait = "0s", guard = held)]
fn token(locks: &Locker) -> Outcome<Token> {
    Ok(held.token())
}

#[test]
fn threads_with_no_runtime_take_turns() {
    let (locks, count) = (dlock::connect_blocking("local://").unwrap(), AtomicU32::new(0));
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..5).try_for_each(|_| add(&locks, &count)).unwrap());
        }
    });
    assert_eq!(count.into_inner(), 20);
}

#[test]
fn a_plain_function_re_enters_on_its_own_thread_or_where_it_is_carried() {
    #[dlock::lock(locker = locks, prefix = "k", keys(), guard = held)]
    fn outer(locks: &Locker) -> Outcome {
        assert_eq!(token(locks), Ok(held.token()));
        thread::scope(|scope| {
            assert_eq!(scope.spawn(|| token(locks)).join().unwrap(), Err(BUSY));
            let carried = scope.spawn(|| held.enter_blocking(|| token(locks)));
            assert_eq!(carried.join().unwrap(), Ok(held.token()));
        });
        Ok(())
    }
    assert_eq!(outer(&dlock::local()), Ok(()));
}

#[tokio::test]
async fn pool_threads_connect_and_take_turns() {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    let locks = spawn_blocking(|| dlock::connect_blocking("local://")).await.unwrap().unwrap();
    let mut calls = JoinSet::new();
    for locks in vec![locks; 8] {
        calls.spawn_blocking(move || add(&locks, &COUNT));
    }
    assert!(calls.join_all().await.iter().all(Result::is_ok));
    assert_eq!(COUNT.load(SeqCst), 8);
}

#[tokio::test]
async fn a_pool_thread_re_enters_an_async_hold_only_if_it_is_given_the_scope() {
    #[dlock::lock(locker = locks, prefix = "k", keys(), guard = held)]
    async fn outer(locks: Locker) -> Outcome {
        let expected = (Err(BUSY), Ok(held.token()));
        let calls = spawn_blocking(move || (token(&locks), held.enter_blocking(|| token(&locks))));
        assert_eq!(calls.await.unwrap(), expected);
        Ok(())
    }
    assert_eq!(outer(dlock::local()).await, Ok(()));
}

static GLOBAL: LazyLock<Locker> = LazyLock::new(dlock::local);

/// Ends with a dropped guard, whose release the test's runtime does not stay to finish.
async fn use_the_global_locker() {
    static INSIDE: AtomicU32 = AtomicU32::new(0);

    #[dlock::lock(locker = GLOBAL, prefix = "global", wait = "20s")]
    async fn visit() -> Outcome {
        assert_eq!(INSIDE.fetch_add(1, SeqCst), 0);
        tokio::time::sleep(Duration::from_millis(2)).await;
        INSIDE.fetch_sub(1, SeqCst);
        Ok(())
    }

    assert_eq!(tokio::join!(visit(), visit()), (Ok(()), Ok(())));
    assert!(GLOBAL.lock("global").await.unwrap().is_held());
}

#[tokio::test]
async fn a_global_locker_serves_one_tests_runtime() {
    use_the_global_locker().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_global_locker_serves_another_tests_runtime() {
    use_the_global_locker().await;
}

#[test]
fn a_global_locker_serves_runtimes_that_end_in_turn() {
    for _ in 0..3 {
        crate::on_new_runtime(use_the_global_locker());
    }
}

#[test]
fn a_guard_is_renewed_after_the_runtime_that_connected_and_took_it_has_ended() {
    let guard =
        crate::on_new_runtime(async { dlock::connect("local://?lease=2s").await?.lock("k").await });
    let guard = guard.unwrap();
    thread::sleep(guard.lease() + Duration::from_millis(100));
    assert!(guard.is_held());
    crate::on_new_runtime(guard.release()).unwrap();
}

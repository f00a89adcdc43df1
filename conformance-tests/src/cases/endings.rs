//! Dropped guards, and shutdown.

use super::prelude::*;
use tokio::task::spawn_blocking;

/// Runs a future on a single-threaded runtime that ends with it.
pub(super) async fn on_own_runtime<F>(future: F) -> F::Output
where
    F: Future<Output: Send> + Send + 'static,
{
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
    on_own_thread(move || runtime().expect("a runtime").block_on(future)).await.expect("no panic")
}

pub(super) async fn on_own_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> std::thread::Result<T> {
    spawn_blocking(|| std::thread::spawn(work).join()).await.expect("joining does not panic")
}

pub async fn a_guard_can_be_dropped_anywhere(lab: &Lab) {
    let (a, b) = tokio::join!(lab.client(), lab.client());
    let guard = a.hold("no runtime").await;
    on_own_thread(|| drop(guard)).await.expect("no panic");
    b.expect_free("no runtime").await;

    let guard = a.hold("panic").await;
    let panicked = on_own_thread(move || {
        let _guard = guard;
        std::panic::resume_unwind(Box::new("a panic that prints nothing"))
    });
    assert!(panicked.await.is_err());
    b.expect_free("panic").await;

    let client = a.clone();
    on_own_runtime(async move { drop(client.hold("ending runtime").await) }).await;
    b.expect_free("ending runtime").await;

    let (resume, blocked) = std::sync::mpsc::channel::<()>();
    let (dropped, after_drop) = tokio::sync::oneshot::channel();
    let blocker = on_own_runtime(async move {
        let _ = dropped.send(a.ask("blocked runtime").await.map(drop));
        let _ = blocked.recv();
    });
    tokio::join!(blocker, async {
        after_drop.await.expect("no panic").expect("a free key");
        b.expect_free("blocked runtime").await;
        drop(resume);
    });
}

pub async fn a_dropped_key_can_be_taken_again_at_once(lab: &Lab) {
    let a = lab.client().await;
    for _ in 0..20 {
        drop(a.ask(KEY).wait(ms(0)).await.expect("the key that was just dropped"));
        drop(a.try_lock(KEY).await.expect("an answer").expect("the key that was just dropped"));
    }
}

pub async fn a_guard_dropped_at_exit_costs_one_lease_at_most(lab: &Lab) {
    let (mut child, b) = tokio::join!(lab.child(), lab.client());
    let token = child.hold(KEY).await;
    assert!(lab.promptly("the exit", child.exit()).await, "the process did not end well");
    assert!(b.hold_after_expiry(KEY).await.token() > token, "the token did not rise");
}

pub async fn shutdown_releases_holders_and_fails_waiters(lab: &Lab) {
    let (a, b) = tokio::join!(lab.client(), lab.client());
    let (guard, blocker) = (a.hold(KEY).await, b.lock("busy").await.expect("a free key"));
    let waiters = [a.queue(a.ask("busy")).await, Waiter::start(a.lock(KEY))];
    lab.promptly("a shutdown", a.shutdown()).await;

    assert!(!guard.is_held(), "a guard outlived the shutdown");
    assert!(b.finds_free(KEY).await, "a hold outlived the shutdown");
    blocker.release().await.expect("a release");
    assert!(b.finds_free("busy").await, "a waiter's ticket outlived the shutdown");
    for waiter in waiters {
        expect_error(waiter.outcome(lab.timing.prompt).await, ErrorKind::Closed);
    }
    expect_error(a.ask(KEY).await, ErrorKind::Closed);
}

pub async fn shutdown_ends_without_a_server(lab: &Lab) {
    let (b, request_timeout) = (lab.client().await, lab.timing.prompt);
    let a = lab.client_with(lab.builder().lease(lab.timing.lease).timeout(request_timeout)).await;
    let (guard, _blocker) = (a.hold(KEY).await, b.hold("busy").await);
    let waiter = a.queue(a.lock("busy")).await;
    a.cut();
    within(request_timeout * 2 + lab.timing.prompt, "a shutdown", a.shutdown()).await;
    assert!(!guard.is_held(), "a guard outlived the shutdown");
    expect_error(waiter.outcome(lab.timing.prompt).await, ErrorKind::Closed);
    assert!(b.hold_after_expiry(KEY).await.is_held());
}

//! Requests that the server applies, and whose replies never come.

use super::prelude::*;

/// Lets the server answer what is started, discards that, and then resets the connection.
pub(super) async fn losing_replies<T>(client: &Client, start: impl FnOnce() -> T) -> T {
    let before = client.proxy().traffic().requests;
    client.proxy().drop_replies();
    let started = start();
    let sent = async || client.proxy().traffic().requests > before;
    eventually(client.timing.prompt, "the request", sent).await;
    pause().await;
    client.heal();
    started
}

pub async fn an_unanswered_acquire_holds_once(lab: &Lab) {
    let (a, b) = (lab.client().await.warmed_up().await, lab.client().await);
    let waiter = losing_replies(&a, || Waiter::start(a.ask(KEY))).await;
    let guard = waiter.granted(lab.timing.expiry()).await;
    assert!(!b.finds_free(KEY).await, "the retried acquire holds nothing");
    guard.release().await.expect("a release");
    b.expect_free(KEY).await;
}

pub async fn an_unanswered_entry_waits_once(lab: &Lab) {
    let (a, b) = (lab.client().await.warmed_up().await, lab.client().await);
    let guard = b.lock(KEY).await.expect("a free key");
    let waiter = losing_replies(&a, || Waiter::start(a.ask(KEY))).await;
    pause().await;
    assert!(!waiter.has_ended(), "a lost reply ended the wait");
    guard.release().await.expect("a release");
    waiter.granted(lab.timing.expiry()).await.release().await.expect("a release");
    b.expect_free(KEY).await;
}

pub async fn an_unanswered_release_spares_the_next_hold(lab: &Lab) {
    let (a, b) = (lab.client().await.warmed_up().await, lab.client().await);
    let first = a.hold(KEY).await;
    let release = losing_replies(&a, || tokio::spawn(first.release())).await;
    let second = Waiter::start(a.ask(KEY)).granted(lab.timing.expiry()).await;
    if let Err(error) = release.await.expect("no panic") {
        assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
    }
    sleep(lab.timing.prompt).await;
    assert!(!b.finds_free(KEY).await, "a retried release freed the next hold");
    second.release().await.expect("the next hold survives");
    b.expect_free(KEY).await;
}

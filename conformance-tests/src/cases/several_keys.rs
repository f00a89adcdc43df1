//! `lock_all`, and keys folded onto stripes.

use super::prelude::*;
use std::collections::BTreeSet;

const KEYS: [&str; 3] = ["x", "y", "z"];

async fn expect_all_free(client: &Client, keys: &[&str]) {
    join_all(keys.iter().map(|key| client.expect_free(key))).await;
}

pub async fn opposite_orders_make_progress(lab: &Lab) {
    let _turn = lab.heavy().await;
    let last = Mutex::new([None; 2]);
    let transfer = async |keys: &[&str]| {
        let client = lab.client().await;
        for _ in 0..15 {
            let guard = client.lock_all(keys).wait_forever().await.expect("both keys");
            let tokens = ["x", "y"].map(|key| guard.token_for(key));
            let before = std::mem::replace(&mut *last.lock(), tokens);
            assert!(before[0] < tokens[0] && before[1] < tokens[1], "a token did not rise");
            sleep(ms(2)).await;
            assert_eq!(*last.lock(), tokens, "two guards hold at once");
            guard.release().await.expect("a release");
        }
    };
    join_all([&["x", "y"][..], &["y", "x"], &["y", "x", "y"]].map(transfer)).await;
}

pub async fn a_repeated_key_is_taken_once(lab: &Lab) {
    let (a, b) = tokio::join!(lab.client(), lab.client());
    let request = in_mode(a.lock_all(["y", "x", "y", "y"]), lab.mode);
    let guard = request.wait(ms(0)).await.expect("a request does not block itself");
    assert!(!b.finds_free("x").await && !b.finds_free("y").await, "a key is not held");
    assert_eq!((guard.token_for("x"), guard.token_for("z")), (Some(guard.token()), None));
    guard.release().await.expect("a release");
    expect_all_free(&b, &KEYS).await;
}

pub async fn a_failed_attempt_holds_nothing(lab: &Lab) {
    let (a, b) = tokio::join!(lab.client(), lab.client());
    for busy in KEYS {
        let blocker = b.lock(busy).await.expect("a free key");
        for wait in [ms(0), lab.timing.prompt / 4] {
            let attempt = in_mode(a.lock_all(KEYS), lab.mode).wait(wait).await;
            let error = expect_error(attempt, ErrorKind::Busy);
            assert_eq!(error.key().map(|key| key.as_str()), Some(busy));
            let others: Vec<_> = KEYS.into_iter().filter(|key| *key != busy).collect();
            expect_all_free(&b, &others).await;
        }
        blocker.release().await.expect("a release");
    }
    expect_all_free(&b, &KEYS).await;
}

pub async fn an_attempt_can_be_dropped_part_way(lab: &Lab) {
    let (a, b) = tokio::join!(lab.client(), lab.client());
    for patience in [0, 1, 2, 5, 20, 200] {
        let blocker = b.hold("y").await;
        let attempt = timeout(ms(patience), a.lock_all(KEYS).wait_forever()).await;
        assert!(attempt.is_err(), "a request for a busy key did not wait");
        expect_all_free(&b, &["x", "z"]).await;
        blocker.release().await.expect("a release");
        b.expect_free("y").await;
    }
}

pub async fn early_keys_outlast_a_long_wait_for_the_last(lab: &Lab) {
    let (a, b) = tokio::join!(lab.short_client(), lab.client());
    let blocker = b.hold("z").await;
    let waiter = a.queue(a.lock_all(KEYS)).await;
    sleep(lab.timing.lease * 2 + lab.timing.slack).await;
    blocker.release().await.expect("a release");
    let guard = waiter.granted(lab.timing.prompt).await;
    for key in KEYS {
        assert!(!b.finds_free(key).await, "{key} expired during the wait");
    }
    guard.release().await.expect("every key is valid");
}

pub async fn a_key_lost_during_the_wait_is_taken_again(lab: &Lab) {
    let (a, b) = tokio::join!(lab.short_client(), lab.client());
    let blocker = b.hold("z").await;
    let waiter = a.queue(a.lock_all(KEYS)).await;
    let removed = async || !b.finds_free("x").await && a.remove(&a.ticket("x")).await;
    eventually(lab.timing.prompt, "the removal of the first key", removed).await;
    sleep(lab.timing.lease).await;
    blocker.release().await.expect("a release");
    let guard = waiter.granted(lab.timing.expiry()).await;
    assert!(!b.finds_free("x").await, "a lost key counts as held");
    guard.release().await.expect("every key is valid");
}

pub async fn losing_one_key_loses_all(lab: &Lab) {
    let (a, b) = tokio::join!(lab.short_client(), lab.client());
    let guard = in_mode(a.lock_all(KEYS), lab.mode).await.expect("free keys");
    assert!(a.remove(&a.ticket("y")).await, "the ticket is on the server");
    within(lab.timing.expiry(), "the news of a loss", guard.lost()).await;
    let error = expect_error(guard.release().await, ErrorKind::Lost);
    assert_eq!(error.key().map(|key| key.as_str()), Some("y"));
    expect_all_free(&b, &KEYS).await;
}

pub async fn five_hundred_keys_are_taken_at_once(lab: &Lab) {
    let _turn = lab.heavy().await;
    let (a, b) = tokio::join!(lab.client(), lab.client());
    let keys: Vec<_> = (0..500).map(|index| format!("account:{index}")).collect();
    let guard = a.lock_all(&keys).wait_forever().await.expect("free keys");
    assert!(keys.iter().all(|key| guard.token_for(key).is_some()), "a key has no token");
    let free = join_all(keys.iter().map(|key| b.finds_free(key))).await;
    assert!(!free.contains(&true), "a key is not held");
    guard.release().await.expect("a release");
    let guard = b.lock_all(&keys).wait(ms(0)).await.expect("every key was released");
    guard.release().await.expect("a release");
}

pub async fn keys_of_one_stripe_exclude_each_other(lab: &Lab) {
    let (a, b) = tokio::join!(lab.client(), lab.client());
    let keys: Vec<_> = (0..16).map(|index| format!("order:{index}")).collect();
    let mut stripes = Vec::new();
    for key in &keys {
        let guard = a.lock(key).striped(4).await.expect("a free stripe");
        stripes.push(guard.key().to_string());
        guard.release().await.expect("a release");
    }
    let names: BTreeSet<_> = stripes.iter().map(String::as_str).collect();
    assert_eq!(names, ["order:#0", "order:#1", "order:#2", "order:#3"].into());

    let guard = a.lock(&keys[0]).striped(4).await.expect("a free stripe");
    for (key, stripe) in keys.iter().zip(&stripes) {
        let attempt = b.lock(key).striped(4).wait(ms(0)).await;
        let refusal = attempt.err().map(|error| error.kind());
        assert_eq!(refusal, (*stripe == stripes[0]).then_some(ErrorKind::Busy), "{key}");
    }
    guard.release().await.expect("a release");

    let all = a.lock_all(&keys).striped(4).await.expect("keys of one stripe are taken once");
    assert!(keys.iter().all(|key| all.token_for(key).is_some()), "a key has no token");
    for name in names {
        assert!(!b.finds_free(name).await, "{name} is not held");
    }
}

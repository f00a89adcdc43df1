//! A waiter gets a free key promptly. Leases are long here, so no timer makes up for lost news.

use super::prelude::*;

pub async fn a_release_wakes_the_waiter(lab: &Lab) {
    let (a, b) = tokio::join!(lab.client(), lab.client());
    let mut guard = a.lock(KEY).await.expect("a free key");
    for (client, mode) in [(&b, lab.mode), (&a, Mode::Exclusive)].repeat(3) {
        let waiter = client.queue(in_mode(client.lock(KEY), mode)).await;
        pause().await;
        let token = guard.token();
        guard.release().await.expect("a release");
        guard = waiter.granted(lab.timing.prompt).await;
        assert!(guard.token() > token, "the token did not rise for a waiter");
    }
}

pub async fn a_release_during_the_entry_is_not_missed(lab: &Lab) {
    let a = lab.client().await;
    // Each round uses a new client, whose first wait may have to subscribe, and stops it one
    // request later. The last round is the first in which it had nothing more to send.
    for requests in 0.. {
        let (guard, b) = tokio::join!(a.hold(KEY), lab.client());
        let before = b.proxy().traffic().requests;
        b.proxy().silence_after(requests);
        let waiter = Waiter::start(b.lock(KEY));
        pause().await;
        guard.release().await.expect("a release");
        let sent = b.proxy().traffic().requests - before;
        b.heal();
        waiter.granted(lab.timing.prompt).await.release().await.expect("a release");
        b.shutdown().await;
        if sent < requests || requests == 16 {
            break;
        }
    }
}

pub async fn a_release_during_a_reconnection_is_not_missed(lab: &Lab) {
    let (a, b) = tokio::join!(lab.client(), lab.client());
    let guard = a.lock(KEY).await.expect("a free key");
    let waiter = b.queue(b.ask(KEY)).await;
    pause().await;
    b.refuse();
    guard.release().await.expect("a release");
    pause().await;
    b.heal();
    assert!(waiter.granted(lab.timing.prompt).await.is_held());
}

pub async fn a_release_wakes_all_who_now_hold(lab: &Lab) {
    let clients = join_all((0..4).map(|_| lab.client())).await;
    for mode in [Mode::Shared, Mode::Permit(3)] {
        let guard = clients[0].hold(KEY).await;
        let mut waiters = Vec::new();
        for client in &clients[1..] {
            waiters.push(client.queue(in_mode(client.lock(KEY), mode)).await);
        }
        guard.release().await.expect("a release");
        for guard in join_all(waiters.into_iter().map(|w| w.granted(lab.timing.prompt))).await {
            guard.release().await.expect("a release");
        }
    }
}

pub async fn a_permit_freed_beside_a_new_request_is_granted(lab: &Lab) {
    let (a, b) = tokio::join!(lab.client(), lab.client());
    let _theirs = b.lock(KEY).permits(2).await.expect("a permit");
    let mut ours = a.lock(KEY).permits(2).await.expect("a permit");
    for _ in 0..5 {
        let next = a.lock(KEY).permits(2).wait_forever().into_future();
        let both = async { tokio::join!(biased; next, ours.release()).0 };
        ours = lab.promptly("the freed permit", both).await.expect("a permit");
    }
}

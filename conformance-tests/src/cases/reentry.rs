//! Asking for a key inside a scope that holds it.

use super::prelude::*;
use dlock_core::Held;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use tokio::task::spawn_blocking;

/// Runs `checks` in a scope that holds the key in the case's mode.
async fn inside(client: &Client, checks: impl AsyncFnOnce(Held)) {
    let body = async |held| {
        checks(held).await;
        Ok::<_, Error>(())
    };
    client.ask(KEY).run(body).await.expect("the outer hold lasts");
}

pub async fn an_inner_hold_has_the_same_token(lab: &Lab) {
    let (a, b) = tokio::join!(lab.client(), lab.client());
    inside(&a, async |outer| {
        let waiter = b.queue(b.lock(KEY)).await;
        inside(&a, async |middle| {
            let inner = a.ask(KEY).wait(ms(0)).await.expect("re-entry goes ahead of a waiter");
            assert_eq!([middle.token(), inner.token()], [outer.token(); 2]);
        })
        .await;
        pause().await;
        assert!(!waiter.has_ended(), "an inner release freed the key");
    })
    .await;
    b.expect_free(KEY).await;
}

pub async fn only_the_scope_and_its_locker_re_enter(lab: &Lab) {
    let (a, b) = tokio::join!(lab.client(), lab.client());
    let guard = a.hold(KEY).await;
    assert!(!a.finds_free(KEY).await, "a plain guard opened a scope");
    guard.release().await.expect("a release");
    inside(&a, async |_| {
        assert!(!b.finds_free(KEY).await, "another Locker re-entered");
        let task = tokio::spawn(a.lock(KEY).wait(ms(0)).into_future());
        expect_error(task.await.expect("no panic"), ErrorKind::Busy);
    })
    .await;
}

pub async fn a_scope_is_carried_to_tasks_and_threads(lab: &Lab) {
    let a = lab.client().await;
    inside(&a, async |held| {
        let task = tokio::spawn(held.enter(a.lock(KEY).into_future()));
        assert_eq!(task.await.expect("no panic").expect("re-entry").token(), held.token());
        let (scope, request) = (held.clone(), a.lock(KEY));
        let thread = spawn_blocking(move || scope.enter_blocking(|| request.blocking()));
        assert_eq!(thread.await.expect("no panic").expect("re-entry").token(), held.token());
    })
    .await;
}

pub async fn siblings_take_turns(lab: &Lab) {
    let (a, occupied) = (lab.client().await, AtomicBool::new(false));
    inside(&a, async |outer| {
        let sibling = |_| {
            inside(&a, async |held| {
                assert!(!occupied.swap(true, SeqCst), "two siblings hold at once");
                assert_eq!(held.token(), outer.token());
                sleep(ms(10)).await;
                occupied.store(false, SeqCst);
            })
        };
        join_all((0..8).map(sibling)).await;
    })
    .await;
}

pub async fn an_upgrade_fails_at_once(lab: &Lab) {
    let (a, b) = tokio::join!(lab.client(), lab.client());
    for mode in [Mode::Shared, Mode::Permit(2)] {
        let upgrade = in_mode(a.lock(KEY), mode).run(async |held| {
            let upgrade = lab.promptly("an upgrade", a.lock(KEY).wait_forever()).await;
            expect_error(upgrade, ErrorKind::Deadlock);
            held.check()
        });
        upgrade.await.expect("a refused upgrade spares the hold");
        b.expect_free(KEY).await;
    }
}

pub async fn an_inner_guard_ends_with_the_outer(lab: &Lab) {
    let (a, b) = tokio::join!(lab.client(), lab.client());
    let escaped = a.ask(KEY).run(async |_| a.ask(KEY).await).await.expect("re-entry");
    assert!(!escaped.is_held(), "an inner guard outlived the outer");
    let next = b.lock(KEY).await.expect("the outer release frees the key");
    expect_error(escaped.release().await, ErrorKind::Lost);
    next.release().await.expect("the inner release spares the successor");
}

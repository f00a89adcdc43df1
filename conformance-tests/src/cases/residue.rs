//! A name that is no longer in use leaves nothing, in the client or on the server.

use super::prelude::*;

pub(super) async fn expect_residue(lab: &Lab, objects: usize) {
    let swept = async || {
        pause().await;
        lab.server.residue(&lab.namespace).await <= objects
    };
    eventually(lab.timing.expiry() * 2, "the removal of unused names", swept).await;
}

pub async fn renewal_ends_with_the_hold(lab: &Lab) {
    let turn = lab.heavy().await;
    let a = lab.short_client().await.warmed_up().await;
    let metrics = tokio::runtime::Handle::current().metrics();
    let tasks = metrics.num_alive_tasks();
    for round in 0..20 {
        let cycle = async |index: usize| {
            let request = a.lock(format!("key-{round}-{index}"));
            let task = tokio::spawn(request.run(async move |_| match index % 3 {
                0 => Ok::<_, Error>(()),
                1 => std::panic::resume_unwind(Box::new("a panic that prints nothing")),
                _ => std::future::pending().await,
            }));
            if index % 3 == 2 {
                sleep(ms(index as u64 % 10)).await;
                task.abort();
            }
            let _ = task.await;
        };
        join_all((0..50).map(cycle)).await;
    }
    drop(turn);

    let forgotten = async || a.keys_in_use() == 0;
    eventually(lab.timing.prompt, "forgetting released keys", forgotten).await;
    pause().await;
    let renewals = a.spy.record.lock().renewals;
    sleep(lab.timing.lease * 2).await;
    assert_eq!(a.spy.record.lock().renewals, renewals, "released keys are still renewed");
    // Connections that the load opened may keep a few tasks.
    assert!(metrics.num_alive_tasks() < tasks + 32, "released keys still have tasks");
    expect_residue(lab, 0).await;
}

pub async fn used_names_leave_nothing(lab: &Lab) {
    let (a, b) = tokio::join!(lab.client(), lab.client());
    let kept = a.hold(KEY).await;
    let objects = lab.server.residue(&lab.namespace).await;
    assert!(objects > 0, "the harness does not count a held lock as residue");

    let cycle = async |index: usize| {
        let name = format!("name-{index}");
        let guard = a.hold(&name).await;
        let token = guard.token();
        let waiter = index.is_multiple_of(10).then(|| Waiter::start(b.lock(&name)));
        sleep(ms(5)).await;
        guard.release().await.expect("a release");
        drop(waiter);
        token
    };
    let turn = lab.heavy().await;
    let early = cycle(0).await;
    for round in 0..10 {
        join_all((1..=100).map(|index| cycle(round * 100 + index))).await;
    }
    drop(turn);

    expect_residue(lab, objects).await;
    let forgotten = async || (a.keys_in_use(), b.keys_in_use()) == (1, 0);
    eventually(lab.timing.prompt, "forgetting released keys", forgotten).await;
    let reused = b.lock("name-0").await.expect("a free key");
    assert!(reused.token() > early, "the token of a reused name did not rise");
    kept.release().await.expect("clean-up spares a held lock");
}

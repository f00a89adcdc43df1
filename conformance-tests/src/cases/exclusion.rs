//! Conflicting holds never overlap, and their tokens rise.

use super::prelude::*;
use dlock_core::Token;
use std::sync::Arc;

/// Checks every hold of one key against those beside it and before it.
#[derive(Clone, Default)]
struct Referee(Arc<Mutex<Holds>>);

#[derive(Default)]
struct Holds {
    now: Vec<Mode>,
    ever: Vec<(Mode, Token)>,
}

impl Referee {
    async fn take_turn(self, client: Client, mode: Mode) {
        let request = in_mode(client.lock(KEY), mode).wait_forever();
        let guard = request.await.expect("a turn");
        self.enter(mode, guard.token());
        sleep(ms(1)).await;
        assert!(guard.is_held(), "a short hold was lost");
        self.0.lock().now.pop();
        guard.release().await.expect("a release");
    }

    fn enter(&self, mode: Mode, token: Token) {
        let holds = &mut *self.0.lock();
        assert!(mode.is_granted_behind(holds.now.clone()), "{mode} held beside {:?}", holds.now);
        for (earlier_mode, earlier) in &holds.ever {
            let fenced = mode == Mode::Exclusive || mode != *earlier_mode;
            assert!(!fenced || token > *earlier, "the token did not rise: {earlier}, then {token}");
        }
        holds.now.push(mode);
        holds.ever.push((mode, token));
    }

    /// Runs four tasks on each of three clients, each of which goes round the modes.
    async fn contest(lab: &Lab, modes: &'static [Mode]) {
        let (referee, mut tasks) = (Self::default(), tokio::task::JoinSet::new());
        for client in join_all((0..3).map(|_| lab.client())).await {
            for _ in 0..4 {
                let (referee, client, first) = (referee.clone(), client.clone(), tasks.len());
                tasks.spawn(async move {
                    for mode in modes.iter().cycle().skip(first).take(12) {
                        referee.clone().take_turn(client.clone(), *mode).await;
                    }
                });
            }
        }
        tasks.join_all().await;
        lab.client().await.expect_free(KEY).await;
    }
}

pub async fn tasks_of_one_client_take_turns(lab: &Lab) {
    let (client, referee) = (lab.client().await, Referee::default());
    let turn = || referee.clone().take_turn(client.clone(), Mode::Exclusive);
    tokio::task::JoinSet::from_iter((0..100).map(|_| turn())).join_all().await;
    tokio::join!(turn(), turn());

    let guard = client.hold(KEY).await;
    assert!(!client.finds_free(KEY).await, "a task got the key that it already holds");
    let elsewhere = tokio::spawn(guard.release()).await;
    elsewhere.expect("no panic").expect("a release from another thread");
    assert!(lab.client().await.finds_free(KEY).await);
}

pub async fn clients_take_turns_with_rising_tokens(lab: &Lab) {
    Referee::contest(lab, &[Mode::Exclusive]).await;
}

pub async fn mixed_modes_never_conflict(lab: &Lab) {
    use Mode::{Exclusive, Permit, Shared};
    let modes = &[Shared, Shared, Exclusive, Permit(2), Permit(2), Permit(2), Permit(3)];
    Referee::contest(lab, modes).await;
}

pub async fn readers_share_and_keep_writers_out(lab: &Lab) {
    let (a, b, writer) = tokio::join!(lab.client(), lab.client(), lab.client());
    for reader in join_all([&a, &a, &b].map(|c| c.lock(KEY).shared().into_future())).await {
        let reader = reader.expect("readers share");
        assert!(!writer.finds_free(KEY).await, "a writer got in beside a reader");
        reader.release().await.expect("a release");
    }
    let _writing = writer.try_lock(KEY).await.expect("an answer").expect("the readers have left");
    expect_error(a.lock(KEY).shared().wait(ms(0)).await, ErrorKind::Busy);
}

pub async fn permits_admit_their_number_and_no_other(lab: &Lab) {
    let (a, b, c) = tokio::join!(lab.client(), lab.client(), lab.client());
    let permit = |client: &Client, count| client.lock(KEY).permits(count).wait(ms(0));
    let first = permit(&a, 3).await.expect("the first permit");
    expect_error(permit(&c, 4).await, ErrorKind::Busy);
    expect_error(c.lock(KEY).shared().wait(ms(0)).await, ErrorKind::Busy);
    let second = permit(&a, 3).await.expect("the second permit");
    let third = permit(&b, 3).await.expect("the third permit");
    expect_error(permit(&c, 3).await, ErrorKind::Busy);

    second.release().await.expect("a release");
    let _replacement = permit(&c, 3).await.expect("the permit that was released");
    expect_error(permit(&b, 3).await, ErrorKind::Busy);
    assert!(first.is_held() && third.is_held());
}

pub async fn a_busy_key_is_refused(lab: &Lab) {
    let (a, b) = tokio::join!(lab.client(), lab.client());
    let guard = a.ask(KEY).label("import").await.expect("a free key");
    assert!(!b.finds_free(KEY).await, "a held key was granted again");

    let started = Instant::now();
    let error = expect_error(b.lock(KEY).wait(ms(500)).await, ErrorKind::Busy);
    assert!(started.elapsed() >= ms(500), "the wait ended early");
    assert_eq!(error.key().map(|key| key.as_str()), Some(KEY));
    let holder = error.holder().expect("a busy error names the holder");
    assert_eq!((holder.pid(), holder.label()), (Some(std::process::id()), Some("import")));
    guard.release().await.expect("a release");
    b.expect_free(KEY).await;
}

pub async fn each_grant_has_a_higher_token(lab: &Lab) {
    let (a, b, referee) = (lab.client().await, lab.client().await, Referee::default());
    for _ in 0..10 {
        referee.clone().take_turn(a.clone(), lab.mode).await;
        referee.clone().take_turn(b.clone(), Mode::Exclusive).await;
    }
}

pub async fn a_late_release_spares_the_successor(lab: &Lab) {
    let (a, b, c) = tokio::join!(lab.short_client(), lab.client(), lab.client());
    let stale = a.hold(KEY).await;
    a.cut();
    let mut successors = vec![b.hold_after_expiry(KEY).await];
    if let Mode::Permit(count) = lab.mode {
        successors.remove(0).release().await.expect("a release");
        successors = join_all((0..count).map(|_| b.hold(KEY))).await;
    }

    a.heal();
    expect_error(lab.promptly("a late release", stale.release()).await, ErrorKind::Lost);
    let found = a.remove(&a.ticket(KEY)).await;
    assert!(c.ask(KEY).wait(ms(0)).await.is_err(), "a late release freed the successor's lock");
    assert!(!found, "an expired ticket was reported as present");
    for successor in successors {
        successor.release().await.expect("the successor still holds");
    }
}

pub async fn a_repeated_release_spares_the_next_hold(lab: &Lab) {
    let (a, b) = tokio::join!(lab.client(), lab.client());
    let (first, old_ticket) = (a.hold(KEY).await, a.ticket(KEY));
    first.release().await.expect("a release");
    let second = a.hold(KEY).await;
    let found = a.remove(&old_ticket).await;
    assert!(!b.finds_free(KEY).await, "a repeated release freed the next hold");
    assert!(!found, "a removed ticket was reported as present");
    second.release().await.expect("the next hold survives");
}

pub async fn an_expired_waiter_is_not_granted(lab: &Lab) {
    let (a, b, c) = tokio::join!(lab.client(), lab.short_client(), lab.client());
    let first = a.lock(KEY).await.expect("a free key");
    let expired = b.queue(b.ask(KEY)).await;
    let behind = c.queue(c.lock(KEY)).await;
    b.cut();
    sleep(lab.timing.lease + lab.timing.slack).await;
    pause().await;
    first.release().await.expect("a release");
    let second = behind.granted(lab.timing.prompt).await;

    b.heal();
    sleep(lab.timing.lease / 2).await;
    assert!(!expired.has_ended(), "a waiter whose lease ended did not queue again");
    let token = second.token();
    second.release().await.expect("a release");
    assert!(expired.granted(lab.timing.expiry()).await.token() > token);
}

pub async fn a_removed_waiter_learns_of_it(lab: &Lab) {
    let (a, b, c) = tokio::join!(lab.client(), lab.short_client(), lab.client());
    let first = a.hold(KEY).await;
    let removed = b.queue(b.lock(KEY)).await;
    let behind = c.queue(c.lock(KEY)).await;
    assert!(b.remove(&b.ticket(KEY)).await, "a queued ticket was reported as absent");
    eventually(lab.timing.expiry(), "queueing again", async || b.turned_away() > 1).await;

    first.release().await.expect("a release");
    let second = behind.granted(lab.timing.prompt).await;
    pause().await;
    assert!(!removed.has_ended(), "a removed waiter was granted beside the holder");
    second.release().await.expect("a release");
    assert!(removed.granted(lab.timing.prompt).await.is_held());
}

//! Holders that are killed or frozen.

use super::prelude::*;
use dlock_core::Token;

pub async fn a_killed_holder_costs_one_lease(lab: &Lab) {
    let (mut child, b) = tokio::join!(lab.child(), lab.client());
    let token = child.hold(KEY).await;
    sleep(lab.timing.lease + lab.timing.slack).await;
    let busy = expect_error(b.lock(KEY).wait(ms(0)).await, ErrorKind::Busy);
    assert_eq!(busy.holder().and_then(|holder| holder.pid()), Some(child.id()));
    child.kill().await;
    assert!(b.hold_after_expiry(KEY).await.token() > token, "the token did not rise");
}

pub async fn a_crash_after_any_request_costs_one_lease(lab: &Lab) {
    let cycle = async |client: &Client, key: &str| {
        let guard = client.ask(key).await?;
        sleep(lab.timing.lease / 2).await;
        guard.release().await
    };
    let connected = async || lab.short_client().await.warmed_up().await;
    let (counted, survivor) = tokio::join!(connected(), lab.client());
    let before = counted.proxy().traffic().requests;
    cycle(&counted, KEY).await.expect("a whole cycle");

    let crash_after = async |requests: usize| {
        let (key, client) = (format!("key-{requests}"), connected().await);
        client.proxy().silence_after(requests);
        let _ = timeout(lab.timing.lease, cycle(&client, &key)).await;
        client.cut();
        assert!(survivor.hold_after_expiry(&key).await.is_held());
    };
    // Dozens of clients that connect at once would starve the cases that run beside this one.
    let points: Vec<_> = (1..=counted.proxy().traffic().requests - before).collect();
    for few in points.chunks(5) {
        join_all(few.iter().copied().map(crash_after)).await;
    }
}

/// A list that is read and written back whole.
#[derive(Default)]
struct Store {
    fenced: bool,
    highest: Option<Token>,
    items: Vec<Token>,
    acknowledged: Vec<Token>,
}

impl Store {
    fn admits(&mut self, token: Token) -> bool {
        self.highest = self.highest.max(Some(token));
        !self.fenced || self.highest == Some(token)
    }

    fn read(&mut self, token: Token) -> Vec<Token> {
        assert!(self.admits(token), "the token of a new holder did not rise");
        self.items.clone()
    }

    fn write(&mut self, token: Token, read: Vec<Token>) {
        if self.admits(token) {
            self.items = [read, vec![token]].concat();
            self.acknowledged.push(token);
        }
    }
}

pub async fn a_frozen_holder_is_fenced_off(lab: &Lab) {
    let mut children = join_all((0..3).map(|_| lab.child())).await;
    let b = lab.client().await;
    let mut stores = [true, false].map(|fenced| Store { fenced, ..Store::default() });
    for child in &mut children {
        let stale = child.hold(KEY).await;
        let stale_reads = stores.each_mut().map(|store| store.read(stale));
        child.freeze();
        let guard = b.hold_after_expiry(KEY).await;
        assert!(!child.thaw().await, "two guards hold at once");
        for (store, stale_read) in stores.iter_mut().zip(stale_reads) {
            let read = store.read(guard.token());
            store.write(guard.token(), read);
            store.write(stale, stale_read);
        }
        guard.release().await.expect("the successor still holds");
    }
    let [fenced, control] = stores;
    assert_eq!((fenced.items.len(), &fenced.items), (children.len(), &fenced.acknowledged));
    assert_ne!(control.items, control.acknowledged, "without fencing, items should be lost");
}

pub async fn a_thawed_holder_knows_that_it_lost(lab: &Lab) {
    let (mut child, b) = tokio::join!(lab.child(), lab.client());
    let token = child.hold(KEY).await;
    child.freeze();
    child.proxy.silence();
    assert!(b.hold_after_expiry(KEY).await.token() > token, "the token did not rise");
    assert!(!child.thaw().await, "a thawed guard with no network says that it holds");
}

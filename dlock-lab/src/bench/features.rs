//! Times each feature beside a plain guard, with one task and no contention.

use super::{Args, Result, report};
use dlock::{Key, Locker, key};
use futures_util::future::{BoxFuture, try_join_all};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

const KEEP: Duration = Duration::from_secs(5);

type Feature = for<'a> fn(&'a Locker) -> BoxFuture<'a, dlock::Result<()>>;

macro_rules! features {
    ($locks:ident; $($name:literal => $call:expr,)*) => {
        &[$(($name, |$locks| Box::pin(async move { $call.map(drop) }))),*]
    };
}

/// The first row is the one that the others are compared with.
const FEATURES: &[(&str, Feature)] = features! { locks;
    "guard" => locks.lock(fresh()).await?.release().await,
    "run" => locks.lock(fresh()).run(async |_| dlock::Result::Ok(())).await,
    "run, re-entered once" => nested(locks, fresh()).await,
    "run_blocking" => tokio::task::block_in_place(|| locks.lock(fresh()).run_blocking(|_| Ok(()))),
    "shared" => locks.lock(fresh()).shared().await?.release().await,
    "permit" => locks.lock(fresh()).permits(4).await?.release().await,
    "striped" => locks.lock(fresh()).striped(64).await?.release().await,
    "once, new" => locks.lock(fresh()).once(KEEP, async |_| Ok(())).await,
    "once, done" => locks.lock("done").once(KEEP, async |_| Ok(())).await,
    "lock_all, 2 keys" => locks.lock_all([fresh(), fresh()]).await?.release().await,
    "lock_all, 500 keys" => locks.lock_all((0..500).map(|_| fresh())).await?.release().await,
    "inspect" => locks.inspect(fresh()).await,
};

fn fresh() -> Key {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    key!("bench", NEXT.fetch_add(1, Ordering::Relaxed))
}

async fn nested(locks: &Locker, key: Key) -> dlock::Result<()> {
    locks.lock(&key).run(|_| locks.lock(&key).run(async |_| Ok(()))).await
}

/// The mean time of a call, over `length` and at least once.
async fn time(locks: Locker, feature: Feature, length: Duration) -> Result<Duration> {
    let task = tokio::spawn(async move {
        let (start, mut calls) = (Instant::now(), 0);
        while calls == 0 || start.elapsed() < length {
            feature(&locks).await?;
            calls += 1;
        }
        Ok(start.elapsed() / calls)
    });
    task.await?
}

pub(super) async fn table(locks: Locker, args: &Args) -> Result<String> {
    let mut rows: Vec<(String, Vec<Duration>)> = Vec::new();
    // Listing comes first, since the other rows leave marks that a server may have to walk past.
    for count in [100, 100_000] {
        let (mut held, mut times) = (Vec::new(), Vec::new());
        for _ in 0..count / 100 {
            held.extend(try_join_all((0..100).map(|_| locks.lock(fresh()).into_future())).await?);
        }
        let list: Feature = |locks| Box::pin(async { locks.list("bench:").await.map(drop) });
        for _ in 0..args.rounds {
            times.push(time(locks.clone(), list, args.length / 4).await?);
        }
        while !held.is_empty() {
            try_join_all(held.drain(held.len() - 100..).map(|guard| guard.release())).await?;
        }
        rows.push((format!("list, {count} locks"), times));
    }
    rows.splice(..0, FEATURES.iter().map(|(name, _)| (name.to_string(), Vec::new())));
    for round in 1..=args.rounds {
        eprintln!("features {round}/{}", args.rounds);
        for ((_, feature), (_, times)) in FEATURES.iter().zip(&mut rows) {
            times.push(time(locks.clone(), *feature, args.length / 4).await?);
        }
    }
    let median = |times: &[Duration]| report::median(times.iter().map(Duration::as_secs_f64));
    let guard = median(&rows[0].1);
    let cells = |(name, times): &(String, Vec<Duration>)| {
        vec![name.clone(), report::span(median(times)), format!("{:.2}x", median(times) / guard)]
    };
    let heads = ["feature", "time", "vs guard"].map(String::from).into();
    Ok(report::markdown([heads].into_iter().chain(rows.iter().map(cells)).collect()))
}

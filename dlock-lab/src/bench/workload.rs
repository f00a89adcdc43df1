//! The loads, and one measurement of one lock under one of them.

use super::{Client, Peer, Result};
use futures_util::future::{join_all, try_join_all};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub(super) enum Workload {
    /// One task; a new key each time.
    Solo,
    /// One client of 256 tasks; a new key each time.
    Wide,
    /// 4 clients of 16 tasks; one key; 20 µs of work, then a 1 ms sleep.
    Hot,
    /// 8 clients of one task; one key; 200 µs of work, then a 1 ms sleep.
    Relay,
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Copy)]
pub(super) struct Shape {
    clients: usize,
    tasks: usize,
    /// All tasks contend for one key, and sleep between cycles.
    pub one_key: bool,
    work: Duration,
}

/// What one measurement found.
pub(super) struct Sample {
    /// Cycles a second.
    pub rate: f64,
    /// The median, 99th percentile and longest wait, in seconds.
    pub waits: [f64; 3],
    /// The least-served task's cycles, as a fraction of an even share.
    pub least_share: f64,
    pub overlaps: u64,
}

/// A task's critical section, and its record.
pub(super) struct Section {
    work: Duration,
    /// How many are in a section of this task's key.
    inside: Arc<AtomicU64>,
    asked: Instant,
    entered: Instant,
    overlaps: u64,
}

impl Section {
    /// Call this under the lock.
    pub fn run(&mut self) {
        self.entered = Instant::now();
        self.overlaps += u64::from(self.inside.fetch_add(1, SeqCst) > 0);
        while !self.work.is_zero() && self.entered.elapsed() < self.work {
            std::hint::spin_loop();
        }
        self.inside.fetch_sub(1, SeqCst);
    }
}

#[derive(Default)]
struct Tally {
    cycles: u64,
    waits: Vec<f32>,
    overlaps: u64,
}

impl Workload {
    pub fn shape(self) -> Shape {
        let (clients, tasks, one_key, micros) = match self {
            Self::Solo => (1, 1, false, 0),
            Self::Wide => (1, 256, false, 0),
            Self::Hot => (4, 16, true, 20),
            Self::Relay => (8, 1, true, 200),
        };
        Shape { clients, tasks, one_key, work: Duration::from_micros(micros) }
    }

    /// Connects new clients, warms them up for a fifth of `length`, and measures them for `length`.
    pub async fn measure(self, peer: &Peer, length: Duration) -> Result<Sample> {
        let shape = self.shape();
        let clients = try_join_all((0..shape.clients).map(|_| (peer.connect)())).await?;
        let start = Instant::now() + length / 5;
        let shared = Arc::new(AtomicU64::new(0));
        let tasks = clients.iter().flat_map(|client| std::iter::repeat_n(client, shape.tasks));
        let tasks = tasks.map(|client| {
            let inside = if shape.one_key { shared.clone() } else { Arc::default() };
            tokio::spawn(task(client.clone(), shape, inside, start..start + length))
        });
        let tallies = try_join_all(tasks).await?.into_iter().collect::<Result<Vec<_>>>()?;
        join_all(clients.iter().map(|client| client.close())).await;
        Ok(summarise(&tallies, length))
    }
}

async fn task(
    client: Arc<dyn Client>,
    shape: Shape,
    inside: Arc<AtomicU64>,
    window: std::ops::Range<Instant>,
) -> Result<Tally> {
    static NEXT_RANGE: AtomicU64 = AtomicU64::new(1);
    let mut key = if shape.one_key { 0 } else { NEXT_RANGE.fetch_add(1, SeqCst) << 32 };
    let now = Instant::now();
    let mut section = Section { work: shape.work, inside, asked: now, entered: now, overlaps: 0 };
    let mut tally = Tally::default();
    while section.asked < window.end {
        client.cycle(key, &mut section).await?;
        // A wait that outlasts the window counts, or starving a task would improve the figures.
        if section.entered >= window.start {
            tally.waits.push((section.entered - section.asked).as_secs_f32());
            tally.cycles += u64::from(section.entered < window.end);
        }
        if shape.one_key {
            tokio::time::sleep(Duration::from_millis(1)).await;
        } else {
            key += 1;
            // An in-process lock never waits here, and would keep its thread from the other tasks.
            tokio::task::consume_budget().await;
        }
        section.asked = Instant::now();
    }
    Ok(Tally { overlaps: section.overlaps, ..tally })
}

fn summarise(tallies: &[Tally], length: Duration) -> Sample {
    let mut waits: Vec<_> = tallies.iter().flat_map(|tally| &tally.waits).copied().collect();
    waits.sort_unstable_by(f32::total_cmp);
    let percentile = |percent: usize| {
        let rank = (waits.len() * percent).div_ceil(100).saturating_sub(1);
        waits.get(rank).map_or(f64::NAN, |&wait| wait.into())
    };
    let cycles = || tallies.iter().map(|tally| tally.cycles);
    let total = cycles().sum::<u64>() as f64;
    Sample {
        rate: total / length.as_secs_f64(),
        waits: [50, 99, 100].map(percentile),
        least_share: cycles().min().unwrap_or(0) as f64 * tallies.len() as f64 / total,
        overlaps: tallies.iter().map(|tally| tally.overlaps).sum(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::{Role, async_trait};

    struct NoLock;

    #[async_trait]
    impl Client for NoLock {
        async fn cycle(&self, _key: u64, section: &mut Section) -> Result<()> {
            // Stays inside across an await, so the overlap does not depend on a second core.
            section.inside.fetch_add(1, SeqCst);
            tokio::task::yield_now().await;
            section.inside.fetch_sub(1, SeqCst);
            section.run();
            Ok(())
        }
    }

    #[tokio::test]
    async fn a_lock_that_excludes_no_one_is_caught() {
        let peer = Peer::new("none", Role::Rival, || async { Ok(NoLock) });
        let sample = Workload::Hot.measure(&peer, Duration::from_millis(200)).await.unwrap();
        assert!(sample.overlaps > 0);
    }

    #[test]
    fn tallies_give_rate_percentiles_and_the_least_share() {
        let tally = |waits: std::ops::Range<u8>| Tally {
            cycles: waits.len() as u64,
            waits: waits.map(f32::from).collect(),
            overlaps: 0,
        };
        let sample = summarise(&[tally(11..101), tally(1..11)], Duration::from_secs(2));
        assert_eq!(
            (sample.rate, sample.waits, sample.least_share),
            (50.0, [50.0, 99.0, 100.0], 0.2)
        );
    }
}

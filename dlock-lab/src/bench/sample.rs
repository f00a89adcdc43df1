//! What one measurement found.

use super::section::{self, Hold};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// One task's record.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Tally {
    pub cycles: u64,
    /// In nanoseconds.
    pub waits: Vec<u64>,
    pub holds: Vec<Hold>,
}

/// What was spent during the window. `None` was not counted.
#[derive(Default)]
pub(super) struct Spent {
    pub client_cpu: f64,
    pub server_cpu: Option<f64>,
    pub requests: Option<f64>,
    pub allocations: Option<f64>,
}

pub(super) struct Sample {
    pub cycles: f64,
    /// Cycles a second.
    pub rate: f64,
    /// The median, 99th percentile and longest wait, in seconds.
    pub waits: [f64; 3],
    /// The least-served task's cycles, as a fraction of an even share.
    pub least_share: f64,
    pub overlaps: u64,
    pub spent: Spent,
}

impl Sample {
    pub fn new(tallies: &[Tally], spent: Spent, length: Duration) -> Self {
        let mut waits: Vec<_> = tallies.iter().flat_map(|tally| &tally.waits).copied().collect();
        waits.sort_unstable();
        let percentile = |percent: usize| {
            let rank = (waits.len() * percent).div_ceil(100).saturating_sub(1);
            waits.get(rank).map_or(f64::NAN, |&wait| wait as f64 / 1e9)
        };
        let each = || tallies.iter().map(|tally| tally.cycles);
        let cycles = each().sum::<u64>() as f64;
        Self {
            cycles,
            rate: cycles / length.as_secs_f64(),
            waits: [50, 99, 100].map(percentile),
            least_share: each().min().unwrap_or(0) as f64 * tallies.len() as f64 / cycles,
            overlaps: section::overlaps(tallies.iter().flat_map(|tally| &tally.holds)),
            spent,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tallies_give_rate_percentiles_and_the_least_share() {
        let tally = |seconds: std::ops::Range<u64>| Tally {
            cycles: seconds.end - seconds.start,
            waits: seconds.map(|wait| wait * 1_000_000_000).collect(),
            holds: Vec::new(),
        };
        let tallies = [tally(11..101), tally(1..11)];
        let sample = Sample::new(&tallies, Spent::default(), Duration::from_secs(2));
        assert_eq!(
            (sample.rate, sample.waits, sample.least_share),
            (50.0, [50.0, 99.0, 100.0], 0.2)
        );
    }
}

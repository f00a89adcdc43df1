//! The resource that the locks protect: a counter for each key, which checks tokens.

use super::history::{Event, Hold, Step, now};
use dlock::Mode;
use std::collections::HashMap;
use std::time::Duration;

#[derive(Default)]
struct Counter {
    value: u64,
    highest: u64,
    highest_exclusive: u64,
}

/// Keeps the counters, and the history in the order that it served it.
#[derive(Default)]
pub struct Witness {
    unfenced: bool,
    counters: HashMap<u32, Counter>,
    holds: HashMap<Hold, (u32, Mode, u64)>,
    pub grants: usize,
    pub history: Vec<(Duration, Event)>,
}

impl Witness {
    pub fn new(unfenced: bool) -> Self {
        Self { unfenced, ..Self::default() }
    }

    /// Gives the event's place in the history.
    pub fn record(&mut self, event: Event) -> usize {
        self.history.push((now(), event));
        self.history.len() - 1
    }

    /// Records a client's step, and gives the answer if it needs one.
    pub fn hear(&mut self, at: Duration, hold: Hold, step: Step) -> Option<Option<u64>> {
        let answer = match step {
            Step::Granted { key, mode, token } => {
                self.grants += 1;
                self.holds.insert(hold, (key, mode, token));
                Some(self.access(hold, None))
            }
            Step::Wrote(value) => Some(self.access(hold, Some(value))),
            Step::Reread => Some(self.access(hold, None)),
            _ => None,
        };
        self.history.push((at, Event::Said(hold, step)));
        self.record(Event::Answered(hold, answer?));
        answer
    }

    /// Readers and permits fence writers, but not one another.
    fn access(&mut self, hold: Hold, write: Option<u64>) -> Option<u64> {
        let (key, mode, token) = *self.holds.get(&hold)?;
        let counter = self.counters.entry(key).or_default();
        counter.highest = counter.highest.max(token);
        let fence = if mode == Mode::Exclusive {
            counter.highest_exclusive = counter.highest_exclusive.max(token);
            counter.highest
        } else {
            counter.highest_exclusive
        };
        (self.unfenced || token >= fence).then(|| {
            counter.value = write.unwrap_or(counter.value);
            counter.value
        })
    }
}

//! The names of keys. They are a stored format: every release must derive the same ones.

use crc16::{CrcType, State, XMODEM};
use std::sync::LazyLock;

/// The number of Redis Cluster's slots.
pub(crate) const SLOTS: usize = 16_384;

/// In every helper's name and in no lock's, since it is not UTF-8.
const APART: u8 = 0xFF;

/// A key that serves one lock.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(crate) enum Helper {
    Queue = b'q',
    Waiters = b'w',
    Holders = b'h',
    Tickets = b't',
    Mark = b'm',
}

impl Helper {
    /// In the order that queue.lua takes them.
    pub const ALL: [Self; 5] =
        [Self::Queue, Self::Waiters, Self::Holders, Self::Tickets, Self::Mark];
}

/// The Redis key of a lock.
#[derive(Clone)]
pub(crate) struct LockKey {
    pub text: String,
    pub slot: u16,
}

impl LockKey {
    /// Replaces `name` with that of a helper. It depends on the key alone, not on how that divides
    /// into namespace and name, and it keeps the namespace in front for ACL patterns to match.
    pub fn helper(&self, helper: Helper, name: &mut Vec<u8>) {
        let key = self.text.as_bytes();
        let split = key.iter().position(|byte| b":{".contains(byte)).filter(|&at| key[at] == b':');
        let (front, back) = key.split_at(split.map_or(0, |colon| colon + 1));
        name.clear();
        name.extend_from_slice(front);
        name.push(APART);
        tag(self.slot, name);
        name.extend_from_slice(&[helper as u8, b':']);
        name.extend_from_slice(back);
    }
}

/// Maps names to and from the keys of one namespace.
pub(crate) struct Layout {
    prefix: String,
}

impl Layout {
    pub fn new(namespace: &str) -> Self {
        Self { prefix: if namespace.is_empty() { String::new() } else { format!("{namespace}:") } }
    }

    /// Whether locks lie among the user's own data.
    pub fn is_bare(&self) -> bool {
        self.prefix.is_empty()
    }

    pub fn lock(&self, name: &str) -> LockKey {
        let text = [&self.prefix, name].concat();
        LockKey { slot: slot(&text), text }
    }

    pub fn name<'a>(&self, key: &'a str) -> Option<&'a str> {
        key.strip_prefix(&self.prefix)
    }

    /// Replaces `name` with the key of the last order drawn in this slot.
    pub fn counter(&self, slot: u16, name: &mut Vec<u8>) {
        name.clear();
        name.extend_from_slice(self.prefix.as_bytes());
        name.push(APART);
        tag(slot, name);
        name.extend_from_slice(b"order");
    }

    /// The `SCAN` pattern of the names that start so.
    pub fn pattern(&self, start: &str) -> String {
        let literal = start
            .chars()
            .flat_map(|c| c.is_ascii_punctuation().then_some('\\').into_iter().chain([c]));
        self.prefix.chars().chain(literal).chain(['*']).collect()
    }
}

/// Redis Cluster's rule: the hash of the text in the first braces, or else of the whole key.
pub(crate) fn slot(key: &str) -> u16 {
    let braced = key.split_once('{').and_then(|(_, rest)| rest.split_once('}'));
    let hashed = braced.map(|(tag, _)| tag).filter(|tag| !tag.is_empty()).unwrap_or(key);
    State::<XMODEM>::calculate(hashed.as_bytes()) % SLOTS as u16
}

/// Appends the smallest number that hashes to the slot, in braces.
fn tag(slot: u16, name: &mut Vec<u8>) {
    // A short-lived program pays for this table, so each hash goes on from that of the digits before.
    static TAGS: LazyLock<Vec<u32>> = LazyLock::new(|| {
        let (mut tags, mut missing) = (vec![u32::MAX; SLOTS], SLOTS);
        let mut hashes: Vec<u16> = Vec::new();
        while missing > 0 {
            let number = hashes.len();
            let before = if number < 10 { XMODEM::init() } else { hashes[number / 10] };
            let hash = XMODEM::update(before, &[b'0' + (number % 10) as u8]);
            let tag = &mut tags[usize::from(XMODEM::get(hash)) % SLOTS];
            missing -= usize::from(*tag == u32::MAX);
            *tag = (*tag).min(number as u32);
            hashes.push(hash);
        }
        tags
    });
    name.push(b'{');
    name.extend_from_slice(itoa::Buffer::new().format(TAGS[usize::from(slot)]).as_bytes());
    name.push(b'}');
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_slot_has_the_smallest_tag_that_hashes_to_it() {
        let mut seen = vec![false; SLOTS];
        for text in (0..200_000).map(|number| format!("{{{number}}}")) {
            if !std::mem::replace(&mut seen[usize::from(slot(&text))], true) {
                let mut name = Vec::new();
                tag(slot(&text), &mut name);
                assert_eq!(name, text.as_bytes());
            }
        }
        assert!(seen.iter().all(|&seen| seen));
    }
}

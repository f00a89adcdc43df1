//! What a primary says of itself: whether it can keep locks, and who must acknowledge them.

use crate::errors::too_old;
use dlock_core::{Error, Result};
use redis::InfoDict;
use std::time::{Duration, Instant};

/// How long a standalone primary's last replica is still waited for once it has gone, since it may
/// have been promoted. Redis itself takes as long to give up a silent one.
const VIGIL: Duration = Duration::from_secs(60);

/// A primary's replicas, as the Sentinels or the Cluster see them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Replicas {
    /// Those that could be promoted, or have just been.
    pub up: usize,
    /// Those that a majority has given up.
    pub down: usize,
}

#[derive(Default)]
pub(crate) struct Health {
    /// `None` for a standalone server.
    pub announced: Option<Replicas>,
    pub demoted: bool,
    /// The policy, if it can evict.
    pub eviction: Option<String>,
    online: usize,
    /// Replicas that are taking their first copy. They cannot acknowledge, and will miss nothing.
    copying: usize,
    /// The replication history in which a replica was last online, and when that was.
    last_replica: Option<(Option<String>, Instant)>,
}

impl Health {
    /// Takes in `INFO memory replication`.
    pub fn read(&mut self, info: &InfoDict, now: Instant) {
        let limited = info.get("maxmemory") != Some(0u64);
        let policy = info.get::<String>("maxmemory_policy");
        self.eviction = policy.filter(|policy| limited && policy != "noeviction");
        self.demoted = info.get::<String>("role").is_some_and(|role| role != "master");
        let states: Vec<String> = (0..).map_while(|n| info.get(&format!("slave{n}"))).collect();
        let online = states.iter().filter(|state| state.contains("state=online")).count();
        self.copying = states.len() - online;
        let history = info.get("master_replid");
        if online > 0 {
            self.last_replica = Some((history, now));
        } else {
            self.last_replica.take_if(|(then, seen)| *then != history || now - *seen > VIGIL);
        }
        self.online = online;
    }

    /// Whether the primary counts other replicas than were announced.
    pub fn is_disputed(&self) -> bool {
        self.announced.is_some_and(|announced| announced.up != self.online)
    }

    /// How many replicas must have a write for it to survive a failover.
    ///
    /// The primary's own count is not enough, because one that is cut off counts none.
    pub fn witnesses(&self) -> usize {
        let lone = Replicas { up: self.last_replica.iter().len(), down: 0 };
        let Replicas { up, down } = self.announced.unwrap_or(lone);
        up.saturating_sub(self.copying).max(self.online.saturating_sub(down))
    }
}

pub(crate) fn evicts(server: impl std::fmt::Display, policy: &str) -> Error {
    Error::config(format!(
        "Redis at {server} can evict a held lock, because its maxmemory-policy is {policy:?}; set \
         that to `noeviction`, or accept the risk with `?allow_eviction=true`"
    ))
}

/// Refuses a server that is too old, or not of the kind that the URL names.
pub(crate) fn vet_identity(version: &str, mode: Option<&str>, expected: &str) -> Result<()> {
    let major = version.split('.').next().and_then(|major| major.parse::<u32>().ok());
    if major.is_some_and(|major| major < 7) {
        return Err(too_old(&version.escape_debug().to_string()));
    }
    let (mode, scheme) = match mode.filter(|&mode| mode != expected) {
        Some(mode @ "standalone") => (mode, "redis"),
        Some(mode @ "sentinel") => (mode, "redis+sentinel"),
        Some(mode @ "cluster") => (mode, "redis+cluster"),
        _ => return Ok(()),
    };
    Err(Error::config(format!("this Redis runs in {mode} mode; use a {scheme}:// URL")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use dlock_core::ErrorKind;

    #[test]
    fn versions_before_seven_are_refused_with_the_cure() {
        let vet = |version| vet_identity(version, Some("standalone"), "standalone");
        let refusal = vet("6.2.14").unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Config);
        assert_eq!(refusal.to_string(), "the server is Redis 6.2.14; upgrade it to 7.0 or later");
        assert!(vet("7.0.0").is_ok() && vet("10.1.0").is_ok());
    }

    #[test]
    fn a_vanished_replica_is_awaited_for_a_minute_or_until_the_primary_changes() {
        let (mut health, start) = (Health::default(), Instant::now());
        let mut witnesses = |info: &str, seconds| {
            health.read(&InfoDict::new(info), start + Duration::from_secs(seconds));
            health.witnesses()
        };
        assert_eq!(witnesses("master_replid:a\nslave0:state=send_bulk", 0), 0);
        assert_eq!(witnesses("master_replid:a\nslave0:state=online\nslave1:state=online", 1), 2);
        assert_eq!(witnesses("master_replid:a", 61), 1);
        assert_eq!(witnesses("master_replid:a", 62), 0);
        assert_eq!(witnesses("master_replid:a\nslave0:state=online", 63), 1);
        assert_eq!(witnesses("master_replid:b", 64), 0);
    }
}

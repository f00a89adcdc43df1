//! What a primary says of itself: whether it can keep locks, and who must acknowledge them.

use crate::errors::too_old;
use dlock_core::{Error, Result};
use redis::InfoDict;
use std::time::{Duration, Instant};

/// How long a standalone primary's last replica is still waited for once it has gone, since it may
/// have been promoted. Redis itself takes as long to give up a silent one.
const VIGIL: Duration = Duration::from_secs(60);

/// A primary's replicas, as the Sentinels or the Cluster see them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Replicas {
    /// Those that could be promoted, or have just been.
    pub up: usize,
    /// The `ip:port` of those that a majority has given up.
    pub down: Vec<String>,
}

#[derive(Default)]
pub(crate) struct Health {
    /// `None` for a standalone server.
    pub announced: Option<Replicas>,
    pub demoted: bool,
    /// The policy, if it can evict.
    pub eviction: Option<String>,
    /// Each online replica's `ip:port`, and whether it has just been heard from.
    online: Vec<(String, bool)>,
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
        let online: Vec<_> = states.iter().filter_map(|state| read_online(state)).collect();
        let history = info.get("master_replid");
        if !online.is_empty() {
            self.last_replica = Some((history, now));
        } else {
            self.last_replica.take_if(|(then, seen)| *then != history || now - *seen > VIGIL);
        }
        self.online = online;
    }

    /// Whether the primary counts other replicas than were announced.
    pub fn is_disputed(&self) -> bool {
        self.announced.as_ref().is_some_and(|announced| announced.up != self.online.len())
    }

    /// How many replicas must have a write for it to survive a failover.
    ///
    /// The primary's own count is not enough, because one that is cut off counts none. A replica
    /// that was given up but still answers is added, or it could stand in for one that matters.
    pub fn witnesses(&self) -> usize {
        let lone = Replicas { up: self.last_replica.iter().len(), down: Vec::new() };
        let Replicas { up, down } = self.announced.as_ref().unwrap_or(&lone);
        let given_up =
            |lively| self.online.iter().filter(|it| down.contains(&it.0) && it.1 == lively).count();
        (up + given_up(true)).max(self.online.len() - given_up(false))
    }
}

/// Reads `ip=…,port=…,state=…,lag=…`. A replica reports to its primary once a second.
fn read_online(state: &str) -> Option<(String, bool)> {
    let field = |name| state.split(',').find_map(|pair| pair.strip_prefix(name)).unwrap_or("");
    let address = format!("{}:{}", field("ip="), field("port="));
    (field("state=") == "online").then(|| (address, matches!(field("lag="), "0" | "1")))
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

    #[test]
    fn no_replica_stands_in_for_one_that_could_be_promoted() {
        let witnesses = |info: &str, down: &[&str]| {
            let announced =
                Some(Replicas { up: 1, down: down.iter().map(|it| it.to_string()).collect() });
            let mut health = Health { announced, ..Health::default() };
            health.read(&InfoDict::new(info), Instant::now());
            health.witnesses()
        };
        let two = |lags: [u8; 2]| {
            format!(
                "slave0:ip=x,port=1,state=online,lag={}\nslave1:ip=y,port=1,state=online,lag={}",
                lags[0], lags[1]
            )
        };
        assert_eq!(witnesses("slave0:state=send_bulk", &[]), 1, "a resync keeps its old data");
        assert_eq!(witnesses(&two([0, 9]), &["y:1"]), 1);
        assert_eq!(witnesses(&two([9, 0]), &["y:1"]), 2);
        assert_eq!(witnesses(&two([0, 0]), &["long-gone:1"]), 2);
    }
}

//! Reading a key's queue, and waiting for it to move.

use crate::errors::{ZkResult, found};
use crate::layout::{parse_data, parse_name};
use crate::link::Link;
use dlock_core::backend::blockers;
use dlock_core::{Holder, Mode};
use futures_util::future::try_join_all;
use zookeeper_client::OneshotWatcher;

/// A ticket with more blockers than this watches their directory instead.
const MOST_WATCHES: usize = 16;

pub(crate) struct Node {
    pub(crate) name: String,
    pub(crate) mode: Mode,
}

pub(crate) enum Standing {
    Granted,
    Absent,
    /// It waits for one of `blockers` to go. `first` is at the head of the queue.
    Behind {
        first: String,
        blockers: Vec<String>,
    },
}

impl Link {
    pub(crate) async fn queue(&self, directory: &str) -> ZkResult<Vec<Node>> {
        self.sort(directory, self.children(directory).await?).await
    }

    /// Puts a directory's children in the order of their creation. Sequence numbers tell that until
    /// the counter runs out, when they repeat or go negative. Then each node's zxid is read.
    pub(crate) async fn sort(&self, directory: &str, names: Vec<String>) -> ZkResult<Vec<Node>> {
        let parse = |name: String| {
            let (mode, number) = parse_name(&name);
            (number.map(i64::from), Node { name, mode })
        };
        let mut nodes: Vec<_> = names.into_iter().map(parse).collect();
        if nodes.iter().any(|(number, _)| number.is_none()) {
            let paths =
                Vec::from_iter(nodes.iter().map(|(_, n)| format!("{directory}/{}", n.name)));
            let stats = Vec::from_iter(paths.iter().map(|path| self.client.check_stat(path)));
            for ((order, _), stat) in nodes.iter_mut().zip(try_join_all(stats).await?) {
                *order = stat.map(|stat| stat.czxid);
            }
            nodes.retain(|(order, _)| order.is_some());
        }
        nodes.sort_unstable_by_key(|(order, _)| *order);
        Ok(nodes.into_iter().map(|(_, node)| node).collect())
    }

    pub(crate) async fn holder(&self, directory: &str, name: &str) -> Option<Holder> {
        let (data, _) = self.client.get_data(&format!("{directory}/{name}")).await.ok()?;
        Some(parse_data(&data).0)
    }

    /// Sets watches that fire when one of these nodes goes, or gives `None` if one has gone.
    pub(crate) async fn watch(
        &self,
        directory: &str,
        names: &[String],
    ) -> ZkResult<Option<Vec<OneshotWatcher>>> {
        if names.len() > MOST_WATCHES {
            let listed = found(self.client.list_and_watch_children(directory).await)?;
            return Ok(listed.and_then(|(children, watcher)| {
                let children = foldhash::HashSet::from_iter(children);
                names.iter().all(|name| children.contains(name)).then(|| vec![watcher])
            }));
        }
        let paths = Vec::from_iter(names.iter().map(|name| format!("{directory}/{name}")));
        let reads = Vec::from_iter(paths.iter().map(|path| self.client.get_and_watch_data(path)));
        let nodes = found(try_join_all(reads).await)?;
        Ok(nodes.map(|nodes| nodes.into_iter().map(|(.., watcher)| watcher).collect()))
    }
}

/// Where the node of this name stands in the queue.
pub(crate) fn standing(queue: &[Node], name: &str) -> Standing {
    let Some(place) = queue.iter().position(|node| node.name == name) else {
        return Standing::Absent;
    };
    let ahead = Vec::from_iter(queue[..place].iter().map(|node| node.mode));
    blockers(queue[place].mode, &ahead).map_or(Standing::Granted, |range| Standing::Behind {
        first: queue[0].name.clone(),
        blockers: queue[range].iter().map(|node| node.name.clone()).collect(),
    })
}

//! Reading and sweeping the marks of `once`.
//!
//! A mark is named for its ticket, so a slow sweep cannot delete one that has replaced it.

use crate::errors::{ZkResult, found};
use crate::link::{BATCH, Link};
use dlock_core::backend::Ticket;
use futures_util::future::try_join_all;
use std::time::Duration;

pub(crate) fn mark_data(keep: Duration) -> String {
    keep.as_nanos().div_ceil(1_000_000).to_string()
}

impl Link {
    pub(crate) async fn is_marked(&self, directory: &str) -> ZkResult<bool> {
        let Some(last) = self.marks(directory).await?.into_iter().map(|(_, end)| end).max() else {
            return Ok(false);
        };
        Ok(self.heartbeat().await? <= last)
    }

    pub(crate) async fn has_marked(&self, ticket: &Ticket) -> ZkResult<bool> {
        let path = format!("{}/{}", self.layout.mark_directory(ticket.key()), ticket.id());
        Ok(self.client.check_stat(&path).await?.is_some())
    }

    /// Deletes every expired mark.
    pub(crate) async fn sweep_marks(&self) -> ZkResult<()> {
        let now = self.heartbeat().await?;
        for keys in self.children(&self.layout.marks).await?.chunks(BATCH) {
            try_join_all(Vec::from_iter(keys.iter().map(|key| self.sweep_key(key, now)))).await?;
        }
        Ok(())
    }

    async fn sweep_key(&self, key: &str, now: i64) -> ZkResult<()> {
        let directory = format!("{}/{key}", self.layout.marks);
        for (name, end) in self.marks(&directory).await? {
            if end < now {
                self.delete(&directory, &name).await?;
            }
        }
        Ok(())
    }

    /// Each of a key's marks, and its last millisecond on the server's clock.
    async fn marks(&self, directory: &str) -> ZkResult<Vec<(String, i64)>> {
        let names = self.children(directory).await?;
        let paths = Vec::from_iter(names.iter().map(|name| format!("{directory}/{name}")));
        let nodes = self.read(&Vec::from_iter(paths.iter().map(String::as_str))).await?;
        let mut marks = Vec::new();
        for (name, node) in names.into_iter().zip(nodes) {
            if let Some((data, stat)) = found(node)? {
                let keep = String::from_utf8_lossy(&data).parse().unwrap_or(i64::MAX);
                marks.push((name, stat.mtime.saturating_add(keep)));
            }
        }
        Ok(marks)
    }
}

//! Taking tickets off the server: one's own, another's by force, and the dead.

use super::{Batch, Op, PAGE, Reply};
use crate::client::Record;
use crate::dialect::{At, Dialect};
use crate::watches;
use dlock_core::Key;
use foldhash::HashSet;

impl<D: Dialect> Batch<'_, D> {
    pub(super) async fn removals(&mut self) -> sqlx::Result<()> {
        let asked = self.select(|op| match op {
            Op::Remove { record, front } => Some((&**record, *front)),
            Op::Mark { record, remove: true, .. } => Some((&**record, true)),
            _ => None,
        });
        let records: Vec<_> = asked.iter().map(|(_, record)| *record).collect();
        // An entry whose reply was lost is found by its id.
        let unplaced: Vec<_> = records
            .iter()
            .map(|(record, _)| *record)
            .filter(|record| record.at().is_none())
            .collect();
        let queues = self.read(unplaced.iter().map(|record| &record.name[..]).collect()).await?;
        for record in unplaced {
            queues.place(record);
        }
        let found = self.remove_own(&records).await?;
        for (index, (record, _)) in asked {
            let found = record.seq.get().is_some_and(|seq| found.contains(seq));
            self.replies[index].get_or_insert(Reply::Verdict(found));
        }
        Ok(())
    }

    pub(super) async fn remove_own(
        &mut self,
        records: &[(&Record, bool)],
    ) -> sqlx::Result<HashSet<i64>> {
        records.iter().for_each(|(record, _)| record.stop_watching());
        let tickets = records.iter().filter_map(|(record, front)| Some((record.at()?, *front)));
        let tickets: Vec<_> = tickets.collect();
        self.remove(&tickets).await
    }

    pub(super) async fn force(&mut self, key: &Key, order: u64) -> sqlx::Result<bool> {
        let name = self.link.settings.name(key.as_str());
        let queues = self.read(vec![&name]).await?;
        let (holders, _) = queues.split(&name);
        let Some(row) =
            holders.into_iter().find(|row| row.seq as u64 == order && !row.left.is_zero())
        else {
            return Ok(false);
        };
        // The holder is told first, so that it hears no later than its successor.
        D::announce(self.link, &[watches::forced(&row.id, key.as_str())]).await?;
        // It may then delete the row itself, before this does.
        self.remove(&[(At { name: &name, seq: row.seq }, false)]).await.map(|_| true)
    }

    pub(super) async fn sweep(&mut self) -> sqlx::Result<bool> {
        let dead = D::dead(self.link, PAGE as i64).await?;
        let dead: Vec<_> = dead.iter().map(|(name, seq)| (At { name, seq: *seq }, false)).collect();
        let deleted = self.delete(&dead).await?.len();
        Ok(deleted as u64 + D::purge(self.link, PAGE as i64).await? >= PAGE as u64)
    }

    /// Deletes those of the tickets that are not pinned, and gives them. Each comes with whether it
    /// is at the front of its queue.
    pub(super) async fn delete(
        &mut self,
        tickets: &[(At<'_>, bool)],
    ) -> sqlx::Result<HashSet<i64>> {
        let mut deleted = HashSet::default();
        for chunk in tickets.chunks(PAGE) {
            let chunk: Vec<_> =
                chunk.iter().map(|&(at, front)| (at, watches::gone(at.seq, front))).collect();
            deleted.extend(D::delete(self.link, &chunk).await?);
        }
        Ok(deleted)
    }

    /// Deletes the tickets, or ends those that are pinned, and gives those that were there.
    async fn remove(&mut self, tickets: &[(At<'_>, bool)]) -> sqlx::Result<HashSet<i64>> {
        let mut found = self.delete(tickets).await?;
        let mut rest: Vec<_> =
            tickets.iter().map(|(at, _)| *at).filter(|at| !found.contains(&at.seq)).collect();
        let pinned = self.present(&rest).await?;
        if !pinned.is_empty() {
            rest.retain(|at| pinned.contains(&at.seq));
            D::end(self.link, &rest).await?;
            found.extend(pinned);
        }
        Ok(found)
    }
}

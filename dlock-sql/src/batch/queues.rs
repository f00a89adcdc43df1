//! Entering tickets, and reading and judging their queues.

use super::{Batch, Op, PAGE, Reply};
use crate::client::Record;
use crate::dialect::{self, At, Dialect, NewTicket};
use crate::watches::Watch;
use dlock_core::backend::{Recheck, Ticket, Turn, blockers, granted};
use dlock_core::{Holder, Key, LockInfo, Mode, Page, TicketInfo, Token};
use foldhash::{HashMap, HashSet};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// A waiter with fewer tickets than this ahead of it polls quickly for as long as they leave.
const NEAR: usize = 16;

pub(super) struct Row {
    pub seq: i64,
    pub id: Vec<u8>,
    mode: Mode,
    holder: Vec<u8>,
    age: Duration,
    /// Zero if the ticket has expired or ended. It blocks others until its row is deleted.
    pub left: Duration,
}

impl Row {
    fn holder(&self) -> Holder {
        Holder::from_stored(&String::from_utf8_lossy(&self.holder))
    }
}

/// Keys' rows, in order. The only dead ones are those that could not be deleted.
#[derive(Default)]
pub(super) struct Queues(HashMap<Vec<u8>, Vec<Row>>);

impl Queues {
    fn of(&self, name: &[u8]) -> &[Row] {
        self.0.get(name).map_or(&[], Vec::as_slice)
    }

    /// Finds the ticket's row, and notes its number.
    pub fn place(&self, record: &Record) -> Option<usize> {
        let (rows, id) = (self.of(&record.name), record.id.uuid());
        let index = rows.iter().rposition(|row| row.id == id.as_bytes())?;
        record.seq.get_or_init(|| rows[index].seq);
        Some(index)
    }

    /// The holders and the waiters.
    pub fn split(&self, name: &[u8]) -> (Vec<&Row>, Vec<&Row>) {
        let rows = self.of(name);
        let (holders, waiters) = rows.split_at(granted(rows.iter().map(|row| row.mode)));
        (holders.iter().collect(), waiters.iter().collect())
    }

    fn describe(&self, name: &[u8], key: &str) -> LockInfo {
        let describe = |rows: Vec<&Row>, granted: bool| {
            let info = |row: &Row| TicketInfo {
                holder: row.holder(),
                mode: row.mode,
                token: Token::from_order(row.seq as u64).filter(|_| granted),
                age: Some(row.age),
                lease_left: Some(row.left),
            };
            rows.into_iter().map(info).collect()
        };
        let (holders, waiters) = self.split(name);
        LockInfo {
            key: key.into(),
            holders: describe(holders, true),
            waiters: describe(waiters, false),
        }
    }
}

/// A ticket whose standing is asked for.
#[derive(Clone, Copy)]
struct Asker<'a> {
    ticket: &'a Ticket,
    record: &'a Record,
    queues: bool,
}

impl<D: Dialect> Batch<'_, D> {
    /// Reads queues, and deletes the dead tickets in them.
    pub(super) async fn read(&mut self, mut names: Vec<&[u8]>) -> sqlx::Result<Queues> {
        let mut queues = Queues::default();
        if names.is_empty() {
            return Ok(queues);
        }
        names.sort_unstable();
        names.dedup();
        let span = |micros: i64| Duration::from_micros(micros.max(0) as u64);
        for (name, seq, id, permits, holder, age, left) in D::read(self.link, &names).await? {
            let row = Row {
                seq,
                id,
                mode: dialect::mode(permits),
                holder,
                age: span(age),
                left: span(left),
            };
            queues.0.entry(name).or_default().push(row);
        }
        let mut dead = Vec::new();
        for (name, rows) in &queues.0 {
            let rows = rows.iter().filter(|row| row.left.is_zero());
            dead.extend(rows.map(|row| (At { name, seq: row.seq }, false)));
        }
        let deleted = self.delete(&dead).await?;
        for rows in queues.0.values_mut() {
            rows.retain(|row| !deleted.contains(&row.seq));
            rows.sort_unstable_by_key(|row| row.seq);
        }
        Ok(queues)
    }

    pub(super) async fn turns(&mut self) -> sqlx::Result<()> {
        let new = self.select(|op| match op {
            Op::Enter { ticket, record, lease, .. } => {
                Some(NewTicket { name: &record.name, ticket, lease: *lease })
            }
            _ => None,
        });
        if !new.is_empty() {
            D::insert(self.link, &new.into_iter().map(|(_, ticket)| ticket).collect::<Vec<_>>())
                .await?;
        }
        let askers = self.select(|op| match op {
            Op::Enter { ticket, record, queues, .. } => {
                Some(Asker { ticket, record, queues: *queues })
            }
            Op::Check(ticket, record) => Some(Asker { ticket, record, queues: true }),
            _ => None,
        });
        // A statement of its own, since the insert's snapshot is from before it passed the gates.
        let queues =
            self.read(askers.iter().map(|(_, asker)| &asker.record.name[..]).collect()).await?;
        let (mut refused, mut awaited) = (Vec::new(), Vec::new());
        for &(index, asker) in &askers {
            let turn = self.judge(asker, &queues, &mut awaited);
            if matches!(turn, Turn::Absent { .. }) {
                refused.push((asker.record, false));
            }
            self.replies[index] = Some(Reply::Turn(turn));
        }
        self.remove_own(&refused).await?;
        if awaited.is_empty() {
            return Ok(());
        }
        awaited.sort_unstable_by_key(|at| at.seq);
        awaited.dedup_by_key(|at| at.seq);
        let announced: HashSet<_> =
            D::await_tickets(self.link, &awaited).await?.into_iter().collect();
        for (index, Asker { record, .. }) in askers {
            if let Some(Reply::Turn(Turn::Queued { recheck, .. })) = &mut self.replies[index]
                && !record.watching.lock().iter().all(|seq| announced.contains(seq))
            {
                *recheck = Recheck::Poll;
            }
        }
        Ok(())
    }

    /// Judges one ticket, and adds the tickets whose leaving should be announced to `awaited`.
    fn judge<'a>(&self, asker: Asker<'a>, queues: &Queues, awaited: &mut Vec<At<'a>>) -> Turn {
        let Asker { ticket, record, .. } = asker;
        let rows = queues.of(&record.name);
        let holder = || rows.first().map(Row::holder);
        record.stop_watching();
        let Some(index) = queues.place(record).filter(|index| !rows[*index].left.is_zero()) else {
            return Turn::Absent { holder: holder() };
        };
        let (mode, order, ahead) = (ticket.mode(), rows[index].seq as u64, &rows[..index]);
        let modes: Vec<_> = ahead.iter().map(|row| row.mode).collect();
        let Some(range) = blockers(mode, &modes) else {
            return Turn::Granted { order, lease: None };
        };
        if !asker.queues {
            return Turn::Absent { holder: holder() };
        }
        let soonest = ahead[range.clone()].iter().map(|row| row.left).min().unwrap_or_default();
        if soonest.is_zero() || !self.watches.is_listening() {
            let moved = index < record.ahead.swap(index, Relaxed).min(NEAR);
            let recheck = if moved { Recheck::PollAfresh } else { Recheck::Poll };
            return Turn::Queued { holder: holder(), lease: None, recheck };
        }
        let unlike = modes.iter().rposition(|other| *other != mode);
        let granted_if_gone =
            modes.len() == 1 || (unlike.is_none() && modes.len() == mode.capacity());
        for blocker in range {
            let granted_if_front = mode.is_granted_behind(modes[blocker + 1..].iter().copied());
            let watch =
                Watch { key: ticket.key().clone(), order, granted_if_gone, granted_if_front };
            record.watching.lock().push(ahead[blocker].seq);
            self.watches.watch(ahead[blocker].seq, ticket.id(), watch);
            awaited.push(At { name: &record.name, seq: ahead[blocker].seq });
        }
        Turn::Queued { holder: holder(), lease: None, recheck: Recheck::Expiry(soonest) }
    }

    pub(super) async fn inspect(&mut self, key: &Key) -> sqlx::Result<LockInfo> {
        let name = self.link.settings.name(key.as_str());
        Ok(self.read(vec![&name]).await?.describe(&name, key.as_str()))
    }

    pub(super) async fn list(&mut self, prefix: &str, after: Option<&str>) -> sqlx::Result<Page> {
        let settings = self.link.settings.clone();
        let first = settings.name(prefix);
        // No name contains the byte 0xFF, and none lies between a name and itself with a zero added.
        let end = [&first[..], &[0xFF]].concat();
        let start = after
            .map(|key| [&settings.name(key)[..], &[0]].concat())
            .unwrap_or_default()
            .max(first);
        let names = D::names(self.link, &start, &end, PAGE as i64).await?;
        let queues = self.read(names.iter().map(Vec::as_slice).collect()).await?;
        let locks =
            names.iter().filter_map(|name| Some(queues.describe(name, settings.key(name)?)));
        Ok(Page {
            locks: locks.filter(|lock| !lock.holders.is_empty()).collect(),
            next: names.get(PAGE - 1).and_then(|name| settings.key(name)).map(Into::into),
        })
    }
}

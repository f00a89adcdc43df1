//! Turns one primary's batch into as few scripts and round trips as it can.

use crate::connection::Connection;
use crate::errors::{from_reply, garbled};
use crate::layout::SLOTS;
use crate::op::{Action, Detour, Op, Reply, Way};
use crate::scripts::{Call, Form, Step};
use crate::server::Server;
use crate::settings::Address;
use dlock_core::backend::{Recheck, Transport};
use dlock_core::{Error, ErrorKind, Result};
use redis::{ServerError, Value};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

/// How many keys' crowding is remembered. Keys that share a hint only cost each other time.
const HINTS: usize = SLOTS / 4;
/// How many answers in a row must find a key alone before the short scripts are tried again. A wrong
/// guess costs a round trip.
const CALM: u8 = 4;

pub(crate) struct Sender {
    server: Arc<Server>,
    /// Above zero for a key that was lately seen crowded, so that it goes straight to queue.lua.
    crowded: Box<[AtomicU8]>,
}

/// An operation, with its place in the batch.
pub(crate) type Placed<'a> = (usize, &'a Op);
type Replies = [Option<Result<Reply>>];

#[derive(Clone, Copy, PartialEq)]
enum Round {
    /// The short scripts wherever they may do.
    Short,
    /// queue.lua, for what they left.
    Queue,
    /// One forbidden key makes Redis refuse a whole script, so its operations then go singly.
    Singly,
}

impl Sender {
    pub fn new(server: Arc<Server>) -> Self {
        Self { server, crowded: (0..HINTS).map(|_| 0.into()).collect() }
    }

    fn crowded(&self, op: &Op) -> &AtomicU8 {
        &self.crowded[usize::from(op.slot()) % HINTS]
    }

    fn remember(&self, op: &Op, crowded: bool) {
        let hint = self.crowded(op);
        hint.store(if crowded { CALM } else { hint.load(Relaxed).saturating_sub(1) }, Relaxed);
    }

    /// Keys of one shard can be in one script, and draw from the counter in the slot of that
    /// number. Outside a Cluster there is one shard.
    fn shard(&self, op: &Op) -> u16 {
        if self.server.client.settings.is_cluster() { op.slot() } else { 0 }
    }

    /// Makes one round trip for the operations that this round can answer.
    async fn round(
        &self,
        connection: &mut Connection,
        round: Round,
        ops: &[Op],
        replies: &mut Replies,
    ) -> Result<()> {
        // Only a short script can follow a key that migrates, so a detour tries it again.
        let step = |op: &Op| {
            let hopeful = op.way != Way::Direct || self.crowded(op).load(Relaxed) == 0;
            Step::of(op).filter(|_| round == Round::Short && hopeful)
        };
        let form = |op: &Op| match step(op) {
            Some(step) => Form::Lone(step),
            None if op.action.is_plain() => Form::Plain,
            None => Form::Queue,
        };
        let mut due: Vec<Placed<'_>> = Vec::with_capacity(ops.len());
        due.extend(ops.iter().enumerate().filter(|&(place, _)| replies[place].is_none()));
        // Other workers change the hints, so each operation's form is chosen once.
        let forms: Vec<_> = ops.iter().map(form).collect();
        // queue.lua reads a key once for a run of operations on it.
        due.sort_by_key(|&(place, op)| {
            (self.shard(op), forms[place], (forms[place] == Form::Queue).then(|| op.slot()))
        });
        let together = |&(first, a): &Placed<'_>, &(second, b): &Placed<'_>| {
            (a.way, b.way, self.shard(a), forms[first])
                == (Way::Direct, Way::Direct, self.shard(b), forms[second])
                && match forms[first] {
                    Form::Lone(_) => Step::alike(a, b),
                    Form::Queue => round != Round::Singly,
                    Form::Plain => false,
                }
        };
        let call = |ops| {
            let &[(place, first), ..]: &[Placed<'_>] = ops else { return None };
            Some(Call { ops, form: forms[place], shard: self.shard(first) })
        };
        let calls: Vec<_> = due.chunk_by(together).filter_map(call).collect();
        let answers = Call::run(&calls, &self.server.client, connection).await?;
        for (call, answer) in calls.iter().zip(answers) {
            match answer {
                Value::ServerError(error) => self.refused(call, &error, replies),
                answer => call.read(answer, |(place, op), crowded, reply| {
                    crowded.into_iter().for_each(|crowded| self.remember(op, crowded));
                    replies[place] = Some(reply);
                })?,
            }
        }
        Ok(())
    }

    /// Answers the operations of a call that failed whole, or leaves them for the next round.
    fn refused(&self, call: &Call<'_>, refusal: &ServerError, replies: &mut Replies) {
        let Server { client, address, .. } = &*self.server;
        let (code, error) = (refusal.code(), from_reply(refusal));
        if matches!(code, "MOVED" | "CLUSTERDOWN") {
            client.stale.notify_one();
        }
        let to = refusal.details().and_then(|details| Address::parse(details.split_once(' ')?.1));
        let to = to.map(|to| client.settings.resolve(to, address));
        for &(place, op) in call.ops {
            let detour = |way, to: &Option<Address>| {
                let detour = Detour { op: Op { way, ..op.clone() }, to: to.clone() };
                Some(Ok(Reply::Detour(Box::new(detour))))
            };
            replies[place] = match (code, call.form) {
                ("MOVED", _) => detour(Way::Direct, &to),
                ("ASK", _) => detour(Way::Asking, &to),
                ("TRYAGAIN", _) => detour(Way::Alone, &None),
                // queue.lua will meet the same failure, and knows whose it is.
                (_, Form::Lone(_)) => None,
                _ if error.kind() == ErrorKind::Denied && call.ops.len() > 1 => None,
                _ => Some(Err(error.clone())),
            };
        }
    }

    /// Turns into errors the replies that promise what the replicas have not acknowledged. The
    /// `Locker` removes a ticket whose entry fails.
    async fn confirm(
        &self,
        connection: &mut Connection,
        ops: &[Op],
        replies: &mut [Result<Reply>],
    ) -> Result<()> {
        let witnesses = self.server.witnesses();
        if witnesses == 0 {
            return Ok(());
        }
        let promises = ops.iter().zip(replies).filter(|(op, reply)| match reply {
            Ok(Reply::Granted { .. } | Reply::Renewed) => true,
            Ok(Reply::Verdict(true)) => matches!(op.action, Action::Mark { .. }),
            _ => false,
        });
        let promises: Vec<_> = promises.map(|(_, reply)| reply).collect();
        if !promises.is_empty()
            && let Err(error) = self.server.confirm(connection, witnesses).await?
        {
            promises.into_iter().for_each(|reply| *reply = Err(error.clone()));
        }
        Ok(())
    }
}

impl Transport for Sender {
    type Op = Op;
    type Reply = Reply;
    type Connection = Connection;

    async fn connect(&self) -> Result<Connection> {
        let opened = self.server.open().await;
        opened.inspect_err(|_| self.server.client.stale.notify_one())
    }

    async fn send(&self, connection: &mut Connection, ops: &[Op]) -> Result<Vec<Result<Reply>>> {
        let server = &self.server;
        if connection.is_closed() || server.vet_role().is_err() {
            *connection = self.connect().await.map_err(Error::unsent)?;
            // A Cluster's replica runs nothing, and says where its primary is.
            if !server.client.settings.is_cluster() {
                server.vet_role().map_err(Error::unsent)?;
            }
        }
        let evicts = server.vet_memory().err();
        let refusal = |op: &Op| {
            let grants = matches!(op.action, Action::Enter(_) | Action::Try(_) | Action::Check(_));
            evicts.as_ref().filter(|_| grants).map(|error| Err(error.clone().unsent()))
        };
        let mut replies: Vec<_> = ops.iter().map(refusal).collect();
        let promises = ops.iter().any(|op| op.action.may_promise());
        connection.chase(promises.then(|| server.quick_confirmation()).flatten());
        for round in [Round::Short, Round::Queue, Round::Singly] {
            if replies.iter().any(Option::is_none) {
                self.round(connection, round, ops, &mut replies).await?;
            }
        }
        let mut replies: Vec<_> =
            replies.into_iter().map(|reply| reply.unwrap_or_else(|| Err(garbled()))).collect();
        // The address may lead to the new primary when it is dialled again.
        let mut errors = replies.iter().filter_map(|reply| reply.as_ref().err());
        if let Some(demoted) = errors.find(|error| error.to_string().contains("READONLY")) {
            server.client.stale.notify_one();
            return Err(demoted.clone());
        }
        self.confirm(connection, ops, &mut replies).await?;
        if !server.subscribed.load(Relaxed) {
            for reply in &mut replies {
                if let Ok(Reply::Queued { recheck, .. }) = reply {
                    *recheck = Recheck::Poll;
                }
            }
        }
        Ok(replies)
    }
}

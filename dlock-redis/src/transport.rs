//! Turns a batch into as few scripts as it can.

use crate::connection::Connection;
use crate::errors::garbled;
use crate::layout::{Layout, SLOTS};
use crate::listener::Inbox;
use crate::op::{LockOp, Op, Reply};
use crate::scripts::{Caller, Lone, Step, marked};
use crate::server::Server;
use dlock_core::backend::Transport;
use dlock_core::{ErrorKind, Result};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// How many keys' crowding is remembered. Keys that share a hint only cost each other time.
const HINTS: usize = SLOTS / 4;

pub(crate) struct Sender {
    server: Server,
    pub layout: Layout,
    pub inbox: Arc<Inbox>,
    /// Set for a key that was last seen crowded, so that it goes straight to queue.lua.
    crowded: Box<[AtomicBool]>,
}

type Replies = Vec<Option<Result<Reply>>>;

impl Sender {
    pub fn new(server: Server, layout: Layout, inbox: Arc<Inbox>) -> Self {
        Self { server, layout, inbox, crowded: (0..HINTS).map(|_| false.into()).collect() }
    }

    fn crowded(&self, op: &LockOp) -> &AtomicBool {
        &self.crowded[usize::from(op.key.slot) % HINTS]
    }

    /// Answers operations of one shard, each at its place in `replies`.
    async fn send_shard(
        &self,
        connection: &mut Connection,
        ops: &[(usize, &LockOp)],
        replies: &mut Replies,
    ) -> Result<()> {
        let counter = self.layout.counter(self.server.shard(&ops[0].1.key));
        let caller = Caller { counter, client: self.inbox.client() };

        let mut lone = Vec::with_capacity(ops.len());
        lone.extend(ops.iter().filter_map(|&(place, op)| {
            let (step, ticket) = Step::of(op).filter(|_| !self.crowded(op).load(Relaxed))?;
            Some(Lone { place, op, step, ticket })
        }));
        if !lone.is_empty() {
            lone.sort_by_key(|lone| lone.step);
            let answer = |place: usize, reply| replies[place] = Some(Ok(reply));
            caller.lone(connection, &lone, answer).await?;
        }

        let (places, rest): (Vec<_>, Vec<_>) =
            ops.iter().copied().filter(|&(place, _)| replies[place].is_none()).unzip();
        if !rest.is_empty() {
            let answers = caller.queue(connection, &rest).await?;
            for ((place, op), (crowded, reply)) in places.into_iter().zip(rest).zip(answers) {
                self.crowded(op).store(crowded, Relaxed);
                replies[place] = Some(reply);
            }
        }
        Ok(())
    }

    /// One forbidden key makes Redis refuse a whole script, so the rest are then sent singly.
    async fn send_or_split(
        &self,
        connection: &mut Connection,
        ops: &[(usize, &LockOp)],
        replies: &mut Replies,
    ) -> Result<()> {
        match self.send_shard(connection, ops, replies).await {
            Err(error) if error.kind() == ErrorKind::Denied => {}
            other => return other,
        }
        for &(place, op) in ops {
            if replies[place].is_none() {
                match self.send_shard(connection, &[(place, op)], replies).await {
                    Err(error) if error.kind() == ErrorKind::Denied => {
                        replies[place] = Some(Err(error));
                    }
                    other => other?,
                }
            }
        }
        Ok(())
    }
}

impl Transport for Sender {
    type Op = Op;
    type Reply = Reply;
    type Connection = Connection;

    async fn connect(&self) -> Result<Connection> {
        self.server.open().await
    }

    async fn send(&self, connection: &mut Connection, ops: &[Op]) -> Result<Vec<Result<Reply>>> {
        if connection.is_closed() {
            *connection = self.connect().await.map_err(dlock_core::Error::unsent)?;
        }
        let mut replies: Replies = ops.iter().map(|_| None).collect();
        let mut locks = Vec::with_capacity(ops.len());
        locks.extend(ops.iter().enumerate().filter_map(|(place, op)| match op {
            Op::Lock(op) => Some((place, op)),
            _ => None,
        }));
        let shard = |(_, op): &(usize, &LockOp)| self.server.shard(&op.key);
        locks.sort_by_key(shard);
        let shards: Vec<_> = locks.chunk_by(|a, b| shard(a) == shard(b)).collect();
        for ops in shards {
            self.send_or_split(connection, ops, &mut replies).await?;
        }
        let (keys, places): (Vec<_>, Vec<_>) = ops
            .iter()
            .zip(&mut replies)
            .filter_map(|(op, reply)| match op {
                Op::IsMarked(key) => Some((key, reply)),
                _ => None,
            })
            .unzip();
        if !keys.is_empty() {
            places
                .into_iter()
                .zip(marked(connection, &keys).await?)
                .for_each(|(place, reply)| *place = Some(reply));
        }
        for (op, reply) in ops.iter().zip(&mut replies) {
            if let Op::Scan { pattern, cursor } = op {
                let page = self.server.scan(connection, pattern, cursor.as_deref()).await;
                *reply = Some(page.map(|(next, keys)| Reply::Keys { next, keys }));
            }
        }
        let replies: Vec<_> =
            replies.into_iter().map(|reply| reply.unwrap_or_else(|| Err(garbled()))).collect();
        // The address may lead to the new primary when it is dialled again.
        let mut errors = replies.iter().filter_map(|reply| reply.as_ref().err());
        match errors.find(|error| error.to_string().contains("READONLY")) {
            Some(demoted) => Err(demoted.clone()),
            None => Ok(replies),
        }
    }
}

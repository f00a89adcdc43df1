//! Writes the two scripts' arguments and reads their replies. Each script describes both.

use crate::errors::{from_client, from_server, garbled};
use crate::layout::Helper;
use crate::op::{Action, LockOp, Reply};
use crate::server::Connection;
use dlock_core::backend::{Recheck, Ticket};
use dlock_core::{Holder, LockInfo, Mode, Result, TicketInfo, Token};
use redis::{Cmd, FromRedisValue, Value};
use std::sync::LazyLock;
use std::time::Duration;

struct Script {
    body: String,
    hash: String,
}

static LONE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lua/lone.lua")));
static QUEUE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lua/queue.lua")));

impl Script {
    fn new(source: &str) -> Self {
        let common = include_str!("lua/common.lua");
        let body = format!("local common = (function()\n{common}end)()\n{source}");
        Self { hash: redis::Script::new(&body).get_hash().to_owned(), body }
    }

    /// Calls the script by its hash, or sends its body if the server has forgotten it.
    async fn run<T: FromRedisValue>(
        &self,
        connection: &mut Connection,
        arguments: usize,
        write: impl Fn(&mut Cmd),
    ) -> Result<T> {
        let command = |verb: &str, script: &str| {
            let mut command = Cmd::with_capacity(arguments + 12, arguments * 48 + 192);
            write(command.arg(verb).arg(script));
            command
        };
        let mut reply = connection.send(&command("EVALSHA", &self.hash)).await;
        if reply.as_ref().is_err_and(|error| error.code() == Some("NOSCRIPT")) {
            reply = connection.send(&command("EVAL", &self.body)).await;
        }
        reply.map_err(from_client)
    }
}

/// What lone.lua can do for a ticket, in the order that it takes them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Step {
    Remove,
    Renew,
    Enter,
}

impl Step {
    pub fn of(op: &LockOp) -> Option<(Self, &Ticket)> {
        let found = match &op.action {
            Action::Remove(ticket) => (Self::Remove, ticket),
            Action::Renew(ticket) => (Self::Renew, ticket),
            Action::Enter(ticket) | Action::Try(ticket) => (Self::Enter, ticket),
            _ => return None,
        };
        Some(found).filter(|(_, ticket)| ticket.mode() == Mode::Exclusive)
    }
}

/// An operation for lone.lua, and its place in the batch.
pub(crate) struct Lone<'a> {
    pub place: usize,
    pub op: &'a LockOp,
    pub step: Step,
    pub ticket: &'a Ticket,
}

/// What every call of a script starts with.
pub(crate) struct Caller<'a> {
    pub counter: Vec<u8>,
    pub client: &'a str,
}

impl Caller<'_> {
    /// Runs lone.lua on operations sorted by step. Those that it left have no reply.
    pub async fn lone(
        &self,
        connection: &mut Connection,
        ops: &[Lone<'_>],
    ) -> Result<Vec<Option<Reply>>> {
        let removals = ops.partition_point(|op| op.step < Step::Renew);
        let held = ops.partition_point(|op| op.step < Step::Enter);
        let (entries, keys) = (ops.len() - held, 1 + 2 * ops.len() - held);
        let write = |command: &mut Cmd| {
            let mut bytes = Vec::with_capacity(ops.len() * 43 + 64);
            command.arg(keys).arg(&self.counter[..]);
            for lone in ops {
                command.arg(&lone.op.key.text);
            }
            for lone in &ops[held..] {
                lone.op.key.helper(Helper::Queue, &mut bytes);
                command.arg(&bytes[..]);
            }
            bytes.clear();
            for lone in ops {
                bytes.extend_from_slice(b"dlock:only ");
                bytes.extend_from_slice(&lone.ticket.id().encode());
            }
            command.arg(self.client).arg(removals).arg(held - removals).arg(entries);
            command.arg(&bytes[..]);
            let mut last = removals;
            for run in ops[removals..].chunk_by(|a, b| terms(a.ticket) == terms(b.ticket)) {
                last += run.len();
                let (lease, holder) = terms(run[0].ticket);
                command.arg(last).arg(millis(lease)).arg(holder);
            }
        };
        let reply: Vec<u64> = LONE.run(connection, keys, write).await?;
        let (&order, left) = reply.split_first().ok_or_else(garbled)?;
        let mut left = left.iter().peekable();
        let replies = (1..).zip(ops).map(|(number, lone)| {
            left.next_if_eq(&&number).is_none().then_some(match lone.step {
                Step::Remove => Reply::Verdict(true),
                Step::Renew => Reply::Renewed,
                Step::Enter => Reply::Granted { order },
            })
        });
        Ok(replies.collect())
    }

    /// Runs queue.lua. With each reply comes whether its key is too crowded for lone.lua.
    pub async fn queue(
        &self,
        connection: &mut Connection,
        ops: &[&LockOp],
    ) -> Result<Vec<(bool, Result<Reply>)>> {
        let write = |command: &mut Cmd| {
            let mut name = Vec::new();
            command.arg(1 + ops.len() * (1 + Helper::ALL.len())).arg(&self.counter[..]);
            for op in ops {
                command.arg(&op.key.text);
                for helper in Helper::ALL {
                    op.key.helper(helper, &mut name);
                    command.arg(&name[..]);
                }
            }
            command.arg(self.client);
            ops.iter().for_each(|op| write_action(command, &op.action));
        };
        let replies: Vec<Value> = QUEUE.run(connection, ops.len() * 11, write).await?;
        if replies.len() != ops.len() {
            return Err(garbled());
        }
        let read = |reply| {
            let (crowded, kind, detail, holder): (_, String, _, Option<Vec<u8>>) = parse(reply)?;
            Ok((crowded, read_answer(&kind, detail, holder.as_deref().map(read_holder))))
        };
        replies.into_iter().map(read).collect()
    }
}

fn terms(ticket: &Ticket) -> (Duration, &str) {
    (ticket.lease(), ticket.holder().as_stored())
}

/// Rounded up, so that the server keeps a ticket or mark for no less than was asked.
fn millis(span: Duration) -> u64 {
    span.as_nanos().div_ceil(1_000_000) as u64
}

fn write_action(command: &mut Cmd, action: &Action) {
    let (name, ticket, span) = match action {
        Action::Enter(ticket) => ("enter", ticket, ticket.lease()),
        Action::Try(ticket) => ("try", ticket, ticket.lease()),
        Action::Renew(ticket) | Action::Check(ticket) => ("renew", ticket, ticket.lease()),
        Action::Remove(ticket) => ("remove", ticket, Duration::ZERO),
        Action::Mark { ticket, keep, remove: false } => ("mark", ticket, *keep),
        Action::Mark { ticket, keep, remove: true } => ("finish", ticket, *keep),
        Action::IsMarked => return write_ticketless(command, "marked", 0),
        Action::Force { order } => return write_ticketless(command, "force", *order),
        Action::Inspect => return write_ticketless(command, "inspect", 0),
    };
    command.arg(name).arg(&ticket.id().encode()[..]).arg(millis(span));
    match ticket.mode() {
        Mode::Exclusive => command.arg("x"),
        Mode::Shared => command.arg("s"),
        Mode::Permit(count) => command.arg(count),
    };
    command.arg(ticket.holder().as_stored());
}

fn write_ticketless(command: &mut Cmd, name: &str, subject: u64) {
    command.arg(name).arg(subject).arg(0).arg("").arg("");
}

fn parse<T: FromRedisValue>(value: Value) -> Result<T> {
    T::from_redis_value(value).map_err(|error| garbled().with_source(error))
}

fn read_holder(stored: &[u8]) -> Holder {
    Holder::from_stored(&String::from_utf8_lossy(stored))
}

/// The script gives a negative number for a time that it does not know.
fn read_span(millis: i64) -> Option<Duration> {
    millis.try_into().ok().map(Duration::from_millis)
}

fn read_answer(kind: &str, detail: Value, holder: Option<Holder>) -> Result<Reply> {
    Ok(match kind {
        "granted" => Reply::Granted { order: parse(detail)? },
        "queued" => {
            let recheck = read_span(parse(detail)?).map_or(Recheck::Poll, Recheck::Expiry);
            Reply::Queued { holder, recheck }
        }
        "absent" => Reply::Absent { holder },
        "yes" | "no" => Reply::Verdict(kind == "yes"),
        "tickets" => Reply::Tickets(Box::new(read_tickets(parse(detail)?)?)),
        "error" => return Err(from_server(&parse::<String>(detail)?)),
        _ => return Err(garbled()),
    })
}

fn read_tickets(rows: Vec<Value>) -> Result<LockInfo> {
    let mut info = LockInfo::default();
    for row in rows {
        let (holder, mode, order, age, left): (Vec<u8>, String, i64, _, _) = parse(row)?;
        let mode = match &mode[..] {
            "x" => Mode::Exclusive,
            "s" => Mode::Shared,
            count => Mode::Permit(count.parse().map_err(|_| garbled())?),
        };
        let token =
            u64::try_from(order).ok().filter(|&order| order > 0).and_then(Token::from_order);
        let (holder, age, lease_left) = (read_holder(&holder), read_span(age), read_span(left));
        let list = if order == 0 { &mut info.waiters } else { &mut info.holders };
        list.push(TicketInfo { holder, mode, token, age, lease_left });
    }
    info.holders.sort_by_key(|ticket| ticket.token);
    Ok(info)
}

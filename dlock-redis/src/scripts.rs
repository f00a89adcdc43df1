//! Writes the scripts' arguments and reads their replies. Each script describes both.

use crate::connection::{Connection, parse};
use crate::errors::{from_server, garbled};
use crate::layout::{Helper, LockKey};
use crate::op::{Action, LockOp, Reply};
use dlock_core::backend::{Recheck, Ticket};
use dlock_core::{Holder, LockInfo, Mode, Result, TicketInfo, Token};
use redis::{Cmd, Value};
use std::sync::LazyLock;
use std::time::Duration;

struct Script {
    body: &'static str,
    hash: String,
}

macro_rules! script {
    ($($file:literal),+) => {
        LazyLock::new(|| {
            let body = concat!($(include_str!($file)),+);
            Script { body, hash: redis::Script::new(body).get_hash().to_owned() }
        })
    };
}

static ENTER: LazyLock<Script> = script!("lua/common.lua", "lua/enter.lua");
static HELD: LazyLock<Script> = script!("lua/held.lua");
static FINISH: LazyLock<Script> = script!("lua/finish.lua");
static QUEUE: LazyLock<Script> = script!("lua/common.lua", "lua/queue.lua");

#[derive(Clone, Copy)]
enum By {
    Hash,
    Body,
}

impl Script {
    /// Starts a call with this many keys.
    fn call(&self, by: By, keys: usize) -> Cmd {
        let (verb, script) = match by {
            By::Hash => ("EVALSHA", &*self.hash),
            By::Body => ("EVAL", self.body),
        };
        let mut command = Cmd::with_capacity(keys * 2 + 8, keys * 72 + 160);
        command.arg(verb).arg(script).arg(keys);
        command
    }
}

/// Makes the calls together, and repeats any whose script the server has forgotten.
async fn run<T>(
    connection: &mut Connection,
    calls: &[T],
    write: impl Fn(&T, By) -> Cmd,
) -> Result<Vec<Value>> {
    let commands: Vec<_> = calls.iter().map(|call| write(call, By::Hash)).collect();
    let mut replies = connection.exchange(&commands).await?;
    for (call, reply) in calls.iter().zip(&mut replies) {
        if matches!(reply, Value::ServerError(error) if error.code() == "NOSCRIPT") {
            *reply =
                connection.exchange(&[write(call, By::Body)]).await?.pop().ok_or_else(garbled)?;
        }
    }
    Ok(replies)
}

/// What can be done for an exclusive ticket that has its key to itself, without queue.lua.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Step {
    Remove,
    /// Mark for this long, and remove.
    Finish(Duration),
    Renew,
    Enter,
}

impl Step {
    pub fn of(op: &LockOp) -> Option<(Self, &Ticket)> {
        let found = match &op.action {
            Action::Remove(ticket) => (Self::Remove, ticket),
            Action::Mark { ticket, keep, remove: true } => (Self::Finish(*keep), ticket),
            Action::Renew(ticket) => (Self::Renew, ticket),
            Action::Enter(ticket) | Action::Try(ticket) => (Self::Enter, ticket),
            _ => return None,
        };
        Some(found).filter(|(_, ticket)| ticket.mode() == Mode::Exclusive)
    }
}

/// An operation that has a [`Step`], and its place in the batch.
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
    /// Runs the short scripts, and answers for each operation that they did not leave.
    /// Neighbours that ask for the same thing share a call.
    pub async fn lone(
        &self,
        connection: &mut Connection,
        ops: &[Lone<'_>],
        mut answer: impl FnMut(usize, Reply),
    ) -> Result<()> {
        let alike = |a: &Lone<'_>, b: &Lone<'_>| {
            a.step == b.step
                && (a.step == Step::Remove || a.ticket.lease() == b.ticket.lease())
                && (a.step != Step::Enter || a.ticket.holder() == b.ticket.holder())
        };
        let calls: Vec<_> = ops.chunk_by(alike).collect();
        let replies = run(connection, &calls, |ops, by| self.write_lone(ops, by)).await?;
        for (ops, reply) in calls.into_iter().zip(replies) {
            let (order, left) = match reply {
                // queue.lua will meet the same failure, and knows whose it is.
                Value::ServerError(_) => continue,
                Value::Array(_) => {
                    let numbers: Vec<u64> = parse(reply)?;
                    let (&order, left) = numbers.split_first().ok_or_else(garbled)?;
                    (order, left.to_vec())
                }
                order => (parse(order)?, Vec::new()),
            };
            for (_, lone) in (1..).zip(ops).filter(|(n, _)| left.binary_search(n).is_err()) {
                let reply = match lone.step {
                    Step::Remove | Step::Finish(_) => Reply::Verdict(true),
                    Step::Renew => Reply::Renewed,
                    Step::Enter => Reply::Granted { order },
                };
                answer(lone.place, reply);
            }
        }
        Ok(())
    }

    fn write_lone(&self, ops: &[Lone<'_>], by: By) -> Cmd {
        let Lone { step, ticket, .. } = ops[0];
        let (script, helper, span) = match step {
            Step::Remove => (&HELD, None, None),
            Step::Finish(keep) => (&FINISH, Some(Helper::Mark), Some(keep)),
            Step::Renew => (&HELD, None, Some(ticket.lease())),
            Step::Enter => (&ENTER, Some(Helper::Queue), Some(ticket.lease())),
        };
        let counter = (step == Step::Enter).then_some(&self.counter[..]);
        let keys = counter.iter().len() + ops.len() * (1 + helper.iter().len());
        let mut command = script.call(by, keys);
        command.arg(counter);
        let mut bytes = Vec::with_capacity(64);
        for lone in ops {
            command.arg(&lone.op.key.text);
        }
        for (lone, helper) in ops.iter().filter_map(|lone| Some((lone, helper?))) {
            lone.op.key.helper(helper, &mut bytes);
            command.arg(&bytes[..]);
        }
        for lone in ops {
            bytes.clear();
            bytes.extend_from_slice(b"dlock:only ");
            bytes.extend_from_slice(&lone.ticket.id().encode());
            command.arg(&bytes[..]);
        }
        command.arg(span.map(millis));
        if step == Step::Enter {
            command.arg(self.client).arg(ticket.holder().as_stored());
        }
        command
    }

    /// Runs queue.lua. With each reply comes whether its key is too crowded for the others.
    pub async fn queue(
        &self,
        connection: &mut Connection,
        ops: &[&LockOp],
    ) -> Result<Vec<(bool, Result<Reply>)>> {
        let write = |ops: &&[&LockOp], by| {
            let mut name = Vec::new();
            let mut command = QUEUE.call(by, 1 + ops.len() * (1 + Helper::ALL.len()));
            command.arg(&self.counter[..]);
            for op in *ops {
                command.arg(&op.key.text);
                for helper in Helper::ALL {
                    op.key.helper(helper, &mut name);
                    command.arg(&name[..]);
                }
            }
            command.arg(self.client);
            ops.iter().for_each(|op| write_action(&mut command, &op.action));
            command
        };
        let reply = run(connection, &[ops], write).await?.pop().ok_or_else(garbled)?;
        let replies: Vec<Value> = parse(reply)?;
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

/// Says whether each key is marked, which takes no script.
pub(crate) async fn marked(
    connection: &mut Connection,
    keys: &[&LockKey],
) -> Result<Vec<Result<Reply>>> {
    let mut name = Vec::new();
    let exists = |key: &&LockKey| {
        key.helper(Helper::Mark, &mut name);
        let mut command = redis::cmd("EXISTS");
        command.arg(&name[..]);
        command
    };
    let replies = connection.exchange(&keys.iter().map(exists).collect::<Vec<_>>()).await?;
    Ok(replies.into_iter().map(|reply| parse(reply).map(Reply::Verdict)).collect())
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

//! Writes the scripts' arguments and reads their replies. Each script describes both.

use crate::connection::{Connection, parse};
use crate::errors::{from_server, garbled};
use crate::layout::Helper;
use crate::op::{Action, Op, Reply, Way};
use crate::server::Client;
use crate::transport::Placed;
use dlock_core::backend::{Recheck, Ticket};
use dlock_core::{Holder, LockInfo, Mode, Result, TicketInfo, Token};
use redis::{Cmd, Value};
use std::sync::LazyLock;
use std::time::Duration;

/// How many keys one `SCAN` looks at.
const SCAN_COUNT: usize = 1000;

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

/// What can be done for a ticket that has its key to itself, without queue.lua.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Step {
    Remove,
    /// Mark for this long, and remove.
    Finish(Duration),
    Renew,
    Enter,
}

impl Step {
    pub fn of(op: &Op) -> Option<Self> {
        Self::with_ticket(op).map(|(step, _)| step)
    }

    fn with_ticket(op: &Op) -> Option<(Self, &Ticket)> {
        Some(match &op.action {
            Action::Remove(ticket) => (Self::Remove, ticket),
            Action::Mark { ticket, keep, remove: true } => (Self::Finish(*keep), ticket),
            Action::Renew(ticket) => (Self::Renew, ticket),
            Action::Enter(ticket) | Action::Try(ticket) => (Self::Enter, ticket),
            _ => return None,
        })
    }

    fn script(self) -> &'static Script {
        match self {
            Self::Remove | Self::Renew => &HELD,
            Self::Finish(_) => &FINISH,
            Self::Enter => &ENTER,
        }
    }

    /// Whether two operations can share a call of a short script.
    pub fn alike(a: &Op, b: &Op) -> bool {
        Self::with_ticket(a).zip(Self::with_ticket(b)).is_some_and(|((step, a), (other, b))| {
            step == other
                && (step == Self::Remove || a.lease() == b.lease())
                && (step != Self::Enter || (a.mode(), a.holder()) == (b.mode(), b.holder()))
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Form {
    /// A short script, for operations that are [alike](Step::alike).
    Lone(Step),
    Queue,
    /// One operation that takes no script.
    Plain,
}

/// One command, for one or more operations of one shard.
pub(crate) struct Call<'a> {
    pub ops: &'a [Placed<'a>],
    pub form: Form,
    pub shard: u16,
}

impl Call<'_> {
    /// Makes the calls together, and repeats those whose script the server has forgotten.
    pub async fn run(
        calls: &[Self],
        client: &Client,
        connection: &mut Connection,
    ) -> Result<Vec<Value>> {
        let first = calls.iter().map(|call| (call, By::Hash)).collect();
        let mut replies = Self::exchange(first, client, connection).await?;
        let forgotten =
            |reply: &Value| matches!(reply, Value::ServerError(it) if it.code() == "NOSCRIPT");
        // A body that is redirected is not loaded, so this may take more than one more round.
        for _ in calls {
            if !replies.iter().any(forgotten) {
                break;
            }
            let (mut sent, mut again, mut places) = (Vec::new(), Vec::new(), Vec::new());
            for (call, reply) in calls.iter().zip(&mut replies).filter(|(_, it)| forgotten(it)) {
                // A script's body is sent once, however many slots call it.
                let script = call.script().map(|script| &script.hash);
                again.push((call, if sent.contains(&script) { By::Hash } else { By::Body }));
                sent.push(script);
                places.push(reply);
            }
            let answers = Self::exchange(again, client, connection).await?;
            places.into_iter().zip(answers).for_each(|(place, answer)| *place = answer);
        }
        Ok(replies)
    }

    async fn exchange(
        calls: Vec<(&Self, By)>,
        client: &Client,
        connection: &mut Connection,
    ) -> Result<Vec<Value>> {
        let asks = |call: &Self| call.ops[0].1.way == Way::Asking;
        let mut commands = Vec::with_capacity(calls.len());
        for &(call, by) in &calls {
            commands.extend(asks(call).then(|| redis::cmd("ASKING")));
            commands.push(match call.form {
                Form::Lone(step) => call.write_lone(step, client, by),
                Form::Queue => call.write_queue(client, by),
                Form::Plain => write_plain(call.ops[0].1),
            });
        }
        let mut replies = connection.exchange(&commands).await?.into_iter();
        Ok(calls.iter().filter_map(|(call, _)| replies.nth(asks(call).into())).collect())
    }

    fn script(&self) -> Option<&'static Script> {
        match self.form {
            Form::Lone(step) => Some(step.script()),
            Form::Queue => Some(&QUEUE),
            Form::Plain => None,
        }
    }

    /// Answers each operation that the call did not leave for queue.lua. That script also says
    /// whether the key is too crowded for the others.
    pub fn read(
        &self,
        reply: Value,
        mut answer: impl FnMut(Placed<'_>, Option<bool>, Result<Reply>),
    ) -> Result<()> {
        match self.form {
            Form::Lone(step) => {
                let (order, left) = match reply {
                    Value::Array(_) => {
                        let numbers: Vec<u64> = parse(reply)?;
                        let (&order, left) = numbers.split_first().ok_or_else(garbled)?;
                        (order, left.to_vec())
                    }
                    order => (parse(order)?, Vec::new()),
                };
                for (_, &op) in (1..).zip(self.ops).filter(|(n, _)| left.binary_search(n).is_err())
                {
                    let reply = match step {
                        Step::Remove | Step::Finish(_) => Reply::Verdict(true),
                        Step::Renew => Reply::Renewed,
                        Step::Enter => Reply::Granted { order },
                    };
                    answer(op, None, Ok(reply));
                }
            }
            Form::Queue => {
                let replies: Vec<Value> = parse(reply)?;
                if replies.len() != self.ops.len() {
                    return Err(garbled());
                }
                for (&op, reply) in self.ops.iter().zip(replies) {
                    let (crowded, kind, detail, holder): (_, String, _, Option<Vec<u8>>) =
                        parse(reply)?;
                    let holder = holder.as_deref().map(read_holder);
                    answer(op, Some(crowded), read_answer(&kind, detail, holder));
                }
            }
            Form::Plain => {
                let reply = match self.ops[0].1.action {
                    Action::IsMarked => parse(reply).map(Reply::Verdict),
                    _ => parse(reply).map(|(next, keys)| Reply::Keys { next, keys }),
                };
                answer(self.ops[0], None, reply);
            }
        }
        Ok(())
    }

    fn write_lone(&self, step: Step, client: &Client, by: By) -> Cmd {
        let tickets = || self.ops.iter().filter_map(|(_, op)| Some(Step::with_ticket(op)?.1));
        let first = tickets().next();
        let (helper, span) = match step {
            Step::Remove => (None, None),
            Step::Finish(keep) => (Some(Helper::Mark), Some(keep)),
            Step::Renew => (None, first.map(Ticket::lease)),
            Step::Enter => (Some(Helper::Queue), first.map(Ticket::lease)),
        };
        let keys = usize::from(step == Step::Enter) + self.ops.len() * (1 + helper.iter().len());
        let (mut command, mut bytes) = (step.script().call(by, keys), Vec::with_capacity(64));
        if step == Step::Enter {
            client.layout.counter(self.shard, &mut bytes);
            command.arg(&bytes[..]);
        }
        for (_, op) in self.ops {
            command.arg(&op.key.text);
        }
        for (op, helper) in self.ops.iter().filter_map(|(_, op)| Some((op, helper?))) {
            op.key.helper(helper, &mut bytes);
            command.arg(&bytes[..]);
        }
        for ticket in tickets() {
            bytes.clear();
            bytes.extend_from_slice(b"dlock:only ");
            bytes.extend_from_slice(&ticket.id().encode());
            command.arg(&bytes[..]);
        }
        command.arg(span.map(millis));
        if let (Step::Enter, Some(ticket)) = (step, first) {
            write_mode_and_holder(command.arg(client.inbox.client()), ticket);
        }
        command
    }

    fn write_queue(&self, client: &Client, by: By) -> Cmd {
        let mut name = Vec::with_capacity(64);
        client.layout.counter(self.shard, &mut name);
        let mut command = QUEUE.call(by, 1 + self.ops.len() * (1 + Helper::ALL.len()));
        command.arg(&name[..]);
        for (_, op) in self.ops {
            command.arg(&op.key.text);
            for helper in Helper::ALL {
                op.key.helper(helper, &mut name);
                command.arg(&name[..]);
            }
        }
        command.arg(client.inbox.client());
        self.ops.iter().for_each(|(_, op)| write_action(&mut command, &op.action));
        command
    }
}

fn write_plain(op: &Op) -> Cmd {
    let mut command = Cmd::new();
    if let Action::Scan { cursor } = op.action {
        command.arg("SCAN").arg(cursor).arg("MATCH").arg(&op.key.text).arg("COUNT").arg(SCAN_COUNT);
    } else {
        let mut name = Vec::new();
        op.key.helper(Helper::Mark, &mut name);
        command.arg("EXISTS").arg(&name[..]);
    }
    command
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
        // The plain ones never come to this script.
        Action::Inspect | Action::IsMarked | Action::Scan { .. } => {
            return write_ticketless(command, "inspect", 0);
        }
    };
    command.arg(name).arg(&ticket.id().encode()[..]).arg(millis(span));
    write_mode_and_holder(command, ticket);
}

fn write_mode_and_holder(command: &mut Cmd, ticket: &Ticket) {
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

//! `dlock run`.

mod job;
mod signals;
mod terminal;
pub mod watchdog;

use crate::args::Run;
use crate::exit::{self, Exit};
use dlock::{ErrorKind, Held, Locker, OnLost, Request};
use job::Job;
use rustix::process::Signal;
use signals::{Event, Signals};
use std::io::IsTerminal;
use std::time::{Duration, Instant};
use tokio::time::sleep;

/// How long a wait lasts before a terminal is told who holds the lock.
const LONG_WAIT: Duration = Duration::from_secs(1);
const GROUP_POLL: Duration = Duration::from_millis(10);
const LONGEST_GRACE: Duration = Duration::from_secs(10);

pub async fn run(locks: &Locker, options: Run) -> Result<(), Exit> {
    let mut signals = Signals::listen()?;
    let request = request(locks, &options);
    let acquire = async {
        match options.once {
            Some(keep) => request.unless_done(keep).await,
            None => request.await.map(Some),
        }
    };
    let guard = tokio::select! {
        biased;
        signal = signals.termination() => return Err(Exit::signalled(signal.as_raw())),
        guard = acquire => guard,
        never = explain_wait(locks, &options.key) => match never {},
    };
    match guard {
        Ok(Some(guard)) => guard.run(|held| supervise(held, &options, &mut signals)).await,
        Ok(None) => {
            exit::say(format!("lock {:?}: already done", options.key));
            Ok(())
        }
        // Like flock, it keeps cron's mail free of the usual outcome.
        Err(error) if error.kind() == ErrorKind::Busy => {
            let message = std::io::stderr().is_terminal().then(|| error.to_string());
            Err(Exit { status: options.conflict_exit_code, message })
        }
        Err(error) => Err(error.into()),
    }
}

fn request(locks: &Locker, options: &Run) -> Request {
    fn with<T>(request: Request, value: Option<T>, set: fn(Request, T) -> Request) -> Request {
        value.into_iter().fold(request, set)
    }
    let request = locks.lock(&options.key).wait_forever().on_lost(OnLost::Finish);
    let request = if options.shared { request.shared() } else { request };
    let request =
        with(request, options.nonblock.then_some(Duration::ZERO).or(options.wait), Request::wait);
    let request = with(request, options.permits, Request::permits);
    let request = with(request, options.lease, Request::lease);
    let request = with(request, options.max_hold, Request::max_hold);
    with(request, options.label.as_ref(), Request::label)
}

async fn explain_wait(locks: &Locker, key: &str) -> std::convert::Infallible {
    if std::io::stderr().is_terminal() {
        sleep(LONG_WAIT).await;
        let holders = |lock: dlock::LockInfo| {
            lock.holders.iter().map(|ticket| ticket.holder.to_string()).collect::<Vec<_>>()
        };
        match locks.inspect(key).await.map(holders) {
            Ok(holders) if holders.is_empty() => {}
            Ok(holders) => {
                exit::say(format!("waiting for {key:?}, held by {}", holders.join(", ")))
            }
            Err(error) => exit::say(format!("waiting: {error}")),
        }
    }
    std::future::pending().await
}

/// Runs the command to its end. When the lock is about to be lost, its process group gets SIGTERM,
/// and SIGKILL when the guard's validity ends, which is before the lease does.
async fn supervise(held: Held, options: &Run, signals: &mut Signals) -> Result<(), Exit> {
    let grace = (held.lease() / 4)
        .min(LONGEST_GRACE)
        .min(options.max_hold.map_or(Duration::MAX, |span| span / 10));
    let (mut job, mut stopping, mut ended) = (Job::start(&options.command, &held)?, false, None);
    loop {
        let left = held.remaining();
        job.allow(left);
        // After an interruption the rest of the group gets the grace to end in, under the lock.
        let done = |(_, at): &(_, Instant)| {
            !job.interrupted || !job.has_members() || at.elapsed() >= grace
        };
        if left.is_zero() || ended.as_ref().is_some_and(done) {
            break;
        }
        if left <= grace && !std::mem::replace(&mut stopping, true) {
            job.signal(Signal::TERM);
        }
        let next_look = if ended.is_some() {
            GROUP_POLL
        } else if stopping {
            left
        } else {
            left - grace
        };
        tokio::select! {
            biased;
            () = held.lost() => break,
            event = signals.next() => match event {
                Event::Child => ended = ended.or(job.status(&held)?.map(|status| (status, Instant::now()))),
                Event::Signal(signal) => if held.is_held() { job.signal(signal) },
            },
            () = sleep(next_look.min(held.lease() / 10)) => {}
        }
    }
    match ended {
        Some((status, _)) if !stopping && held.is_held() => {
            job.leave_running();
            status
        }
        _ => Err(Exit::new(
            exit::LOST,
            format!("lock {:?} was about to end, so the command was stopped", options.key),
        )),
    }
}

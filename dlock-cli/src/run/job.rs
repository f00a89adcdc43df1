//! The command, which leads a process group of its own.

use super::signals::{ENDING, suspend};
use super::terminal::Terminal;
use super::watchdog::Watchdog;
use crate::exit::{self, Exit};
use dlock::Held;
use rustix::process::{
    Pid, Signal, WaitOptions, kill_current_process_group, kill_process_group,
    test_kill_process_group, waitpid,
};
use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

/// Dropping it kills the whole group, unless it was [left running](Self::leave_running).
pub struct Job {
    group: Pid,
    reaped: bool,
    /// The group was told to end, so its other members may still be cleaning up.
    pub interrupted: bool,
    watchdog: Watchdog,
    terminal: Terminal,
    kills_group: bool,
}

impl Job {
    pub fn start(words: &[OsString], held: &Held) -> Result<Self, Exit> {
        let (watchdog, terminal) = (Watchdog::start()?, Terminal::open());
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).process_group(0);
        command.env("DLOCK_KEY", held.key().as_str()).env("DLOCK_TOKEN", held.token().to_string());
        held.check()?;
        let child = command.spawn().map_err(|error| {
            let missing = error.kind() == io::ErrorKind::NotFound;
            Exit::new(
                if missing { exit::NOT_FOUND } else { exit::NOT_RUNNABLE },
                format!("{:?}: {error}", words[0]),
            )
        });
        let group = Pid::from_child(&child?);
        let mut job = Self {
            group,
            reaped: false,
            interrupted: false,
            watchdog,
            terminal,
            kills_group: true,
        };
        job.allow(held.remaining());
        job.offer_terminal();
        Ok(job)
    }

    /// Lets the group live for this long, should this process stop.
    pub fn allow(&mut self, span: Duration) {
        self.watchdog.allow(self.group, span);
    }

    pub fn signal(&mut self, signal: Signal) {
        let _ = kill_process_group(self.group, signal);
        if ENDING.contains(&signal) {
            self.interrupted = true;
            // A stopped process would never act on it.
            self.signal(Signal::CONT);
        }
    }

    pub fn has_members(&self) -> bool {
        test_kill_process_group(self.group).is_ok()
    }

    /// The command's outcome, if it has just ended. If it has been suspended, this follows it as a
    /// shell's job would, and goes on only if the lock is still held.
    pub fn status(&mut self, held: &Held) -> io::Result<Option<Result<(), Exit>>> {
        if self.reaped {
            return Ok(None);
        }
        let Some((_, status)) =
            waitpid(Some(self.group), WaitOptions::NOHANG | WaitOptions::UNTRACED)?
        else {
            return Ok(None);
        };
        if let Some(signal) = status.stopping_signal() {
            self.follow_stop(signal, held);
            return Ok(None);
        }
        self.reaped = true;
        self.interrupted |= status.signaled();
        Ok(Some(match (status.exit_status(), status.terminating_signal()) {
            (_, Some(signal)) => Err(Exit::signalled(signal)),
            (Some(0), _) => Ok(()),
            (code, _) => Err(Exit::quiet(code.map_or(exit::SYSTEM, |code| code as u8))),
        }))
    }

    /// Spares what the command has left in the background, unless it was interrupted.
    pub fn leave_running(mut self) {
        self.kills_group = self.interrupted;
    }

    fn follow_stop(&mut self, signal: i32, held: &Held) {
        // Whoever stopped the command by its pid will continue it, and only it.
        if signal == Signal::STOP.as_raw() || !self.terminal.exists() {
            return;
        }
        if signal == Signal::TSTP.as_raw() || !self.terminal.lend(self.group) {
            // A script that started this process missed the terminal's signal too.
            match self.terminal.take_back(self.group) {
                true => drop(kill_current_process_group(Signal::STOP)),
                false => suspend(),
            }
            self.offer_terminal();
        }
        if held.is_held() {
            self.signal(Signal::CONT);
        }
    }

    /// In a pipeline another program may need the terminal, so there it is lent only on demand.
    fn offer_terminal(&self) {
        if io::stdin().is_terminal() && io::stdout().is_terminal() {
            self.terminal.lend(self.group);
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.terminal.take_back(self.group);
        if self.kills_group {
            self.signal(Signal::KILL);
        }
        if !self.reaped {
            let _ = waitpid(Some(self.group), WaitOptions::empty());
        }
    }
}

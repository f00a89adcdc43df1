//! A second process, which kills the command's group if `dlock run` is killed or frozen.
//!
//! It has a group of its own and all signals blocked. Each line that it reads names the command's
//! group and a deadline.

use super::signals;
use rustix::process::{Pid, Signal, kill_process_group};
use rustix::time::{ClockId, clock_gettime};
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

/// The name that this program is started under to be the watchdog.
const NAME: &str = "dlock-watchdog";

pub struct Watchdog(Child);

impl Watchdog {
    pub fn start() -> io::Result<Self> {
        // On Linux this works even if the program was replaced during a long wait.
        let program = if cfg!(target_os = "linux") {
            "/proc/self/exe".into()
        } else {
            std::env::current_exe()?
        };
        let mut command = Command::new(program);
        command
            .arg0(NAME)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        signals::blocked(|| command.spawn()).map(Self)
    }

    /// Lets the group live for this long from now.
    pub fn allow(&mut self, group: Pid, span: Duration) {
        if let Some(pipe) = &mut self.0.stdin {
            let _ = pipe.write_all(
                format!("{} {}\n", group.as_raw_pid(), (now() + span).as_millis()).as_bytes(),
            );
        }
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Does not return, if this process was started as the watchdog.
pub fn serve_if_asked() {
    if std::env::args_os().next().is_none_or(|name| name != NAME) {
        return;
    }
    let (tell, orders) = mpsc::channel();
    std::thread::spawn(move || {
        io::stdin()
            .lines()
            .map_while(|line| parse(&line.ok()?))
            .try_for_each(|order| tell.send(order))
    });
    if let Ok((group, mut deadline)) = orders.recv() {
        while let Ok((_, later)) = orders.recv_timeout(deadline.saturating_sub(now())) {
            deadline = later;
        }
        let _ = kill_process_group(group, Signal::KILL);
    }
    std::process::exit(0);
}

fn parse(line: &str) -> Option<(Pid, Duration)> {
    let (group, millis) = line.split_once(' ')?;
    let group = group.parse().ok().filter(|group| *group > 1)?;
    Some((Pid::from_raw(group)?, Duration::from_millis(millis.parse().ok()?)))
}

/// A clock that both processes read alike.
fn now() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}

//! Lending the controlling terminal to the command's process group.

use super::signals;
use rustix::process::{Pid, getpgrp};
use rustix::termios::{tcgetpgrp, tcsetpgrp};
use std::fs::File;

pub struct Terminal(Option<File>);

impl Terminal {
    pub fn open() -> Self {
        Self(File::open("/dev/tty").ok())
    }

    /// Gives the terminal to the group, if it is ours to give, and says whether the group has it.
    pub fn lend(&self, group: Pid) -> bool {
        self.pass(getpgrp(), group) || self.pass(group, group)
    }

    /// Says whether the group had the terminal.
    pub fn take_back(&self, group: Pid) -> bool {
        self.pass(group, getpgrp())
    }

    pub fn exists(&self) -> bool {
        self.0.is_some()
    }

    fn pass(&self, from: Pid, to: Pid) -> bool {
        let Some(terminal) = &self.0 else { return false };
        // From the background this would otherwise raise SIGTTOU.
        tcgetpgrp(terminal) == Ok(from) && signals::blocked(|| Ok(tcsetpgrp(terminal, to)?)).is_ok()
    }
}

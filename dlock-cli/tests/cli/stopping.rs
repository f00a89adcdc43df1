use crate::{DLOCK, Running, SERVER, dlock, eventually, finish, run, tickets};
use dlock_conformance::Proxy;
use rustix::process::Signal;
use std::process::{Command, Stdio};

const ENDING: [Signal; 4] = [Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT];

/// Has a grandchild that ignores SIGTERM and appends to `$LOG`, for a minute at most.
const STUBBORN: &str = r#"
(trap '' TERM; echo ready; for _ in $(seq 3000); do echo old >>"$LOG"; sleep 0.02; done) &
trap 'echo asked >>"$LOG"' TERM; wait; wait"#;

/// Runs the stubborn script, lets `fault` strike, and gives the log and the holder, once a
/// successor has run.
fn succeed(key: &str, options: &str, fault: impl FnOnce(&Running)) -> (String, Running) {
    let log = tempfile::NamedTempFile::new().unwrap();
    let mut command = run(&format!("--lease 2 {options} {key}"), STUBBORN);
    command.env("LOG", log.path());
    let mut holder = Running::start(command);
    assert_eq!(holder.line(), "ready");
    let mut command = run(key, r#"echo new >>"$LOG"; sleep 0.2; echo new >>"$LOG""#);
    command.env("LOG", log.path());
    let mut successor = Running::start(command);
    fault(&holder);
    assert_eq!(successor.status(), Some(0));
    let log = std::fs::read_to_string(log.path()).unwrap();
    assert!(log.ends_with("new\nnew\n"), "the old command outlived its lock:\n{log}");
    (log, holder)
}

#[test]
fn a_silent_link_stops_the_whole_group_before_the_lease_ends() {
    let proxy = Proxy::start();
    let url = format!("--url redis://{}", proxy.route(SERVER.address()));
    let (log, mut holder) = succeed("silent", &url, |_| proxy.silence());
    assert!(log.contains("asked"), "there was no SIGTERM first");
    assert_eq!(holder.status(), Some(79));
}

#[test]
fn max_hold_stops_the_whole_group() {
    assert_eq!(succeed("bounded", "--max-hold 1", |_| ()).1.status(), Some(79));
}

#[test]
fn the_group_dies_with_a_killed_dlock() {
    assert_eq!(succeed("killed", "", |holder| holder.signal(Signal::KILL)).1.status(), None);
}

#[test]
fn the_group_does_not_outlive_the_lease_of_a_frozen_dlock() {
    let (_, mut holder) = succeed("frozen", "", |holder| holder.signal(Signal::STOP));
    holder.signal(Signal::CONT);
    assert_eq!(holder.status(), Some(79));
}

#[test]
fn a_forced_release_stops_the_command() {
    let (mut holder, token) = Running::holding("forced");
    assert_eq!(finish(dlock("release forced --token 256")).0, 1);
    assert_eq!(finish(dlock(&format!("release forced --token {token}"))).0, 0);
    assert_eq!(holder.status(), Some(79));
}

/// Starts with every signal at its default, whatever the test runner inherited.
fn heeding(command: Command) -> Running {
    let mut env = Command::new("env");
    env.args(["--default-signal", DLOCK]).args(command.get_args()).env("DLOCK_URL", SERVER.url());
    env.stdout(Stdio::piped()).current_dir(std::env::temp_dir());
    Running::start(env)
}

#[test]
fn a_signal_takes_a_waiter_out_of_the_queue() {
    let _holder = Running::holding("awaited");
    for signal in ENDING {
        let mut waiter = heeding(run("awaited", "true"));
        eventually("the waiter", || tickets("awaited") == [1, 1]);
        waiter.signal(signal);
        assert_eq!((waiter.status(), tickets("awaited")), (Some(128 + signal.as_raw()), [1, 0]));
    }
}

#[test]
fn a_signal_at_the_grant_leaves_nothing_held_or_running() {
    for (millis, signal) in (0..).zip([Signal::TERM, Signal::INT, Signal::HUP].repeat(3)) {
        let (mut holder, _) = Running::holding("granted");
        let mut waiter = heeding(dlock("run granted -- sleep 60"));
        eventually("the waiter", || tickets("granted") == [1, 1]);
        holder.0.stdin = None;
        std::thread::sleep(std::time::Duration::from_millis(millis));
        waiter.signal(signal);
        assert_eq!((waiter.status(), holder.status()), (Some(128 + signal.as_raw()), Some(0)));
        assert_eq!(tickets("granted"), [0, 0]);
    }
}

#[test]
fn a_signal_reaches_the_command_which_keeps_the_lock_until_it_ends() {
    let script = "trap 'echo heard' TERM INT HUP QUIT; echo ready; for _ in 1 2 3 4 5; do read -r _; done; exit 9";
    let mut holder = heeding(run("trapped", script));
    assert_eq!(holder.line(), "ready");
    for signal in ENDING {
        holder.signal(signal);
        assert_eq!((holder.line(), tickets("trapped")), ("heard".into(), [1, 0]));
    }
    assert_eq!((holder.end(), tickets("trapped")), (Some(9), [0, 0]));
}

#[test]
fn an_ignored_signal_stays_ignored() {
    let mut nohup = Command::new("env");
    nohup.args([
        "--ignore-signal=HUP",
        DLOCK,
        "run",
        "nohup",
        "--",
        "sh",
        "-c",
        "kill -HUP $$ $PPID",
    ]);
    nohup.env("DLOCK_URL", SERVER.url());
    assert_eq!(finish(nohup).0, 0);
}

#[test]
fn an_interrupted_commands_children_clean_up_under_the_lock() {
    let script =
        r#"sh -c 'trap "echo cleaning; read -r _; exit" TERM; echo ready; read -r _'; echo done"#;
    let mut holder = heeding(run("--lease 5m cleaning", script));
    assert_eq!(holder.line(), "ready");
    holder.signal(Signal::TERM);
    assert_eq!((holder.line(), tickets("cleaning")), ("cleaning".into(), [1, 0]));
    assert_eq!((holder.end(), tickets("cleaning")), (Some(143), [0, 0]));
}

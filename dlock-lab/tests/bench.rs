//! The benchmark's commands at a tiny size. They check what is reported, never how fast it was.

use std::process::{Command, Output};

const BRIEF: &str = "--length 50ms --rounds 1";

fn lab(arguments: &str) -> Output {
    Command::new(env!("CARGO_BIN_EXE_dlock-lab")).args(arguments.split(' ')).output().unwrap()
}

/// What a successful run printed.
struct Report(String);

impl Report {
    fn of(arguments: &str) -> Self {
        let output = lab(arguments);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Self(String::from_utf8(output.stdout).unwrap())
    }

    /// Tables and rows are named by their first cell.
    fn cell(&self, table: &str, row: &str, column: &str) -> &str {
        let lines = self.0.lines().map(|line| line.split('|').skip(1).map(str::trim));
        let lines = lines.map(Vec::from_iter).skip_while(|line| line.first() != Some(&table));
        let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let index = lines.first().and_then(|heads| heads.iter().position(|&head| head == column));
        let cell = lines.iter().find(|line| line[0] == row).zip(index).map(|(line, at)| line[at]);
        cell.unwrap_or_else(|| panic!("no {table}, {row}, {column} in:\n{}", self.0))
    }
}

#[test]
fn every_workload_runs_beside_a_peer_that_has_its_mode() {
    let directory = tempfile::tempdir().unwrap();
    let chart = directory.path().join("chart.svg");
    let report =
        Report::of(&format!("bench local --workload all {BRIEF} --chart {}", chart.display()));
    let plain =
        ["solo", "wide", "hot", "relay", "skewed", "slow", "pair"].map(|w| (w, "mutex map"));
    let modes = [("readers", "rwlock map"), ("permits", "semaphore map")];
    for (workload, peer) in plain.into_iter().chain(modes) {
        assert_eq!(report.cell(workload, "dlock", "overlaps"), "0");
        assert_eq!(report.cell(workload, peer, "overlaps"), "0");
    }
    assert_eq!(report.cell("wide", "dlock, blocking", "overlaps"), "0");
    assert!(std::fs::read_to_string(chart).unwrap().contains("log scale"));
}

#[test]
fn clients_in_their_own_processes_go_through_the_slow_link() {
    let conditions = "--processes --delay 2ms --prometheus";
    let report = Report::of(&format!("bench redis --workload pair {BRIEF} {conditions}"));
    assert!(report.0.contains("adds 2ms to a round trip"), "{}", report.0);
    for peer in ["dlock", "bare"] {
        assert_eq!(report.cell("pair", peer, "overlaps"), "0");
        assert!(report.cell("pair", peer, "requests/cycle").parse::<f64>().is_ok());
        // No answer can come sooner than the delay.
        assert!(!report.cell("pair", peer, "p99 wait").ends_with("µs"), "{}", report.0);
    }
}

#[test]
fn several_backends_give_one_summary_that_names_exclusive_peers() {
    let report = Report::of(&format!("bench redis-replica,local --workload readers {BRIEF}"));
    assert!(report.cell("server", "redis-replica", "fastest peer").ends_with("WAIT (exclusive)"));
    assert_eq!(report.cell("server", "local", "fastest peer"), "rwlock map");
}

#[test]
fn the_local_backend_is_refused_separate_processes() {
    let output = lab("bench local --processes");
    assert!(!output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("need a server"));
}

#[test]
fn scale_reports_each_figure_at_each_size() {
    let report = Report::of("scale local --times 0.01,0.1 --figure waiting,queue");
    assert_eq!(report.cell("waiting", "tickets on the server", "1000 tasks"), "1");
    assert_eq!(report.cell("queue", "tickets on the server", "100 tickets"), "100");
    assert_eq!(report.cell("queue", "tickets on the server", "growth"), "5.00x, 10.0x");
}

#[test]
fn scale_counts_the_locks_lost_while_they_are_held() {
    let report = Report::of("scale local --times 0.01 --figure held --lease 2s");
    assert_eq!(report.cell("held", "lost in three leases of 2s", "1000 locks"), "0");
}

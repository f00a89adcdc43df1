//! Prints medians and ratios as Markdown.

use super::workload::{Sample, Workload};
use super::{Args, Peer, Role};
use std::time::Duration;

/// One peer's samples, one for each round.
pub(super) struct Row<'a> {
    pub peer: &'a Peer,
    pub samples: Vec<Sample>,
}

impl<'a> Row<'a> {
    pub fn new(peer: &'a Peer) -> Self {
        Self { peer, samples: Vec::new() }
    }

    fn median(&self, figure: impl Fn(&Sample) -> f64) -> f64 {
        median(self.samples.iter().map(figure))
    }

    fn rate(&self) -> f64 {
        self.median(|sample| sample.rate)
    }
}

pub(super) fn heading(args: &Args) -> String {
    let Args { backend, rounds, length, .. } = args;
    format!("{backend:?}: median of {rounds} rounds of {length:?}; {}", machine())
}

/// Other work on the machine shows in the load.
pub(super) fn machine() -> String {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let load = std::fs::read_to_string("/proc/loadavg").unwrap_or_default();
    let load = load.split_whitespace().next().unwrap_or("unknown");
    let build = if cfg!(debug_assertions) { "; a DEBUG build, so use --release" } else { "" };
    format!("{cores} cores; load at start {load}{build}")
}

/// A value's name on the command line.
pub(super) fn name(value: &impl clap::ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

pub(super) fn ratio(ratio: f64) -> String {
    match ratio {
        _ if !ratio.is_finite() => "-".into(),
        10.0.. => format!("{ratio:.1}x"),
        _ => format!("{ratio:.2}x"),
    }
}

pub(super) fn table(workload: Workload, rows: &[Row<'_>]) -> String {
    let rivals: Vec<_> = rows.iter().filter(|row| row.peer.role == Role::Rival).collect();
    let mut heads = vec![workload.to_string(), "cycles/s".into()];
    heads.extend(rivals.iter().map(|rival| format!("vs {}", rival.peer.name)));
    heads.extend(["p50 wait", "p99 wait", "longest", "least share", "overlaps"].map(String::from));
    let cells = |row: &Row<'_>| {
        let mut cells = vec![row.peer.name.to_owned(), format!("{:.0}", row.rate())];
        cells.extend(rivals.iter().map(|rival| format!("{:.2}x", row.rate() / rival.rate())));
        cells.extend((0..3).map(|index| span(row.median(|sample| sample.waits[index]))));
        cells.push(format!("{:.0}%", 100.0 * row.median(|sample| sample.least_share)));
        cells.push(row.samples.iter().map(|sample| sample.overlaps).sum::<u64>().to_string());
        cells
    };
    markdown([heads].into_iter().chain(rows.iter().map(cells)).collect())
}

pub(super) fn median(figures: impl Iterator<Item = f64>) -> f64 {
    let mut figures: Vec<_> = figures.collect();
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

/// A table whose first line is its head.
pub(super) fn markdown(mut lines: Vec<Vec<String>>) -> String {
    let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max();
    let widths: Vec<_> = (0..lines[0].len()).filter_map(width).collect();
    lines.insert(1, widths.iter().map(|&width| "-".repeat(width)).collect());
    let print = |line: &Vec<String>| {
        let cells = line.iter().zip(&widths).map(|(cell, &width)| format!(" {cell:width$} |"));
        format!("|{}", cells.collect::<String>())
    };
    lines.iter().map(print).collect::<Vec<_>>().join("\n")
}

pub(super) fn span(seconds: f64) -> String {
    Duration::try_from_secs_f64(seconds).map_or_else(|_| "-".into(), |span| format!("{span:.1?}"))
}

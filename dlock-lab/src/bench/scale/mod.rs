//! Measures how dlock's time and memory grow with the work.
//!
//! Each size of each figure has a fresh client process and a fresh server. Costs are given for
//! each lock, task or grant, so a growth of 1x means that they grow no faster than the work.

mod one_client;
mod queue;

use super::child::{self, Child};
use super::site::{Access, Backend, Site};
use super::{Result, report};
use clap::ValueEnum;
use dlock::{Locker, key};
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// The command line of `scale`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The backend to measure. Its server is started and stopped for you.
    backend: Backend,
    /// Measure only these figures.
    #[arg(long, value_delimiter = ',', default_value = "held,waiting,queue")]
    figure: Vec<Figure>,
    /// The sizes, as multiples of the usual one. `queue` starts at a tenth of the first.
    #[arg(long, value_delimiter = ',', default_value = "1,10", value_parser = multiple)]
    times: Vec<f64>,
    /// The lease of the locks in `held`.
    #[arg(long, default_value = "30s", value_parser = humantime::parse_duration)]
    lease: Duration,
}

fn multiple(text: &str) -> Result<f64> {
    let times = text.parse()?;
    (0.001..=100.0).contains(&times).then_some(times).ok_or_else(|| "use 0.001 to 100".into())
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
enum Figure {
    /// One client holds 100,000 locks for three leases.
    Held,
    /// 10,000 tasks of one client wait on one key.
    Waiting,
    /// 1,000 clients' tickets stand in one key's queue.
    Queue,
}

impl Figure {
    /// The usual size, and what it counts.
    fn usual(self) -> (f64, &'static str) {
        match self {
            Self::Held => (100_000.0, "locks"),
            Self::Waiting => (10_000.0, "tasks"),
            Self::Queue => (1000.0, "tickets"),
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Job {
    figure: Figure,
    size: usize,
    lease: Duration,
    access: Access,
    server_pids: Vec<i32>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Unit {
    Count,
    Seconds,
    /// A share of one core.
    Core,
}

/// One cell of the table, with the name of its row.
#[derive(Serialize, Deserialize)]
struct Reading {
    name: String,
    value: f64,
    unit: Unit,
}

impl Unit {
    fn of(self, name: &str, value: f64) -> Reading {
        Reading { name: name.into(), value, unit: self }
    }

    fn show(self, value: f64) -> String {
        match self {
            Self::Count => format!("{value:.0}"),
            Self::Seconds => report::span(value),
            Self::Core => format!("{:.2}%", 100.0 * value),
        }
    }
}

/// Measures the figures, with progress on standard error and tables on standard output.
///
/// # Errors
/// If a size could not be measured. The others still are.
pub fn run(args: Args) -> Result<()> {
    let Args { backend, lease, .. } = args;
    println!("{backend}: {}", report::machine());
    let mut failures = Vec::new();
    for &figure in &args.figure {
        let (name, (usual, things)) = (report::name(&figure), figure.usual());
        let tenth =
            args.times.first().filter(|_| figure == Figure::Queue).map(|first| first / 10.0);
        let mut columns = Vec::new();
        for times in tenth.iter().chain(&args.times) {
            let size = ((usual * times).round() as usize).max(2);
            eprintln!("{name}: {size} {things}");
            let site = Site::start(backend, &|address| address);
            let (access, server_pids) = (site.access.clone(), site.pids.clone());
            let job = Job { figure, size, lease, access, server_pids };
            match Child::start("scale-client", &job)?.receive() {
                Ok(readings) => columns.push((format!("{size} {things}"), readings)),
                Err(_) => failures.push(format!("{name} with {size} {things}")),
            }
        }
        if !columns.is_empty() {
            println!("\n{}", table(name, &columns));
        }
    }
    if failures.is_empty() { Ok(()) } else { Err(format!("{} failed", failures.join(", ")).into()) }
}

/// The growth is from each size to the next.
fn table(name: String, columns: &[(String, Vec<Reading>)]) -> String {
    let sizes = columns.iter().map(|(size, _)| size.clone());
    let mut lines = vec![[name].into_iter().chain(sizes).chain(["growth".into()]).collect()];
    for (row, Reading { name, unit, .. }) in columns[0].1.iter().enumerate() {
        let values: Vec<_> = columns.iter().map(|(_, readings)| readings[row].value).collect();
        let growth = |pair: &[f64]| report::ratio(pair[1] / pair[0]);
        let mut cells = vec![name.clone()];
        cells.extend(values.iter().map(|&value| unit.show(value)));
        cells.push(values.windows(2).map(growth).collect::<Vec<_>>().join(", "));
        lines.push(cells);
    }
    report::markdown(lines)
}

/// Measures one size of one figure, as a child of [`run`].
///
/// # Errors
/// If a lock fails.
pub fn run_client() -> Result<()> {
    let job: Job = child::receive()?;
    let runtime = tokio::runtime::Runtime::new()?;
    let readings = runtime.block_on(async {
        let locks = job.access.locker().await?;
        warm_up(&locks).await?;
        match job.figure {
            Figure::Held => one_client::held(&job, locks).await,
            Figure::Waiting => one_client::waiting(&job, locks).await,
            Figure::Queue => queue::measure(&job, locks).await,
        }
    });
    child::send(&readings?)
}

/// Opens the connections, and has the server prepare or compile what it will run.
async fn warm_up(locks: &Locker) -> Result<()> {
    let task = async |task: u32| {
        for _ in 0..50 {
            locks.lock(key!("warm", task)).await?.release().await?;
        }
        Ok(())
    };
    try_join_all((0..16).map(task)).await.map(drop)
}

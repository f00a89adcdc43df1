//! Measures dlock beside other locks on the same server.
//!
//! A backend adds a `Backend` variant with its server, and one file that lists its peers.

pub mod scale;

mod chart;
mod child;
mod etcd;
mod features;
mod interfaces;
mod link;
mod local;
mod measure;
mod peer;
mod redis;
mod report;
mod sample;
mod section;
mod site;
mod sql;
mod summary;
mod usage;
mod workload;
mod zookeeper;

pub use measure::run_client;

use clap::ValueEnum;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use dlock::backend::async_trait;
use link::Link;
use peer::{Client, Peer, Role, key_name};
use report::Row;
use section::Section;
use site::{Backend, Site};
use std::path::PathBuf;
use std::time::Duration;
use workload::Workload;

/// Why a benchmark could not finish.
pub type Failure = Box<dyn std::error::Error + Send + Sync>;
type Result<T> = std::result::Result<T, Failure>;

/// The command line of `bench`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The backends to measure. Their servers are started and stopped for you. Several give one
    /// summary table; `all` leaves out Redis's cluster and replica.
    #[arg(required = true, value_delimiter = ',', value_parser = or_all::<Backend>())]
    backend: Vec<Choice<Backend>>,
    /// The workloads to run.
    #[arg(long, value_delimiter = ',', value_parser = or_all::<Workload>())]
    #[arg(default_value = "solo,wide,hot,relay")]
    workload: Vec<Choice<Workload>>,
    /// Time each feature beside a plain guard, instead of the workloads.
    #[arg(long, conflicts_with_all = ["workload", "processes", "chart"])]
    features: bool,
    /// How many rounds to take the median of.
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// How long each lock is measured for in a round.
    #[arg(long, default_value = "1s", value_parser = span_from(Duration::from_millis(10)))]
    length: Duration,
    /// Send every client through a proxy that adds this much to each round trip, and count the
    /// requests there. `0s` only counts.
    #[arg(long, value_parser = span_from(Duration::ZERO))]
    delay: Option<Duration>,
    /// Run each client in a process of its own.
    #[arg(long)]
    processes: bool,
    /// Install a Prometheus recorder in the clients.
    #[arg(long)]
    prometheus: bool,
    /// Draw dlock's ratios to the fastest peers in this file.
    #[arg(long, value_name = "FILE.svg")]
    chart: Option<PathBuf>,
}

/// One value, or `None` for all.
type Choice<T> = Option<T>;

fn or_all<T: ValueEnum + Send + Sync + 'static>() -> impl TypedValueParser<Value = Choice<T>> {
    let values = T::value_variants().iter().filter_map(T::to_possible_value);
    PossibleValuesParser::new(values.chain([PossibleValue::new("all")]))
        .map(|name| T::from_str(&name, false).ok())
}

fn chosen<T: Copy>(choices: &[Choice<T>], all: &[T]) -> Vec<T> {
    choices.iter().flat_map(|choice| choice.map_or_else(|| all.to_vec(), |one| vec![one])).collect()
}

fn span_from(least: Duration) -> impl Fn(&str) -> Result<Duration> + Clone {
    move |text| {
        let span = humantime::parse_duration(text)?;
        let allowed = (least..=Duration::from_secs(60)).contains(&span);
        allowed.then_some(span).ok_or_else(|| format!("use {least:?} to 60s").into())
    }
}

impl Args {
    /// What differs from the conditions that the targets are set for.
    fn conditions(&self, link: Option<&Link>) -> Vec<String> {
        let processes = self.processes.then(|| "a process for each client".into());
        let prometheus = self.prometheus.then(|| "a Prometheus recorder".into());
        let counting = usage::allocations().map(|_| "allocations counted, which costs time".into());
        [link.map(Link::to_string), processes, prometheus, counting].into_iter().flatten().collect()
    }

    /// The local backend has no server for a link or another process to reach.
    fn backends(&self) -> Result<Vec<Backend>> {
        use Backend::{Etcd, Local, Mysql, Postgres, Redis, Zk};
        let remote = self.processes || self.delay.is_some();
        if remote && self.backend.contains(&Some(Local)) {
            return Err("--processes and --delay need a server, and `local` has none".into());
        }
        let mut backends = chosen(&self.backend, &[Redis, Etcd, Zk, Postgres, Mysql, Local]);
        backends.retain(|&backend| !remote || backend != Local);
        Ok(backends)
    }
}

/// Runs the benchmark, with progress on standard error and tables on standard output.
///
/// # Errors
/// If a lock fails, or lets two holders overlap.
pub fn run(args: Args) -> Result<()> {
    let (backends, link) = (args.backends()?, args.delay.map(Link::start).transpose()?);
    let (link, in_full) = (link.as_ref(), backends.len() == 1);
    let conditions = args.conditions(link);
    let length = format!("median of {} rounds of {:?}", args.rounds, args.length);
    let heading = [vec![length, report::machine()], conditions.clone()].concat().join("; ");
    let names: Vec<_> = backends.iter().map(Backend::to_string).collect();
    println!("{}: {heading}", names.join(", "));
    if args.features && args.prometheus {
        measure::install_prometheus()?;
    }
    let (mut lines, mut overlaps) = (Vec::new(), 0);
    for backend in backends {
        let site = Site::start(backend, &|server| link.map_or(server, |link| link.route(server)));
        if args.features {
            println!("\n{}", features::table(&site.access, &args)?);
            continue;
        }
        for workload in chosen(&args.workload, Workload::value_variants()) {
            let rows = compare(&args, &site, link, workload, in_full)?;
            overlaps += rows.iter().map(Row::overlaps).sum::<u64>();
            lines.extend(summary::Line::new(backend, workload, &rows, conditions.is_empty()));
            let table = report::table(workload, &rows);
            if in_full { println!("\n{table}") } else { eprintln!("\n{table}\n") }
        }
    }
    if !in_full && !args.features {
        println!("\n{}", summary::table(&lines));
    }
    if overlaps > 0 {
        return Err(format!("holders overlapped {overlaps} times").into());
    }
    if let Some(path) = &args.chart {
        std::fs::write(path, chart::svg(&lines))
            .map_err(|error| format!("cannot write {}: {error}", path.display()))?;
    }
    Ok(())
}

/// Measures each lock in each round. dlock's other interfaces take part only `in_full`.
fn compare(
    args: &Args,
    site: &Site,
    link: Option<&Link>,
    workload: Workload,
    in_full: bool,
) -> Result<Vec<Row>> {
    let (backend, peers) = (site.access.backend, peer::list(&site.access, workload));
    let peers = peers.into_iter().filter(|peer| in_full || peer.role != Role::Interface);
    let mut rows: Vec<_> = peers.map(|peer| Row { peer, samples: Vec::new() }).collect();
    for round in 0..usize::from(args.rounds) {
        // Each round starts with another peer, so that none always follows the same one.
        for turn in 0..rows.len() {
            let index = (round + turn) % rows.len();
            let Row { peer: Peer { name, .. }, samples } = &mut rows[index];
            let step = format!("{backend} {workload} {}/{}: {name}", round + 1, args.rounds);
            let sample = measure::sample(args, site, link, workload, name);
            let sample = sample.map_err(|error| format!("{step}: {error}"))?;
            eprintln!("{step}, {:.0}/s", sample.rate);
            samples.push(sample);
        }
    }
    Ok(rows)
}

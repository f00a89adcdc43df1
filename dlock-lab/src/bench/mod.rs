//! Measures dlock beside other locks on the same server.
//!
//! A backend adds one file, which starts its server and lists its peers, and one `Backend` variant.

pub mod scale;

mod child;
mod etcd;
mod features;
mod interfaces;
mod local;
mod redis;
mod report;
mod site;
mod sql;
mod usage;
mod workload;
mod zookeeper;

use clap::ValueEnum;
use dlock::backend::async_trait;
use futures_util::future::{BoxFuture, FutureExt};
use std::any::Any;
use std::sync::Arc;
use std::time::Duration;
use workload::{Section, Workload};

/// Why a benchmark could not finish.
pub type Failure = Box<dyn std::error::Error + Send + Sync>;
type Result<T> = std::result::Result<T, Failure>;

/// The command line of `bench`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The backend to measure. Its server is started and stopped for you.
    backend: Backend,
    /// Run only these workloads.
    #[arg(long, value_delimiter = ',')]
    workload: Vec<Workload>,
    /// Time each feature beside a plain guard, instead of the workloads.
    #[arg(long, conflicts_with = "workload")]
    features: bool,
    /// How many rounds to take the median of.
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// How long each lock is measured for in a round.
    #[arg(long, default_value = "1s", value_parser = round_length)]
    length: Duration,
}

fn round_length(text: &str) -> Result<Duration> {
    let length = humantime::parse_duration(text)?;
    let allowed = Duration::from_millis(10)..=Duration::from_secs(60);
    allowed.contains(&length).then_some(length).ok_or_else(|| "use 10ms to 60s".into())
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Backend {
    Etcd,
    Local,
    Mysql,
    Postgres,
    Redis,
    Zk,
}

/// One client of a lock, with connections of its own.
#[async_trait]
trait Client: Send + Sync + 'static {
    /// Takes the lock of this number, runs the section and releases.
    async fn cycle(&self, key: u64, section: &mut Section) -> Result<()>;

    /// Finishes whatever would otherwise run on into the next measurement.
    async fn close(&self) {}
}

/// The name that every peer gives the lock of this number.
fn key_name(key: u64) -> String {
    format!("bench:{key}")
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// dlock with its defaults, awaiting each release.
    Subject,
    /// dlock through another interface. It runs only where its own cost shows: without contention.
    Interface,
    /// Another lock, which ratios are taken to.
    Rival,
}

type Connect = dyn Fn() -> BoxFuture<'static, Result<Arc<dyn Client>>>;

/// One row of the table.
struct Peer {
    name: &'static str,
    role: Role,
    connect: Box<Connect>,
}

impl Peer {
    fn new<C, F>(name: &'static str, role: Role, connect: impl Fn() -> F + 'static) -> Self
    where
        C: Client,
        F: Future<Output = Result<C>> + Send + 'static,
    {
        let share = |client: C| Arc::new(client) as Arc<dyn Client>;
        let connect = move || connect().map(move |client| client.map(share)).boxed();
        Self { name, role, connect: Box::new(connect) }
    }
}

/// A running server and the locks to compare on it.
struct Field {
    /// Connects one dlock client.
    connect: interfaces::Connect,
    rivals: Vec<Peer>,
    /// Stops the server when dropped.
    _server: Box<dyn Any>,
}

/// Runs the benchmark, with progress on standard error and tables on standard output.
///
/// # Errors
/// If a lock fails, or lets two holders overlap.
pub fn run(args: Args) -> Result<()> {
    if cfg!(debug_assertions) {
        eprintln!("This is a debug build; its figures mean little. Use --release.");
    }
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
    let field = match args.backend {
        Backend::Etcd => etcd::field(),
        Backend::Local => local::field(),
        Backend::Mysql => sql::mysql(),
        Backend::Postgres => sql::postgres(),
        Backend::Redis => redis::field(),
        Backend::Zk => zookeeper::field(),
    };
    let workloads =
        if args.workload.is_empty() { Workload::value_variants() } else { &args.workload };
    println!("{}", report::heading(&args));
    if args.features {
        let table = async { features::table((field.connect)().await?, &args).await };
        println!("\n{}", runtime.block_on(table)?);
        return Ok(());
    }
    let mut peers = interfaces::peers(&field.connect);
    peers.extend(field.rivals);
    let mut overlaps = 0;
    for &workload in workloads {
        let takes_part = |peer: &&Peer| peer.role != Role::Interface || !workload.shape().one_key;
        let mut rows: Vec<_> = peers.iter().filter(takes_part).map(report::Row::new).collect();
        for round in 0..usize::from(args.rounds) {
            // Each round starts with another peer, so that none always follows the same one.
            for turn in 0..rows.len() {
                let index = (round + turn) % rows.len();
                let row = &mut rows[index];
                let name = row.peer.name;
                let measured = runtime.block_on(workload.measure(row.peer, args.length));
                let sample = measured.map_err(|error| format!("{name} on {workload}: {error}"))?;
                eprintln!("{workload} {}/{}: {name}, {:.0}/s", round + 1, args.rounds, sample.rate);
                overlaps += sample.overlaps;
                row.samples.push(sample);
            }
        }
        println!("\n{}", report::table(workload, &rows));
    }
    if overlaps > 0 {
        return Err(format!("holders overlapped {overlaps} times").into());
    }
    Ok(())
}

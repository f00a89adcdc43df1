//! The command line of dlock's lab.

use clap::Parser;
use dlock_lab::{bench, campaign};
use std::process::ExitCode;

#[cfg(feature = "count-allocations")]
#[global_allocator]
static ALLOCATOR: &stats_alloc::StatsAlloc<std::alloc::System> = &stats_alloc::INSTRUMENTED_SYSTEM;

/// Measures dlock against servers that it starts and stops itself.
#[derive(Parser)]
enum Command {
    /// Compare dlock with other lock libraries.
    Bench(bench::Args),
    #[command(hide = true)]
    BenchClient,
    /// Measure how time and memory grow with locks, waiting tasks and queues.
    Scale(bench::scale::Args),
    #[command(hide = true)]
    ScaleClient,
    /// Check dlock's promises while faults strike its clients, network and servers.
    Campaign(campaign::Args),
    #[command(hide = true)]
    CampaignClient(campaign::ClientArgs),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Bench(args) => bench::run(args),
        Command::BenchClient => bench::run_client(),
        Command::Scale(args) => bench::scale::run(args),
        Command::ScaleClient => bench::scale::run_client(),
        Command::Campaign(args) => campaign::run(args),
        Command::CampaignClient(args) => campaign::run_client(args),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("dlock-lab: {error}");
            ExitCode::FAILURE
        }
    }
}

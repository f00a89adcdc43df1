//! The command line of dlock's lab.

use clap::Parser;
use dlock_lab::bench;
use std::process::ExitCode;

/// Measures dlock against servers that it starts and stops itself.
#[derive(Parser)]
enum Command {
    /// Compare dlock with other lock libraries.
    Bench(bench::Args),
}

fn main() -> ExitCode {
    let Command::Bench(args) = Command::parse();
    match bench::run(args) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("dlock-lab: {error}");
            ExitCode::FAILURE
        }
    }
}

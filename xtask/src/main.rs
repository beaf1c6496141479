//! Everything that builds, tests and measures webhook-tracer: `cargo xtask --help`.

mod lab;
mod scenarios;
mod tools;
mod wait;
mod workspace;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

/// Builds, tests and measures webhook-tracer.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run scenarios against a real apiserver (needs root)
    Lab(scenarios::Options),
    /// Install the programs that the lab needs
    Setup,
    /// PID 1 of a lab host
    #[command(hide = true)]
    HostInit(lab::init::Options),
    /// One of the lab's servers
    #[command(hide = true)]
    Serve(lab::server::Options),
}

fn run(task: Task) -> Result<()> {
    match task {
        Task::Lab(options) => scenarios::run(&options)?.conclude(),
        Task::Setup => tools::ensure(tools::LAB),
        Task::HostInit(options) => lab::init::run(&options),
        Task::Serve(options) => lab::server::run(&options),
    }
}

fn main() -> ExitCode {
    match run(Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}

//! Builds and runs the firmware's probe, which times the roofline, GEMM and GEMV.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::process;
use crate::workspace;

#[derive(Debug, clap::Args)]
pub struct ProbeFlag {
    /// The probe to run [default: firmware/benches/probe, built for release]
    #[arg(long, value_name = "PATH")]
    probe: Option<PathBuf>,
}

pub struct Probe {
    program: PathBuf,
    pub threads: usize,
}

impl ProbeFlag {
    pub fn prepare(&self, threads: usize) -> Result<Probe> {
        let build = || build_bench("forebay-firmware", "probe");
        Ok(Probe { program: self.probe.clone().map_or_else(build, Ok)?, threads })
    }
}

impl Probe {
    /// Bytes a second.
    pub fn bandwidth(&self) -> Result<f64> {
        self.rate(0.5, "bandwidth")
    }

    /// What one of the probe's workloads does in a second, timed for `seconds`.
    pub fn rate(&self, seconds: f64, workload: &str) -> Result<f64> {
        self.rate_of(&mut Command::new(&self.program), seconds, workload)
    }

    /// The same from another program that takes the probe's arguments.
    pub fn rate_of(&self, command: &mut Command, seconds: f64, workload: &str) -> Result<f64> {
        process::run(command.args([&self.threads.to_string(), &seconds.to_string(), workload]))?
            .json()
    }
}

/// Builds a package's bench target for release, and returns its program.
pub fn build_bench(package: &str, bench: &str) -> Result<PathBuf> {
    let mut cargo = workspace::cargo();
    cargo.args(["build", "--release", "--package", package, "--bench", bench]);
    let built = cargo.arg("--message-format=json").stderr(Stdio::inherit()).output()?;
    ensure!(built.status.success(), "the bench `{bench}` does not build");
    let messages = serde_json::Deserializer::from_slice(&built.stdout).into_iter().flatten();
    let program = |message: serde_json::Value| message["executable"].as_str().map(PathBuf::from);
    messages.filter_map(program).last().context("cargo did not say where the bench is")
}

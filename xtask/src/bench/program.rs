//! Builds the programs in `host/benches`.

use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::workspace;

pub fn build(name: &str, profile: &str) -> Result<PathBuf> {
    let mut cargo = workspace::cargo();
    cargo.args(["build", "--profile", profile, "--bench", name]);
    cargo.arg("--message-format=json-render-diagnostics");
    let output = cargo.stderr(Stdio::inherit()).output()?;
    let mut messages =
        serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>().flatten();
    let built = messages.find_map(|it| {
        it["executable"].as_str().filter(|_| it["target"]["name"] == name).map(Into::into)
    });
    built.context("cargo could not build the benchmark")
}

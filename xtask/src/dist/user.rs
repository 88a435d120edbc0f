//! Runs a program as a new user would: in an empty folder, and with no PATH to Rust or anything else.

use std::env;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::{TempDir, tempdir};

use crate::{artifacts, process};

const MAIN_JOB: [&str; 6] = [
    "run",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "--memory",
    "192MiB",
    "-p",
    "Why is the sky blue?",
];

/// The variables that the job is given, if they are set: a network may need them to reach the hub.
const NETWORK_VARIABLES: [&str; 5] =
    ["HF_ENDPOINT", "HTTPS_PROXY", "https_proxy", "SSL_CERT_DIR", "SSL_CERT_FILE"];

/// A user who has nothing but a home folder. The first job downloads the model to it.
pub struct User {
    home: TempDir,
    first_answer: Option<String>,
}

impl User {
    pub fn new() -> Result<Self> {
        Ok(Self { home: tempdir()?, first_answer: None })
    }

    pub fn install_and_run(&mut self, cargo_install: &mut Command) -> Result<()> {
        let root = tempdir()?;
        cargo_install.args([artifacts::MESSAGES, "--root"]).arg(root.path());
        let mut ours = artifacts::of(cargo_install)?;
        ours.retain(|it| it.target.name.starts_with("forebay"));
        let are_new = !ours.is_empty() && ours.iter().all(|it| !it.fresh);
        ensure!(are_new, "cargo has installed an earlier build");
        self.run_main_job(&root.path().join("bin/forebay"))
    }

    pub fn run_main_job(&mut self, program: &Path) -> Result<()> {
        let finished = self.run(program, &MAIN_JOB)?;
        let answer = finished.stdout;
        eprintln!("{answer}{}", finished.stderr.lines().last().unwrap_or_default());
        ensure!(answer.contains("scatter"), "the answer does not explain a blue sky");
        let first = self.first_answer.get_or_insert_with(|| answer.clone());
        ensure!(answer == *first, "the first program gave another answer");
        Ok(())
    }

    pub fn run(&self, program: &Path, arguments: &[&str]) -> Result<process::Finished> {
        let folder = tempdir()?;
        let mut command = Command::new(program);
        command.args(arguments).current_dir(&folder).env_clear();
        command.env("HOME", self.home.path()).env("PATH", folder.path());
        command.envs(NETWORK_VARIABLES.iter().filter_map(|name| Some((name, env::var_os(name)?))));
        let finished = process::run(&mut command)?;
        finished.check().context("it fails without a user's environment")?;
        Ok(finished)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::workspace;

    #[test]
    fn the_main_job_is_the_one_in_the_readme() {
        let readme = fs::read_to_string(workspace::root().join("README.md")).unwrap();
        assert!(readme.replace('"', "").contains(&MAIN_JOB.join(" ")));
    }
}

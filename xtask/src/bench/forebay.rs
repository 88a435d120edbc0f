//! Drives the installed `forebay` binary as a user would, and reads its `--json` report.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::flags::ThreadsFlag;
use super::table::MIB;
use super::{disk, process};
use crate::cgroup::Cgroup;
use crate::tiers::Tiers;
use crate::workspace;

/// The flags of every benchmark that runs Forebay.
#[derive(Debug, clap::Args)]
pub struct ForebayFlags {
    /// A hub name, or a folder of safetensors
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-360M-Instruct")]
    model: String,
    #[command(flatten)]
    threads: ThreadsFlag,
    #[command(flatten)]
    binary: BinaryFlag,
}

#[derive(Debug, clap::Args)]
pub struct BinaryFlag {
    /// The binary to measure [default: a fresh `cargo install` under the target folder]
    #[arg(long, value_name = "PATH")]
    forebay: Option<PathBuf>,
}

impl BinaryFlag {
    pub fn prepare(&self) -> Result<PathBuf> {
        let binary = self.forebay.clone().map_or_else(install, Ok)?;
        ensure!(binary.is_file(), "--forebay {} is not a file", binary.display());
        Ok(binary.canonicalize()?)
    }
}

pub struct Forebay {
    pub binary: PathBuf,
    pub threads: usize,
}

/// A safetensors checkpoint on this machine.
pub struct Model {
    pub name: String,
    pub folder: PathBuf,
}

pub enum Prompt<'a> {
    /// This many token ids, so that no tokenizer is loaded.
    Tokens(usize),
    Text(&'a str),
}

/// One greedy run, without speculation.
pub struct Workload<'a> {
    pub model: &'a Path,
    pub prompt: Prompt<'a>,
    pub new_tokens: usize,
    pub context: usize,
    /// Without a cap the weights are fully resident.
    pub cap_bytes: Option<u64>,
}

#[derive(Deserialize)]
pub struct Report {
    pub prompt_tokens: Vec<u32>,
    pub tokens: Vec<u32>,
    pub residency: String,
    pub reader: String,
    pub prefill_tokens_per_second: f64,
    pub decode_tokens_per_second: f64,
    pub weight_bytes: u64,
    pub pinned_bytes: u64,
    pub disk_bytes_per_token: u64,
    pub spilled_bytes: u64,
    pub expert_cache_capacity: u64,
    #[serde(flatten)]
    pub tiers: Tiers,
}

impl ForebayFlags {
    /// Installs the binary and downloads the model, where that is needed.
    pub fn prepare(&self) -> Result<(Forebay, Model)> {
        let forebay = Forebay { binary: self.binary.prepare()?, threads: self.threads.count()? };
        let model = forebay.fetch(&self.model)?;
        Ok((forebay, model))
    }
}

impl Forebay {
    /// A folder, or a hub name, which is downloaded unless the cache has it.
    pub fn fetch(&self, given: &str) -> Result<Model> {
        let mut folder = PathBuf::from(given);
        if !folder.exists() {
            eprintln!("fetching {given}");
            let model = folder.as_path();
            let prompt = Prompt::Tokens(1);
            self.run(&Workload { model, prompt, new_tokens: 1, context: 16, cap_bytes: None })?;
            folder = cached_snapshot(given).context("the model is not in the hub cache")?;
        }
        let name = given.trim_end_matches('/').rsplit('/').next().unwrap_or_default().into();
        Ok(Model { name, folder })
    }

    pub fn run(&self, workload: &Workload) -> Result<Report> {
        process::run(&mut self.command(workload))?.json()
    }

    /// The workload inside `cgroup`, with neither the model nor the binary in the page cache.
    pub fn cold_command(&self, workload: &Workload, cgroup: &Cgroup) -> Result<Command> {
        disk::evict(workload.model)?;
        disk::evict(&self.binary)?;
        Ok(cgroup.enclose(&self.command(workload)))
    }

    /// The tokens a second that `forebay plan` predicts for a workload under a cap.
    pub fn predict(&self, workload: &Workload) -> Result<f64> {
        let plan = self.plan(workload)?;
        plan["predicted_tokens_per_second"].as_f64().context("`forebay plan` predicts no speed")
    }

    /// The bytes that the cores touch for the first token: of experts, only those that it chooses.
    pub fn bytes_per_token(&self, workload: &Workload) -> Result<u64> {
        let plan = self.plan(workload)?;
        let banks = ["sram", "hbm"].iter().map(|bank| plan["bytes_per_token"][bank].as_u64());
        banks.sum::<Option<u64>>().context("`forebay plan` does not say what a token reads")
    }

    pub fn plan(&self, workload: &Workload) -> Result<serde_json::Value> {
        let mut command = self.verb("plan", workload.model);
        command.args(["--json", "--no-speculation"]);
        command
            .arg(format!("--context={}", workload.context))
            .arg(format!("--cores={}", self.threads));
        match workload.cap_bytes {
            Some(bytes) => command.arg(format!("--memory={bytes}")),
            None => command.args(["--residency", "fully-resident"]),
        };
        process::run(&mut command)?.json()
    }

    pub fn verb(&self, verb: &str, model: &Path) -> Command {
        let mut command = Command::new(&self.binary);
        command.arg(verb).arg(model);
        command
    }

    pub fn command(&self, workload: &Workload) -> Command {
        let mut command = self.verb("run", workload.model);
        command.args(["--json", "--ignore-eos", "--no-speculation", "--temperature", "0"]);
        let counts = [
            ("-n", workload.new_tokens),
            ("--context", workload.context),
            ("--cores", self.threads),
        ];
        for (flag, count) in counts {
            command.arg(flag).arg(count.to_string());
        }
        match workload.cap_bytes {
            Some(bytes) => command.args(["--memory", &format!("{}MiB", bytes / MIB)]),
            None => command.args(["--residency", "fully-resident", "--warm-up"]),
        };
        match workload.prompt {
            Prompt::Text(text) => command.args(["--raw", "--prompt", text]),
            Prompt::Tokens(count) => {
                let ids: Vec<_> = (0..count).map(|at| (1 + at * 37 % 100).to_string()).collect();
                command.args(["--tokens", &ids.join(",")])
            }
        };
        command
    }
}

fn install() -> Result<PathBuf> {
    let root = workspace::target().join("bench");
    let mut cargo = workspace::cargo();
    cargo.args(["install", "--locked", "--path", "host", "--root"]).arg(&root);
    ensure!(cargo.status()?.success(), "cargo install failed");
    Ok(root.join("bin/forebay"))
}

/// Where the standard hub cache keeps the repository `name`.
fn cached_snapshot(name: &str) -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
    let user_cache = variable("XDG_CACHE_HOME").or(env::home_dir().map(|it| it.join(".cache")));
    let home = variable("HF_HOME").or(user_cache.map(|it| it.join("huggingface")));
    let cache = variable("HF_HUB_CACHE").or(home.map(|it| it.join("hub")))?;
    let repo = cache.join(format!("models--{}", name.replace('/', "--")));
    let commit = std::fs::read_to_string(repo.join("refs/main")).ok()?;
    Some(repo.join("snapshots").join(commit.trim()))
}

//! Runs a sparse stand-in for a checkpoint of 400 GB, with little memory and few descriptors.
//!
//! Its embedding, norms, routers and head are random, so tokens take real routes. All else is holes
//! in the files: that proves the scale of headers, plan and tables, and says nothing of disk speed.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::figures::{Figures, Section};
use super::forebay::BinaryFlag;
use super::table::{self, mebibytes};
use super::{process, stand_ins};
use crate::workspace;

const SHARDS: u64 = 300;
const MEMORY_BYTES: u64 = 2 << 30;
const DESCRIPTORS: u32 = 256;
const MAX_START_SECONDS: f64 = 5.0;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Where the stand-in is written, or already lies [default: under the target folder]
    #[arg(long, value_name = "DIR")]
    folder: Option<PathBuf>,
    #[command(flatten)]
    binary: BinaryFlag,
    /// The tokens to generate
    #[arg(short = 'n', long, default_value_t = 4)]
    tokens: usize,
}

pub fn run(args: &Args, figures: &Figures) -> Result<()> {
    let binary = args.binary.prepare()?;
    let folder = args.folder.clone().unwrap_or_else(|| workspace::target().join("bench/giant"));
    if !folder.join("config.json").exists() {
        stand_ins::write_shards(&folder, &config(), SHARDS, |name| !name.ends_with("_proj"))
            .with_context(|| format!("cannot write {}", folder.display()))?;
    }
    let generate = |tokens: usize| {
        let mut command = Command::new("sh");
        command.args(["-c", &format!("ulimit -n {DESCRIPTORS} && exec \"$@\""), "sh"]);
        command.arg(&binary).arg("run").arg(&folder);
        command.args(["--json", "--ignore-eos", "--no-speculation", "--tokens", "1,2"]);
        command.args(["--memory", &MEMORY_BYTES.to_string(), "-n", &tokens.to_string()]);
        process::run(&mut command)
    };
    // A run without a step does all that precedes the first one, and then ends as well.
    let start_seconds = generate(0)?.check()?.seconds;
    let report: Value = generate(args.tokens)?.json()?;
    let number = |key: &str| report[key].as_f64().unwrap_or(f64::NAN);
    let tiers = report["peak_bytes"].as_object().context("the report has no peaks")?;
    let peak_bytes: u64 = tiers.values().filter_map(Value::as_u64).sum();

    let row = [
        format!("{:.0}", number("weight_bytes") / 1e9),
        format!("{start_seconds:.2}"),
        format!("{:.2}", number("decode_tokens_per_second")),
        format!("{:.1}", number("disk_bytes_per_token") / 1e9),
        format!("{:.0}", mebibytes(peak_bytes)),
    ];
    let header =
        ["weights, GB", "to the first step, s", "tokens/s", "read a token, GB", "peak, MiB"];
    figures.record(Section::Giant, &table::markdown(header, [row].into_iter()))?;
    ensure!(
        report["tokens"].as_array().is_some_and(|made| made.len() == args.tokens),
        "tokens are missing"
    );
    ensure!(peak_bytes <= MEMORY_BYTES, "the peak is over the budget");
    ensure!(start_seconds <= MAX_START_SECONDS, "the start took over {MAX_START_SECONDS} s");
    Ok(())
}

fn config() -> Value {
    json!({
        "model_type": "qwen3_moe", "num_hidden_layers": 96, "hidden_size": 2048,
        "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 128, "vocab_size": 4096,
        "num_experts": 512, "num_experts_per_tok": 8, "moe_intermediate_size": 672,
    })
}

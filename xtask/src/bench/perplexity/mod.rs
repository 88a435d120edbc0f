//! The perplexity of one text under the same GGUF files, in Forebay and in llama.cpp.

pub mod text;

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::figures::{Figures, Section};
use super::forebay::ForebayFlags;
use super::peers::Peers;
use super::{process, table};
use text::TextFlag;

const WINDOW: &str = "512";
const MAX_DIFFERENCE_PERCENT: f64 = 0.5;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    forebay: ForebayFlags,
    #[command(flatten)]
    peers: Peers,
    /// The GGUF types, as llama-quantize names them
    #[arg(long, value_delimiter = ',', default_value = "BF16,Q8_0,Q4_K_M")]
    weights: Vec<String>,
    #[command(flatten)]
    text: TextFlag,
    /// Windows of 512 tokens to score
    #[arg(long, default_value_t = 8)]
    windows: u32,
}

pub fn run(args: &Args, figures: &Figures) -> Result<()> {
    args.peers.llama("llama-perplexity")?;
    let text = args.text.open()?;
    let (forebay, model) = args.forebay.prepare()?;
    let threads = forebay.threads.to_string();
    let windows = args.windows.to_string();
    let mut rows = Vec::new();
    let mut scored = 0;
    let mut worst = 0.0f64;
    for kind in &args.weights {
        let gguf = args.peers.gguf(&model, kind)?;
        eprintln!("{kind}");
        let mut command = forebay.verb("perplexity", &gguf);
        command.arg(&text.path).args([
            "--window",
            WINDOW,
            "--windows",
            &windows,
            "--cores",
            &threads,
        ]);
        let report: serde_json::Value = process::run(command.arg("--json"))?.json()?;
        let ours = report["perplexity"].as_f64().context("Forebay's perplexity is not a number")?;
        scored = report["scored_tokens"].as_u64().context("Forebay scored no tokens")?;
        let theirs =
            llama(&args.peers, &gguf, &text.path, &["--chunks", &windows, "-t", &threads])?;
        let difference = 100.0 * (ours / theirs - 1.0);
        worst = worst.max(difference.abs());
        let [ours, theirs] = [ours, theirs].map(|perplexity| format!("{perplexity:.3}"));
        rows.push([kind.clone(), ours, theirs, format!("{difference:+.2}%")]);
    }
    let header = ["weights", "Forebay", "llama.cpp", "difference"];
    let table = table::markdown(header, rows.into_iter());
    let caption = format!("{}, on {scored} scored tokens of {}", model.name, text.name);
    figures.record(Section::Perplexity, &format!("{caption}:\n\n{table}"))?;
    ensure!(worst <= MAX_DIFFERENCE_PERCENT, "they differ by over {MAX_DIFFERENCE_PERCENT}%");
    Ok(())
}

fn llama(peers: &Peers, gguf: &Path, text: &Path, flags: &[&str]) -> Result<f64> {
    let mut command = peers.llama("llama-perplexity")?;
    command.arg("-m").arg(gguf).arg("-f").arg(text).args(["-c", WINDOW, "-b", WINDOW]);
    let finished = process::run(command.arg("--no-escape").args(flags))?;
    let said = format!("{}{}", finished.check()?.stdout, finished.stderr);
    let after = said.split_once("Final estimate: PPL = ").map(|(_, after)| after);
    let estimate = after.and_then(|after| after.split(' ').next()?.parse().ok());
    estimate.context("llama-perplexity gave no estimate; it needs a text of two windows or more")
}

//! Whether time and memory grow faster than the work, at ten times a usual prompt, output and
//! number of tensors.
//!
//! The work is what `forebay plan` counts: a prompt's operations and the bytes that decoding reads.
//! Attention makes both grow more than tenfold.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::figures::{Figures, Section};
use super::flags::RoundsFlag;
use super::forebay::{Forebay, ForebayFlags, Prompt, Report, Workload};
use super::samples::Samples;
use super::table::{self, MIB, mebibytes};
use super::{process, stand_ins};
use crate::workspace;

const PROMPT_TOKENS: usize = 400;
const OUTPUT_TOKENS: usize = 100;
/// Of 512 experts each, which makes about 6,000 tensors.
const LAYERS: usize = 4;
/// How far a ratio of two times is moved by a noisy machine.
const NOISE: f64 = 1.15;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    forebay: ForebayFlags,
    #[command(flatten)]
    rounds: RoundsFlag,
}

/// One run.
struct Taken {
    work: f64,
    seconds: f64,
    bytes: u64,
}

type Measure<'a> = &'a dyn Fn(usize) -> Result<Taken>;

pub fn run(args: &Args, figures: &Figures) -> Result<()> {
    let (forebay, model) = args.forebay.prepare()?;
    let scratch = tempfile::tempdir_in(workspace::target())?;
    let cases: [(&str, usize, Measure); 3] = [
        ("tokens of prompt", PROMPT_TOKENS, &|tokens| prompt(&forebay, &model.folder, tokens)),
        ("tokens of output", OUTPUT_TOKENS, &|tokens| output(&forebay, &model.folder, tokens)),
        ("layers of 512 experts", LAYERS, &|layers| tensors(&forebay, scratch.path(), layers)),
    ];
    let mut rows = Vec::new();
    let mut too_fast = Vec::new();
    for (name, usual, measure) in cases {
        let [mut work, mut time, mut memory] = <[Samples; 3]>::default();
        let mut last = String::new();
        for round in 1..=args.rounds.count {
            eprintln!("{name}, round {round}");
            let small = measure(usual)?;
            let large = measure(10 * usual)?;
            work.push(large.work / small.work);
            time.push(large.seconds / small.seconds);
            memory.push(large.bytes as f64 / small.bytes as f64);
            last = format!("{:.1} s, {:.0} MiB", large.seconds, mebibytes(large.bytes));
        }
        if time.median().map(|time| time / NOISE) > work.median() || memory.median() > work.median()
        {
            too_fast.push(name);
        }
        let ratios = [work, time, memory].map(|it| format!("{:.1}x", it.median().unwrap_or(0.0)));
        let [work, time, memory] = ratios;
        rows.push([format!("{usual} to {} {name}", 10 * usual), work, time, memory, last]);
    }
    let header = ["from", "work", "time", "memory", "the larger run"];
    let table = table::markdown(header, rows.into_iter());
    figures.record(Section::Scaling, &format!("{}:\n\n{table}", model.name))?;
    ensure!(too_fast.is_empty(), "these outgrow their work: {}", too_fast.join(", "));
    Ok(())
}

/// The sum over a workload's tokens of a cost that rises evenly from the first to the last.
fn work(forebay: &Forebay, workload: &Workload, cost: fn(&Value) -> Option<f64>) -> Result<f64> {
    let plan = forebay.plan(workload)?;
    let ends = cost(&plan).zip(cost(&plan["context_full"])).context("the plan counts no cost")?;
    Ok(workload.context as f64 * (ends.0 + ends.1) / 2.0)
}

fn prompt(forebay: &Forebay, model: &Path, tokens: usize) -> Result<Taken> {
    let prompt = Prompt::Tokens(tokens);
    let context = tokens + 1;
    let workload = Workload { model, prompt, new_tokens: 1, context, cap_bytes: None };
    let report = forebay.run(&workload)?;
    Ok(Taken {
        work: work(forebay, &workload, |token| token["operations_per_token"].as_f64())?,
        seconds: tokens as f64 / report.prefill_tokens_per_second,
        bytes: report.tiers.peak_bytes.total(),
    })
}

fn output(forebay: &Forebay, model: &Path, tokens: usize) -> Result<Taken> {
    let prompt = Prompt::Tokens(1);
    let context = tokens + 2;
    let workload = Workload { model, prompt, new_tokens: tokens + 1, context, cap_bytes: None };
    let report = forebay.run(&workload)?;
    Ok(Taken {
        work: work(forebay, &workload, |token| token["bytes_per_token"]["hbm"].as_f64())?,
        seconds: tokens as f64 / report.decode_tokens_per_second,
        bytes: report.tiers.peak_bytes.total(),
    })
}

/// A whole streamed run of a sparse stand-in, from its headers to its fourth token.
fn tensors(forebay: &Forebay, scratch: &Path, layers: usize) -> Result<Taken> {
    let model = &scratch.join(layers.to_string());
    let config = json!({
        "model_type": "qwen3_moe", "num_hidden_layers": layers, "hidden_size": 256,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "vocab_size": 1024,
        "num_experts": 512, "num_experts_per_tok": 8, "moe_intermediate_size": 128,
    });
    if !model.exists() {
        stand_ins::write_shards(model, &config, layers as u64, |name| !name.ends_with("_proj"))?;
    }
    let prompt = Prompt::Tokens(2);
    let cap_bytes = Some(256 * MIB);
    let workload = Workload { model, prompt, new_tokens: 4, context: 16, cap_bytes };
    let finished = process::run(&mut forebay.command(&workload))?;
    let bytes = finished.json::<Report>()?.tiers.peak_bytes.host;
    Ok(Taken { work: layers as f64, seconds: finished.seconds, bytes })
}

//! Continuous batching: eight sequences against one, on the same prompts, without speculation.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::json;

use super::{Capped, PROMPTS};
use crate::bench::figures::{Figures, Section};
use crate::bench::flags::{CapFlag, RoundsFlag};
use crate::bench::forebay::ForebayFlags;
use crate::bench::samples::Samples;
use crate::bench::table;
use crate::cgroup::Cgroups;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    forebay: ForebayFlags,
    #[command(flatten)]
    cap: CapFlag,
    /// The tokens of each answer
    #[arg(long, default_value_t = 32)]
    tokens: u32,
    #[command(flatten)]
    rounds: RoundsFlag,
}

#[derive(Deserialize)]
struct Report {
    decode_tokens_per_second: f64,
    /// With prefill.
    tokens_per_second: f64,
}

#[derive(Deserialize)]
struct Answer {
    id: String,
    tokens: Vec<u32>,
}

pub fn run(args: &Args, figures: &Figures) -> Result<()> {
    let (forebay, model) = args.forebay.prepare()?;
    let cgroups = Cgroups::open()?;
    let folder = tempfile::tempdir()?;
    let capped = Capped::new(&forebay, &cgroups, &model.folder, args.cap.mib);
    let input = folder.path().join("in.jsonl");
    let output = folder.path().join("out.jsonl");
    fs::write(
        &input,
        PROMPTS.map(|(id, prompt)| json!({"id": id, "prompt": prompt}).to_string()).join("\n"),
    )?;

    let mut speeds = <[[Samples; 2]; 2]>::default();
    let mut first = None;
    for _ in 0..args.rounds.count {
        for (sequences, [decode, whole]) in [1, PROMPTS.len()].into_iter().zip(&mut speeds) {
            let mut command = capped.command("run");
            command
                .args(["--ignore-eos", "--no-speculation", "--warm-up", "--batch"])
                .arg(&input)
                .arg("--output")
                .arg(&output);
            command
                .args([format!("--parallel={sequences}"), format!("--max-tokens={}", args.tokens)]);
            let report: Report = capped.report(&command)?;
            decode.push(report.decode_tokens_per_second);
            whole.push(report.tokens_per_second);

            let parse = |line| serde_json::from_str(line).map(|Answer { id, tokens }| (id, tokens));
            let results = fs::read_to_string(&output)?;
            let answers: BTreeMap<_, _> = results.lines().map(parse).collect::<Result<_, _>>()?;
            ensure!(answers.len() == PROMPTS.len(), "only {} prompts were answered", answers.len());
            ensure!(
                *first.get_or_insert(answers.clone()) == answers,
                "batching changed the tokens"
            );
            fs::remove_file(&output)?;
        }
    }
    let [one, eight] = &speeds;
    let row = |(index, name): (usize, &str)| {
        [
            name.into(),
            format!("{:.2}", one[index]),
            format!("{:.2}", eight[index]),
            eight[index].ratio_to(&one[index]),
        ]
    };
    let rows = ["decoding", "with the prompts"].into_iter().enumerate().map(row);
    let caption = format!("{} in {} MiB, in tokens a second", model.name, args.cap.mib);
    let table = table::markdown(["", "one sequence", "eight", "ratio"], rows);
    figures.record(Section::Batch, &format!("{caption}:\n\n{table}"))
}

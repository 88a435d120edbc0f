//! What tensor parallelism costs: several chips of one core beside one chip with all those cores.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::figures::{Figures, Section};
use super::forebay::{ForebayFlags, Prompt, Report, Workload};
use super::process;
use super::samples::Samples;
use super::table::{self, mebibytes};

const PROMPT_TOKENS: usize = 256;
const NEW_TOKENS: usize = 48;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    forebay: ForebayFlags,
    /// GGUF files to measure as well
    #[arg(long, value_name = "FILE")]
    also: Vec<PathBuf>,
    /// Rounds of every row
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
}

pub fn run(args: &Args, figures: &Figures) -> Result<()> {
    let (mut forebay, model) = args.forebay.prepare()?;
    let cores = forebay.threads;
    let mut rows = Vec::new();
    for file in [&model.folder].into_iter().chain(&args.also) {
        let workload = Workload {
            model: file,
            prompt: Prompt::Tokens(PROMPT_TOKENS),
            new_tokens: NEW_TOKENS,
            context: PROMPT_TOKENS + NEW_TOKENS,
            cap_bytes: None,
        };
        // Decode and prompt, on one chip and on several.
        let mut speeds = <[[Samples; 2]; 2]>::default();
        let mut hbm_bytes = [0; 2];
        for _ in 0..args.rounds {
            let mut tokens = Vec::new();
            for (side, chips) in [1, cores].into_iter().enumerate() {
                forebay.threads = cores / chips;
                let mut command = forebay.command(&workload);
                let finished = process::run(command.arg(format!("--chips={chips}")))?;
                let report: Report = finished.json()?;
                speeds[0][side].push(report.decode_tokens_per_second);
                speeds[1][side].push(report.prefill_tokens_per_second);
                let peaks = finished.json::<serde_json::Value>()?["peak_bytes"]["hbm"].as_u64();
                hbm_bytes[side] = peaks.unwrap_or(0);
                tokens.push(report.tokens);
            }
            ensure!(tokens[0] == tokens[1], "{cores} chips gave other tokens than one");
        }
        let name =
            file.file_name().filter(|_| file.is_file()).map(|name| name.display().to_string());
        for (test, [one, several]) in ["decode", "prompt"].into_iter().zip(&speeds) {
            rows.push([
                name.clone().unwrap_or_else(|| model.name.clone()),
                test.to_owned(),
                one.to_string(),
                several.to_string(),
                several.ratio_to(one),
                format!("{:.0} of {:.0}", mebibytes(hbm_bytes[1]), mebibytes(hbm_bytes[0])),
            ]);
        }
    }
    let caption = format!("{cores} cores, in tokens a second");
    let header =
        ["model", "test", "one chip", "a chip a core", "ratio", "MiB of HBM on the fullest"];
    let table = table::markdown(header, rows.into_iter());
    figures.record(Section::Chips, &format!("{caption}:\n\n{table}"))
}

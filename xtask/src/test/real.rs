//! `cargo xtask test --real`: real models against what transformers made of the same prompts.
//!
//! A reference file is JSON with a `model` and its `cases`.

use std::ffi::OsString;
use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::answer::{Answer, largest_error};
use crate::host::HostFlag;
use crate::process;
use crate::stages::Stages;

const LOGIT_TOLERANCE: f32 = 0.05;
/// For kernels that round activations to BF16.
const BF16_LOGIT_TOLERANCE: f32 = 0.25;
/// Rounding may flip a choice whose margin is under this.
const NEAR_TIE: f32 = 0.2;

#[derive(Debug, clap::Args)]
pub struct RealFlags {
    /// Run real models in place of the tests: a reference file, or a folder of them
    #[arg(long, value_name = "DIR")]
    pub real: Option<PathBuf>,
    /// Compare only this many tokens of each case
    #[arg(short = 'n', long, value_name = "N", requires = "real")]
    max_tokens: Option<NonZeroUsize>,
    /// Run only the case with the shortest prompt of each model
    #[arg(long, requires = "real")]
    shortest: bool,
    /// Further flags for `forebay run`, such as `--hbm 64MiB`
    #[arg(last = true, requires = "real")]
    flags: Vec<OsString>,
}

#[derive(Deserialize)]
struct Reference {
    model: String,
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    prompt: String,
    /// Whether the prompt goes past the chat template.
    raw: bool,
    prompt_tokens: Vec<u32>,
    tokens: Vec<u32>,
    /// At each step, the best logit less the second best.
    margins: Vec<f32>,
    first_logits: Vec<(usize, f32)>,
}

pub fn run(path: &Path, flags: &RealFlags, host: &HostFlag, board: &str) -> Result<()> {
    let mut stages = Stages::default();
    for Reference { model, mut cases } in references(path)? {
        if flags.shortest {
            cases.sort_by_key(|case| case.prompt_tokens.len());
            cases.truncate(1);
        }
        for case in &cases {
            let start: String = case.prompt.chars().take(40).collect();
            stages.run(&format!("{model}: {start:?}"), || {
                let has_bf16 = has_bf16_weights(host, &model)?;
                let mut run = host.command(board, "run");
                case.check(run.arg(&model).args(&flags.flags), flags.max_tokens, has_bf16)
            });
        }
    }
    stages.finish()
}

fn references(path: &Path) -> Result<Vec<Reference>> {
    let mut files = match fs::read_dir(path) {
        Ok(entries) => (entries.flatten().map(|entry| entry.path()))
            .filter(|file| file.extension().is_some_and(|kind| kind == "json"))
            .collect(),
        Err(_) => vec![path.to_owned()],
    };
    ensure!(!files.is_empty(), "{} holds no .json file", path.display());
    files.sort();
    let read = |file: &Path| {
        let text = fs::read_to_string(file)?;
        let reference: Reference = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
        ensure!(!reference.cases.is_empty(), "it has no cases");
        Ok(reference)
    };
    let named = |file: &Path| format!("cannot use {} as a reference", file.display());
    files.iter().map(|file| read(file).with_context(|| named(file))).collect()
}

fn has_bf16_weights(host: &HostFlag, model: &str) -> Result<bool> {
    let report: Value = process::run(host.verb("inspect").args([model, "--json"]))?.json()?;
    let mut types = report["bytes_by_type"].as_object().into_iter().flatten();
    Ok(types.any(|(name, _)| name.eq_ignore_ascii_case("bf16")))
}

impl Case {
    fn check(&self, run: &mut Command, max: Option<NonZeroUsize>, has_bf16: bool) -> Result<()> {
        let count = max.map_or(usize::MAX, NonZeroUsize::get).min(self.tokens.len());
        run.arg(format!("--prompt={}", self.prompt)).args(self.raw.then_some("--raw"));
        let answer = Answer::of(run, count)?;
        let rounds = has_bf16 && answer.kernels.ends_with("bf16");
        let tolerance = if rounds { BF16_LOGIT_TOLERANCE } else { LOGIT_TOLERANCE };
        let verdict = self.judge(&answer, count, tolerance)?;
        eprintln!("{verdict} ({}, {} kernels)", answer.residency, answer.kernels);
        Ok(())
    }

    fn judge(&self, answer: &Answer, count: usize, tolerance: f32) -> Result<String> {
        let Answer { prompt_tokens, tokens, logits, .. } = answer;
        ensure!(
            *prompt_tokens == self.prompt_tokens,
            "the prompt became {prompt_tokens:?}, not {:?}",
            self.prompt_tokens
        );
        ensure!(tokens.len() == count, "{} tokens came, not {count}", tokens.len());
        let logit = |id: usize| logits.get(id).copied().unwrap_or(f32::NAN);
        let error = largest_error(self.first_logits.iter().map(|&(id, it)| (logit(id), it)));
        ensure!(error <= tolerance, "a first logit is off by {error}, and may be by {tolerance}");

        let equal = tokens.iter().zip(&self.tokens).take_while(|(a, b)| a == b).count();
        ensure!(
            equal == count || self.margins.get(equal).is_some_and(|&margin| margin < NEAR_TIE),
            "the tokens are {tokens:?}, not {:?}",
            &self.tokens[..count]
        );
        let then = if equal < count { ", then a near tie" } else { "" };
        Ok(format!("{equal} tokens equal{then}; first logits within {error:.4} of {tolerance}"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn only_a_near_tie_excuses_another_token_and_nothing_excuses_a_logit() {
        let case = json!({"prompt": "", "raw": true, "prompt_tokens": [1], "tokens": [1, 2, 3],
            "margins": [1.0, 0.1, 1.0], "first_logits": [[1, 5.0], [0, 4.0]]});
        let case: Case = from_value(case).unwrap();
        let matches = |tokens: &[u32], logit: f32| {
            let none = json!({"sram": 0, "hbm": 0, "host": 0});
            let report = json!({"prompt_tokens": [1], "tokens": tokens, "residency": "",
                "kernels": "", "engine": "cpu", "engine_share": 0.0, "weight_bytes": 0, "pinned_bytes": 0,
                "planned_bytes": none, "peak_bytes": none});
            let answer = Answer { logits: vec![4.0, logit], ..from_value(report).unwrap() };
            case.judge(&answer, 3, LOGIT_TOLERANCE).is_ok()
        };
        assert!(matches(&[1, 2, 3], 5.04) && matches(&[1, 9, 9], 5.0));
        assert!(!matches(&[1, 2, 9], 5.0) && !matches(&[1, 2], 5.0));
        assert!(!matches(&[1, 2, 3], 5.06) && !matches(&[1, 2, 3], f32::NAN));
    }
}

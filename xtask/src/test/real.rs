//! `cargo xtask test --real`: real models against what transformers made of the same prompts.
//!
//! A reference file is JSON with a `model` and its `cases`.

use std::ffi::OsString;
use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::answer::{Answer, largest_error};
use crate::host::HostFlag;
use crate::stages::Stages;
use crate::{process, workspace};

const LOGIT_TOLERANCE: f32 = 0.05;
/// For kernels that round activations to BF16.
const BF16_LOGIT_TOLERANCE: f32 = 0.25;
/// For Q8_0 weights and activations, against a reference that has neither. SmolLM2-135M's best
/// logits move by up to 0.67.
const Q8_0_LOGIT_TOLERANCE: f32 = 1.0;
/// Rounding may flip a choice whose margin is under this.
const NEAR_TIE: f32 = 0.2;

/// A simulated board takes minutes for each token. The host's watchdog finds one that hangs.
const DEADLINE: Duration = Duration::from_secs(6 * 60 * 60);

#[derive(Debug, Default, clap::Args)]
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
    /// Run only the reference of MODEL, on this checkpoint of it, such as a GGUF file in Q8_0
    #[arg(long, value_name = "MODEL=PATH", requires = "real", value_parser = Checkpoint::parse)]
    checkpoint: Option<Checkpoint>,
    /// Also require the bits of the native board's scalar kernels
    #[arg(long, requires = "real")]
    scalar_bits: bool,
    /// Further flags for `forebay run`, such as `--hbm 64MiB`
    #[arg(last = true, requires = "real")]
    flags: Vec<OsString>,
}

#[derive(Clone, Debug)]
struct Checkpoint {
    model: String,
    path: String,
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
    let mut references = references(path)?;
    if let Some(checkpoint) = &flags.checkpoint {
        checkpoint.select(&mut references)?;
    }
    references.into_iter().for_each(|it| it.check(&mut stages, flags, host, board));
    stages.finish()
}

/// The references in the repository, for each model that the hub or its cache has.
pub fn on_committed_references(stages: &mut Stages, host: &HostFlag) -> Result<()> {
    for reference in references(&workspace::root().join("host/tests/fixtures/references"))? {
        if host.has_model(stages, &reference.model, &reference.model)? {
            reference.check(stages, &RealFlags::default(), host, "native");
        }
    }
    Ok(())
}

impl Reference {
    fn check(self, stages: &mut Stages, flags: &RealFlags, host: &HostFlag, board: &str) {
        let Self { model, mut cases } = self;
        if flags.shortest {
            cases.sort_by_key(|case| case.prompt_tokens.len());
            cases.truncate(1);
        }
        for case in &cases {
            let start: String = case.prompt.chars().take(40).collect();
            stages.run(&format!("{model}: {start:?}"), || case.check(&model, flags, host, board));
        }
    }
}

impl Checkpoint {
    fn parse(text: &str) -> Result<Self> {
        let (model, path) = text.split_once('=').context("it must be MODEL=PATH")?;
        Ok(Self { model: model.to_owned(), path: path.to_owned() })
    }

    /// Keeps the references of its model, and points them at it.
    fn select(&self, references: &mut Vec<Reference>) -> Result<()> {
        let models: Vec<_> = references.iter().map(|it| it.model.clone()).collect();
        ensure!(
            models.contains(&self.model),
            "--checkpoint names {}, which has no reference\nuse one of: {}",
            self.model,
            models.join(", ")
        );
        references.retain(|reference| reference.model == self.model);
        references.iter_mut().for_each(|reference| reference.model.clone_from(&self.path));
        Ok(())
    }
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

/// In lower case.
fn weight_types(host: &HostFlag, model: &str) -> Result<Vec<String>> {
    let report: Value = process::run(host.verb("inspect").args([model, "--json"]))?.json()?;
    let types = report["bytes_by_type"].as_object().into_iter().flatten();
    Ok(types.map(|(name, _)| name.to_ascii_lowercase()).collect())
}

/// Types of fewer bits get none of their own: their logits move by more than most margins.
fn tolerance(weight_types: &[String], kernels: &str) -> f32 {
    let has = |name: &str| weight_types.iter().any(|it| it == name);
    if has("q8_0") {
        Q8_0_LOGIT_TOLERANCE
    } else if has("bf16") && kernels.ends_with("bf16") {
        BF16_LOGIT_TOLERANCE
    } else {
        LOGIT_TOLERANCE
    }
}

impl Case {
    fn check(&self, model: &str, flags: &RealFlags, host: &HostFlag, board: &str) -> Result<()> {
        let weight_types = weight_types(host, model)?;
        let count = flags.max_tokens.map_or(usize::MAX, NonZeroUsize::get).min(self.tokens.len());
        let run_on = |board: &str| {
            let mut run = host.command(board, "run");
            run.arg(model).arg(format!("--prompt={}", self.prompt));
            run.args(self.raw.then_some("--raw"));
            run
        };
        let answer = Answer::within(DEADLINE, run_on(board).args(&flags.flags), count)?;
        let verdict = self.judge(&answer, count, tolerance(&weight_types, &answer.kernels))?;
        let Answer { residency, kernels, engine, engine_share, .. } = &answer;
        let share = format!(", {:.0}% of the multiply-adds on {engine}", 100.0 * engine_share);
        let share = if *engine_share > 0.0 { share } else { String::new() };
        eprintln!("{verdict} ({residency}, {kernels} kernels{share})");
        if flags.scalar_bits {
            let mut native = run_on("native");
            let native =
                Answer::of(native.arg("--engine=cpu").env("FOREBAY_ISA", "scalar"), count)?;
            ensure!(answer.has_the_bits_of(&native), "the scalar kernels give other logits");
            eprintln!("all logits have the bits of the native board's scalar kernels");
        }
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

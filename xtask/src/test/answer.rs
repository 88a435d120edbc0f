//! One greedy `forebay run`, with its report and its logits.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use serde::Deserialize;

use crate::process;
use crate::tiers::Tiers;

#[derive(Debug, Deserialize)]
pub struct Answer {
    pub prompt_tokens: Vec<u32>,
    pub tokens: Vec<u32>,
    pub residency: String,
    pub kernels: String,
    pub engine: String,
    /// Of all multiply-adds.
    pub engine_share: f64,
    pub weight_bytes: u64,
    pub pinned_bytes: u64,
    #[serde(flatten)]
    pub tiers: Tiers,
    /// A row for each token.
    #[serde(skip)]
    pub logits: Vec<f32>,
}

impl Answer {
    /// `run` has its model, its prompt and its board.
    pub fn of(run: &mut Command, tokens: usize) -> Result<Self> {
        Self::within(process::DEADLINE, run, tokens)
    }

    pub fn within(deadline: Duration, run: &mut Command, tokens: usize) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let logits = folder.path().join("logits.f32");
        run.args(["--json", "--ignore-eos", "--temperature", "0", "-n", &tokens.to_string()]);
        let answer: Self =
            process::run_within(run.arg("--logits").arg(&logits), deadline)?.json()?;
        answer.tiers.check()?;
        Ok(Self { logits: read_floats(&logits)?, ..answer })
    }

    pub fn has_the_bits_of(&self, other: &Self) -> bool {
        self.logits.iter().map(|it| it.to_bits()).eq(other.logits.iter().map(|it| it.to_bits()))
    }
}

pub fn read_floats(path: &Path) -> Result<Vec<f32>> {
    Ok(fs::read(path)?.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect())
}

/// The largest difference within any pair, or NaN if there is one.
pub fn largest_error(pairs: impl Iterator<Item = (f32, f32)>) -> f32 {
    pairs
        .map(|(found, expected)| (found - expected).abs())
        .max_by(f32::total_cmp)
        .unwrap_or(f32::NAN)
}

//! Runs tiny checkpoints on a board, against the logits that transformers gave.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use forebay_shared::weight::WeightType;
use serde::Deserialize;

use super::answer::{Answer, largest_error, read_floats};
use super::rig::Rig;
use crate::workspace;

/// Long enough for the kernels that take many rows.
const PROMPT_TOKENS: usize = 20;

/// A fixture: its tokens, and a row of logits for each.
#[derive(Deserialize)]
pub struct Tiny {
    tokens: Vec<u32>,
    vocabulary: usize,
    #[serde(skip)]
    pub folder: PathBuf,
    /// What [`run`](Self::run) runs.
    #[serde(skip)]
    model: PathBuf,
}

impl Tiny {
    pub fn open(name: &str) -> Result<Self> {
        let folder = workspace::root().join("host/tests/fixtures/models").join(name);
        let read: Self = serde_json::from_slice(&fs::read(folder.join("expected.json"))?)?;
        Ok(Self { model: folder.clone(), folder, ..read })
    }

    /// The value of `--tokens`.
    pub fn prompt(&self) -> String {
        self.tokens[..PROMPT_TOKENS].iter().map(u32::to_string).collect::<Vec<_>>().join(",")
    }

    /// How far the start of `logits` is from the row that follows the prompt.
    pub fn error(&self, logits: &[f32]) -> Result<f32> {
        let expected = read_floats(&self.folder.join("expected.f32"))?;
        let expected = &expected[(PROMPT_TOKENS - 1) * self.vocabulary..][..self.vocabulary];
        ensure!(logits.len() >= expected.len(), "only {} logits came", logits.len());
        Ok(largest_error(logits.iter().copied().zip(expected.iter().copied())))
    }

    /// Whether `logits` start with that row.
    pub fn check(&self, logits: &[f32], kernels: &str) -> Result<()> {
        let error = self.error(logits)?;
        // The KV cache is F16.
        let tolerance = if kernels.ends_with("bf16") { 0.1 } else { 0.02 };
        ensure!(error <= tolerance, "a logit is {error} from transformers' on {kernels} kernels");
        Ok(())
    }

    /// `model` is its folder, or a file in that.
    pub fn answer(&self, mut run: Command, model: &Path, flags: &[&str]) -> Result<Answer> {
        run.arg(model).args(["--no-speculation", "--tokens", &self.prompt()]);
        Answer::of(run.args(flags), 3)
    }

    /// On the cores alone, whose float GEMMs have the same bits at any chunk.
    pub fn run(&self, run: Command, flags: &[&str]) -> Result<Answer> {
        let answer = self.answer(run, &self.model, &[flags, &["--engine=cpu"]].concat())?;
        self.check(&answer.logits, &answer.kernels)?;
        Ok(answer)
    }
}

/// Each is an emulator of its own, and the host relays their collectives.
pub fn two_chips_give_the_bits_of_one(rig: &Rig) -> Result<()> {
    let tiny = Tiny::open("qwen3-moe-odd-counts")?;
    let bits = |chips| {
        let logits = tiny.run(rig.command("run"), &[chips, "--cores=1"])?.logits;
        anyhow::Ok(logits.into_iter().map(f32::to_bits).collect::<Vec<_>>())
    };
    ensure!(bits("--chips=2")? == bits("--chips=1")?, "a second chip changes the logits");
    Ok(())
}

/// With too little room on the chip to pin the weights, where the mode allows that.
pub fn every_residency_gives_the_same_right_logits(rig: &Rig) -> Result<()> {
    let mut tiny = Tiny::open("llama")?;
    if !rig.board.description.image.weight_types.contains(WeightType::Bf16) {
        // The same values, as F32.
        tiny.model = tiny.folder.join("model.gguf");
    }
    let resident = tiny.run(rig.command("run"), &["--residency", "fully-resident"])?;
    let has_hbm = rig.board.description.banks.is_none_or(|banks| banks.hbm_bytes > 0);
    let squeeze: &[_] =
        if has_hbm { &["--sram=64KiB", "--hbm=128KiB"] } else { &["--sram=192KiB"] };
    for (mode, more) in [
        ("layerwise-host", &["--cores=1"][..]),
        ("dense-disk-stream", &["--host-cache=0"]),
        ("dense-disk-stream", &["--staged", "--chunk=1"]),
        ("dense-disk-stream", &["--profile"]),
    ] {
        let flags = [&["--residency", mode], squeeze, more].concat();
        let answer = tiny.run(rig.command("run"), &flags)?;
        ensure!(answer.residency == mode, "{flags:?} ran as {}", answer.residency);
        ensure!(answer.pinned_bytes < answer.weight_bytes, "{flags:?} streamed nothing");
        ensure!(answer.has_the_bits_of(&resident), "{flags:?} changes the logits");
    }
    Ok(())
}

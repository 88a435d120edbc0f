//! The tiny checkpoints that `scripts/make_fixtures.py` writes, and two ways to run one.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use forebay::{Model, Options, Sampling};
use forebay_firmware::kernels::{Isa, Kernels};
use serde_json::Value;
use tempfile::TempDir;

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;

/// One folder of `tests/fixtures/models`.
pub struct Fixture {
    pub name: String,
    pub tokens: Vec<u32>,
    /// From transformers: a row for each token.
    pub expected: Vec<Vec<f32>>,
    manifest: Value,
}

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/models")
}

impl Fixture {
    pub fn named(name: &str) -> Self {
        let read = |file| fs::read(root().join(name).join(file)).unwrap();
        let manifest: Value = serde_json::from_slice(&read("expected.json")).unwrap();
        let vocabulary = manifest["vocabulary"].as_u64().unwrap() as usize;
        Self {
            name: name.to_owned(),
            tokens: serde_json::from_value(manifest["tokens"].clone()).unwrap(),
            expected: floats(&read("expected.f32")).chunks(vocabulary).map(Vec::from).collect(),
            manifest,
        }
    }

    pub fn all() -> Vec<Self> {
        let folders = fs::read_dir(root()).unwrap().map(|entry| entry.unwrap().file_name());
        let mut all: Vec<_> = folders.map(|name| Self::named(name.to_str().unwrap())).collect();
        all.sort_by(|a, b| a.name.cmp(&b.name));
        all
    }

    /// A copy in safetensors that a test may change. Variants share one file of weights.
    pub fn safetensors(&self) -> Option<TempDir> {
        let weights = root().join(self.manifest["safetensors"].as_str()?);
        let copy = scratch();
        for file in [root().join(&self.name).join("config.json"), weights] {
            fs::copy(&file, copy.path().join(file.file_name().unwrap())).unwrap();
        }
        Some(copy)
    }

    pub fn gguf(&self) -> Option<PathBuf> {
        Some(root().join(self.manifest["gguf"].as_str()?))
    }

    /// The tokens as `--tokens` takes them.
    pub fn token_list(&self) -> String {
        self.tokens.iter().map(u32::to_string).collect::<Vec<_>>().join(",")
    }
}

/// The kernels that the native board takes: the CPU's best, unless `FOREBAY_ISA` names others.
pub fn kernels() -> Kernels {
    let named = std::env::var("FOREBAY_ISA").ok().and_then(|name| Isa::from_name(&name));
    named.and_then(Kernels::new).unwrap_or_else(Kernels::best)
}

/// An empty folder on a real disk, which the temporary folder may not be.
pub fn scratch() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

pub fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
}

/// Options that do not depend on what else the machine is doing.
pub fn options() -> Options {
    Options::default().memory(256 * MIB).cores(2).spill_dir(env!("CARGO_TARGET_TMPDIR"))
}

/// The logits after each of `tokens` from number `first` on. Those before it are the prompt.
pub fn logits(model: &Path, options: &Options, tokens: &[u32], first: usize) -> Vec<Vec<f32>> {
    let load = || Model::open(model)?.load(options);
    let mut session = load().unwrap_or_else(|error| panic!("{error}\n{options:?}"));
    let row = |last: usize| {
        let mut generation =
            session.generate(&tokens[..=last], Sampling::default()).unwrap().stop_at(&[]);
        generation.next().unwrap().unwrap_or_else(|error| panic!("{error}\n{options:?}"));
        generation.logits().to_vec()
    };
    (first..tokens.len()).map(row).collect()
}

/// NaN, which no bound admits, if either side has one.
pub fn largest_difference(a: &[Vec<f32>], b: &[Vec<f32>]) -> f32 {
    let a = a.concat();
    let b = b.concat();
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap()
}

pub fn bits(rows: &[Vec<f32>]) -> Vec<u32> {
    rows.iter().flatten().map(|logit| logit.to_bits()).collect()
}

/// `forebay`, behind the emulator that `FOREBAY_RUNNER` names, if these tests run under one.
pub fn program() -> Command {
    let runner = std::env::var_os("FOREBAY_RUNNER").filter(|runner| !runner.is_empty());
    let mut words = runner.into_iter().chain([env!("CARGO_BIN_EXE_forebay").into()]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
}

/// `forebay VERB PATH FLAGS`, with the flags split at spaces.
pub fn forebay(verb: &str, path: impl AsRef<OsStr>, flags: &str) -> Command {
    let mut command = program();
    command.arg(verb).arg(path).args(flags.split_whitespace());
    // Else the clock would decide what is drafted, and the machine's load what a test sees.
    command.env("FOREBAY_ROW_COST", "0.05");
    command
}

/// The same command under `ulimit LIMIT`.
pub fn under_ulimit(limit: &str, command: &Command) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("ulimit {limit} && exec \"$@\""), "sh"]);
    shell.arg(command.get_program()).args(command.get_args());
    shell.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    shell
}

/// The object that a command prints with `--json`.
pub fn json(command: &mut Command) -> Value {
    let output = command.arg("--json").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// Holds that a command ended with `status` and an error that has all of `words`, and returns it.
#[track_caller]
pub fn assert_refused(output: &Output, status: i32, words: &[&str]) -> String {
    let message = String::from_utf8_lossy(&output.stderr).into_owned();
    assert_eq!(output.status.code(), Some(status), "{message}");
    assert!(message.contains("error: ") && !message.contains("panicked"), "{message}");
    for word in words {
        assert!(message.contains(word), "no `{word}` in: {message}");
    }
    message
}

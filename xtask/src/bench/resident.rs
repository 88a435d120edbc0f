//! Forebay beside llama.cpp with all the weights in memory: decode, decode at depth, and a prompt.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::ValueEnum;

use super::figures::{Figures, Section};
use super::forebay::{Forebay, ForebayFlags, Model, Prompt, Workload};
use super::peers::{Peers, llama_speed};
use super::probe::{Probe, ProbeFlag};
use super::samples::Samples;
use super::tuned::Tuned;
use super::{process, table};

const DEPTH: usize = 2048;
const PROMPT_TOKENS: usize = 512;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    forebay: ForebayFlags,
    #[command(flatten)]
    peers: Peers,
    #[command(flatten)]
    probe: ProbeFlag,
    /// The weights to run
    #[arg(long, value_delimiter = ',', default_value = "bf16,q8_0,q4_k_m,wide")]
    weights: Vec<Weights>,
    /// The tests to run
    #[arg(long, value_delimiter = ',', default_value = "decode,deep,prompt")]
    tests: Vec<Test>,
    /// Rounds of the decode and prompt tests
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// Rounds of the deep test, each of which first computes 2,048 tokens
    #[arg(long, default_value_t = 1)]
    deep_rounds: usize,
    /// Tokens that each decode is timed over
    #[arg(long, default_value_t = 48)]
    tokens: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Weights {
    /// Forebay reads the model's own files, and llama.cpp their BF16 GGUF
    Safetensors,
    Bf16,
    #[value(name = "q8_0")]
    Q8,
    #[value(name = "q4_k_m")]
    Q4,
    /// Random weights of hidden size 2,048 in Q4_K_M
    Wide,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Test {
    /// Decode from an empty context
    Decode,
    /// Decode after 2,048 tokens
    Deep,
    /// A prompt of 512 tokens
    Prompt,
}

/// One model in the form that each side reads.
struct Files {
    label: &'static str,
    ours: PathBuf,
    theirs: PathBuf,
}

pub fn run(args: &Args, figures: &Figures) -> Result<()> {
    args.peers.llama("llama-bench")?;
    let (forebay, model) = args.forebay.prepare()?;
    let probe = args.probe.prepare(forebay.threads)?;
    let files = args.weights.iter().map(|weights| weights.files(&args.peers, &model));
    let mut rows = Vec::new();
    for files in files.collect::<Result<Vec<_>>>()? {
        let loading = best_loading(&args.peers, &files, forebay.threads)?;
        for &test in &args.tests {
            rows.push(measure(args, &forebay, &probe, &files, test, &loading)?);
        }
    }
    let caption = format!("{}, {} threads, in tokens a second", model.name, forebay.threads);
    let header = [
        "weights",
        "test",
        "Forebay",
        "llama.cpp",
        "ratio",
        "its flags",
        "memory GB/s",
        "% of that",
    ];
    let table = table::markdown(header, rows.into_iter());
    figures.record(Section::Resident, &format!("{caption}:\n\n{table}"))
}

impl Weights {
    fn files(self, peers: &Peers, model: &Model) -> Result<Files> {
        let (label, theirs) = match self {
            Self::Safetensors => ("safetensors", peers.gguf(model, "BF16")?),
            Self::Bf16 => ("BF16", peers.gguf(model, "BF16")?),
            Self::Q8 => ("Q8_0", peers.gguf(model, "Q8_0")?),
            Self::Q4 => ("Q4_K_M", peers.gguf(model, "Q4_K_M")?),
            Self::Wide => ("Q4_K_M, width 2,048", peers.wide_stand_in()?),
        };
        let ours = if self == Self::Safetensors { &model.folder } else { &theirs }.clone();
        Ok(Files { label, ours, theirs })
    }
}

impl Test {
    fn label(self) -> String {
        match self {
            Self::Decode => "decode".into(),
            Self::Deep => format!("decode after {DEPTH}"),
            Self::Prompt => format!("prompt of {PROMPT_TOKENS}"),
        }
    }

    /// The same work for Forebay, and in `llama-bench`'s flags.
    fn work(self, model: &Path, tokens: usize) -> (Workload<'_>, String) {
        let (prompt, decoded, flags) = match self {
            Self::Decode => (1, tokens, format!("-p 0 -n {tokens}")),
            Self::Deep => (DEPTH, tokens, format!("-p 0 -n {tokens} -d {DEPTH}")),
            Self::Prompt => (PROMPT_TOKENS, 0, format!("-p {PROMPT_TOKENS} -n 0")),
        };
        // Forebay's first token comes from prefill.
        let new_tokens = decoded + 1;
        let context = prompt + decoded + 1;
        (
            Workload {
                model,
                prompt: Prompt::Tokens(prompt),
                new_tokens,
                context,
                cap_bytes: None,
            },
            flags,
        )
    }
}

/// Whether llama.cpp decodes faster from a mapping or from its own copy of the weights.
fn best_loading(peers: &Peers, files: &Files, threads: usize) -> Result<String> {
    eprintln!("{}: how llama.cpp loads it", files.label);
    let mut loading = Tuned::new(["-lm mmap", "-lm none"].map(String::from));
    loading.round(|flags| time_llama(peers, files, &format!("-t {threads} -p 0 -n 24 {flags}")))?;
    Ok(loading.flags().into())
}

fn time_llama(peers: &Peers, files: &Files, flags: &str) -> Result<Option<f64>> {
    llama_speed(&process::run(&mut peers.llama_bench(&files.theirs, flags)?)?).map(Some)
}

fn measure(
    args: &Args,
    forebay: &Forebay,
    probe: &Probe,
    files: &Files,
    test: Test,
    loading: &str,
) -> Result<[String; 8]> {
    let (workload, work) = test.work(&files.ours, args.tokens);
    let touched_bytes = forebay.bytes_per_token(&workload)?;
    let mut llama = Tuned::new(["on", "off"].map(|flash| format!("{loading} -fa {flash}")));
    let [mut ours, mut bandwidths, mut shares] = <[Samples; 3]>::default();
    for round in 1..=if test == Test::Deep { args.deep_rounds } else { args.rounds } {
        eprintln!("{}: {}, round {round}", files.label, test.label());
        let report = forebay.run(&workload)?;
        if test == Test::Prompt {
            ours.push(report.prefill_tokens_per_second);
        } else {
            let speed = report.decode_tokens_per_second;
            let bandwidth = probe.bandwidth()?;
            ours.push(speed);
            bandwidths.push(bandwidth / 1e9);
            // A dense model touches its buffers too, which stay in the caches.
            let read_bytes = touched_bytes.min(report.weight_bytes);
            shares.push(100.0 * speed * read_bytes as f64 / bandwidth);
        }
        llama.round(|flags| {
            time_llama(&args.peers, files, &format!("-t {} {work} {flags}", forebay.threads))
        })?;
    }
    Ok([
        files.label.into(),
        test.label(),
        ours.to_string(),
        llama.speeds.to_string(),
        ours.ratio_to(&llama.speeds),
        format!("`{}`", llama.flags()),
        format!("{bandwidths:.0}"),
        format!("{shares:.0}"),
    ])
}

//! The speed-up of a decode step on many cores, counted from the executor's tiles and not timed, for
//! Qwen3-30B-A3B's shape. `docs/benchmarks.md` gives the method.
//!
//! Its layers are all alike, so sparse stand-ins of one layer and of two give the count for 48.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use super::figures::{Figures, Section};
use super::{program, random_gguf, table};
use crate::workspace;

const LAYERS: u32 = 48;
const HIDDEN: u64 = 2048;
const HEADS: u64 = 32;
const KV_HEADS: u64 = 4;
const HEAD_DIM: u64 = 128;
const EXPERTS: u64 = 128;
const EXPERT_HIDDEN: u64 = 768;
const VOCABULARY: u64 = 151_936;

const TOKENS: u32 = 16_384;
const TARGET_CORES: u32 = 16;
const TARGET: f64 = 12.0;

/// In multiply-adds: 2 microseconds, on a core that does 25 billion a second.
const BARRIER: f64 = 50_000.0;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The numbers of cores
    #[arg(long, value_delimiter = ',', default_value = "2,8,16,32")]
    #[arg(value_parser = clap::value_parser!(u32).range(2..=256))]
    cores: Vec<u32>,
    /// The tokens before the step
    #[arg(long, default_value_t = TOKENS, value_parser = clap::value_parser!(u32).range(..40_960))]
    tokens: u32,
    /// `host/benches/cores.rs`, already built [default: build it]
    #[arg(long, value_name = "PATH")]
    program: Option<PathBuf>,
}

/// In multiply-adds, but for the barriers.
#[derive(Clone, Copy, Default)]
struct Count {
    work: f64,
    critical_path: f64,
    barriers: f64,
}

impl Count {
    fn plus(self, times: f64, other: Self) -> Self {
        Self {
            work: self.work + times * other.work,
            critical_path: self.critical_path + times * other.critical_path,
            barriers: self.barriers + times * other.barriers,
        }
    }

    fn length(self, barrier: f64) -> f64 {
        self.critical_path + barrier * self.barriers
    }
}

/// For each number of cores and each kind of operation.
#[derive(Default)]
struct Counts(BTreeMap<(u32, String), Count>);

impl Counts {
    /// Adds what the program has printed, so many times.
    fn add(&mut self, times: f64, printed: &str) -> Result<()> {
        for line in printed.lines() {
            let [cores, kind, work, path, barriers] = Vec::from_iter(line.split(' '))[..] else {
                bail!("the program printed `{line}`, which is no count");
            };
            let more = Count {
                work: work.parse()?,
                critical_path: path.parse()?,
                barriers: barriers.parse()?,
            };
            let count = self.0.entry((cores.parse()?, kind.to_owned())).or_default();
            *count = count.plus(times, more);
        }
        Ok(())
    }

    fn sum(&self, cores: u32, is_wanted: fn(&str) -> bool) -> Count {
        let wanted = self.0.iter().filter(|((on, kind), _)| *on == cores && is_wanted(kind));
        wanted.fold(Count::default(), |sum, (_, &count)| sum.plus(1.0, count))
    }

    /// Over one core's work, so that what only several cores do is no gain.
    fn speed_up(&self, cores: u32, barrier: f64, is_wanted: fn(&str) -> bool) -> f64 {
        self.sum(1, is_wanted).work / self.sum(cores, is_wanted).length(barrier)
    }
}

pub fn run(args: &Args, figures: &Figures) -> Result<()> {
    // The host's speed is in no figure.
    let program = args.program.clone().map_or_else(|| program::build("cores", "dev"), Ok)?;
    let folder = tempfile::tempdir_in(workspace::target())?;
    let model = folder.path().join("stand-in.gguf");
    let mut all_cores = [&[1], &args.cores[..]].concat();
    all_cores.sort_unstable();
    all_cores.dedup();

    let mut counts = Counts::default();
    // The step of one layer, and 47 times what a second layer adds.
    for (layers, times) in [(1, 2.0 - f64::from(LAYERS)), (2, f64::from(LAYERS) - 1.0)] {
        write_stand_in(&model, layers)
            .with_context(|| format!("cannot write {}", model.display()))?;
        let mut command = Command::new(&program);
        command.arg(&model).arg(args.tokens.to_string());
        command.args(all_cores.iter().map(u32::to_string));
        let output =
            command.output().with_context(|| format!("cannot run {}", program.display()))?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        counts.add(times, &String::from_utf8(output.stdout)?)?;
    }

    let is_attention: fn(&str) -> bool = |kind| kind == "Attention";
    let is_gemv: fn(&str) -> bool = |kind| kind.ends_with("MatMul");
    let is_small: fn(&str) -> bool = |kind| kind != "Attention" && !kind.ends_with("MatMul");
    let row = |&cores: &u32| {
        let whole = counts.sum(cores, |_| true);
        let speed_up = |barrier, kinds| format!("{:.1}x", counts.speed_up(cores, barrier, kinds));
        let small_share = counts.sum(cores, is_small).length(BARRIER) / whole.length(BARRIER);
        [
            cores.to_string(),
            speed_up(BARRIER, |_| true),
            speed_up(BARRIER, is_attention),
            speed_up(BARRIER, is_gemv),
            format!("{:.0}%", 100.0 * small_share),
            format!("{:.0}", whole.barriers),
            speed_up(0.0, |_| true),
            speed_up(4.0 * BARRIER, |_| true),
        ]
    };
    let header = [
        "cores",
        "speed-up",
        "of attention",
        "of GEMVs",
        "path in small operations",
        "barriers",
        "if they were free",
        "at 4 times their cost",
    ];
    let work = counts.sum(1, |_| true).work / 1e9;
    let caption =
        format!("After {} tokens, one core does {work:.1} billion multiply-adds", args.tokens);
    let table = table::markdown(header, all_cores[1..].iter().map(row));
    figures.record(Section::Cores, &format!("{caption}:\n\n{table}"))?;
    if args.tokens == TOKENS && all_cores.contains(&TARGET_CORES) {
        let reached = counts.speed_up(TARGET_CORES, BARRIER, |_| true);
        ensure!(reached >= TARGET, "{TARGET_CORES} cores reach {reached:.2}x, and not {TARGET}x");
    }
    Ok(())
}

/// A GGUF file in Q4_K, with norms and routers in F32. All its weights are a hole.
fn write_stand_in(path: &Path, layers: u64) -> Result<()> {
    let mut tensors = vec![
        ("token_embd".to_owned(), vec![HIDDEN, VOCABULARY]),
        ("output".to_owned(), vec![HIDDEN, VOCABULARY]),
        ("output_norm".to_owned(), vec![HIDDEN]),
    ];
    for layer in 0..layers {
        let mut add = |names: &[&str], shape: &[u64]| {
            let named = |name| (format!("blk.{layer}.{name}"), shape.to_vec());
            tensors.extend(names.iter().map(named));
        };
        add(&["attn_norm", "ffn_norm"], &[HIDDEN]);
        add(&["attn_q_norm", "attn_k_norm"], &[HEAD_DIM]);
        add(&["attn_q"], &[HIDDEN, HEADS * HEAD_DIM]);
        add(&["attn_k", "attn_v"], &[HIDDEN, KV_HEADS * HEAD_DIM]);
        add(&["attn_output"], &[HEADS * HEAD_DIM, HIDDEN]);
        add(&["ffn_gate_inp"], &[HIDDEN, EXPERTS]);
        add(&["ffn_gate_exps", "ffn_up_exps"], &[HIDDEN, EXPERT_HIDDEN, EXPERTS]);
        add(&["ffn_down_exps"], &[EXPERT_HIDDEN, HIDDEN, EXPERTS]);
    }
    let metadata = vec![
        random_gguf::text("general.architecture", "qwen3moe"),
        random_gguf::text("tokenizer.ggml.model", "none"),
        random_gguf::float("qwen3moe.attention.layer_norm_rms_epsilon", 1e-6),
        random_gguf::count("qwen3moe.context_length", 40_960),
        random_gguf::count("qwen3moe.block_count", layers),
        random_gguf::count("qwen3moe.vocab_size", VOCABULARY),
        random_gguf::count("qwen3moe.embedding_length", HIDDEN),
        random_gguf::count("qwen3moe.feed_forward_length", 6144),
        random_gguf::count("qwen3moe.attention.head_count", HEADS),
        random_gguf::count("qwen3moe.attention.head_count_kv", KV_HEADS),
        random_gguf::count("qwen3moe.attention.key_length", HEAD_DIM),
        random_gguf::count("qwen3moe.expert_count", EXPERTS),
        random_gguf::count("qwen3moe.expert_used_count", 8),
        random_gguf::count("qwen3moe.expert_feed_forward_length", EXPERT_HIDDEN),
    ];
    let (header, data_bytes) = random_gguf::header(metadata, &tensors, |name, shape| {
        let values: u64 = shape.iter().product();
        let is_f32 = shape.len() == 1 || name.ends_with("ffn_gate_inp");
        if is_f32 { (0, 4 * values) } else { (12, values / 256 * 144) }
    });
    let mut file = File::create(path)?;
    file.write_all(&header)?;
    Ok(file.set_len(header.len() as u64 + data_bytes)?)
}

//! Runs a sparse stand-in for a checkpoint of 400 GB, with little memory and few descriptors.
//!
//! Its embedding, norms, routers and head are random, so tokens take real routes. All else is holes
//! in the files: that proves the scale of headers, plan and tables, and says nothing of disk speed.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};

use super::forebay::install;
use super::process;
use super::table::{self, mebibytes};
use crate::workspace;

const LAYERS: u64 = 96;
const EXPERTS: u64 = 512;
const SHARDS: usize = 300;
const WIDTH: u64 = 2048;
const EXPERT_WIDTH: u64 = 672;
const HEAD_DIM: u64 = 128;
const KV_HEADS: u64 = 2;
const VOCABULARY: u64 = 4096;

const MEMORY_BYTES: u64 = 2 << 30;
const DESCRIPTORS: u32 = 256;
const MOST_START_SECONDS: f64 = 5.0;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Where the stand-in is written, or already lies [default: under the target folder]
    #[arg(long, value_name = "DIR")]
    folder: Option<PathBuf>,
    /// The binary to measure [default: a fresh `cargo install` under the target folder]
    #[arg(long, value_name = "PATH")]
    forebay: Option<PathBuf>,
    /// The tokens to generate
    #[arg(short = 'n', long, default_value_t = 4)]
    tokens: usize,
}

pub fn run(args: &Args) -> Result<()> {
    let binary = args.forebay.clone().map_or_else(install, Ok)?;
    let folder = args.folder.clone().unwrap_or_else(|| workspace::target().join("bench/giant"));
    if !folder.join("config.json").exists() {
        write(&folder).with_context(|| format!("cannot write {}", folder.display()))?;
    }
    let generate = |tokens: usize| {
        let mut command = Command::new("sh");
        command.args(["-c", &format!("ulimit -n {DESCRIPTORS} && exec \"$@\""), "sh"]);
        command.arg(&binary).arg("run").arg(&folder);
        command.args(["--json", "--ignore-eos", "--no-speculation", "--tokens", "1,2"]);
        command.args(["--memory", &MEMORY_BYTES.to_string(), "-n", &tokens.to_string()]);
        process::run(&mut command)
    };
    // A run without a step does all that precedes the first one, and then ends as well.
    let start_seconds = generate(0)?.check()?.seconds;
    let report: Value = generate(args.tokens)?.json()?;
    let number = |key: &str| report[key].as_f64().unwrap_or(f64::NAN);
    let tiers = report["peak_bytes"].as_object().context("the report has no peaks")?;
    let peak_bytes: u64 = tiers.values().filter_map(Value::as_u64).sum();

    let row = [
        format!("{:.0}", number("weight_bytes") / 1e9),
        format!("{start_seconds:.2}"),
        format!("{:.2}", number("decode_tokens_per_second")),
        format!("{:.1}", number("disk_bytes_per_token") / 1e9),
        format!("{:.0}", mebibytes(peak_bytes)),
    ];
    let header =
        ["weights, GB", "to the first step, s", "tokens/s", "read a token, GB", "peak, MiB"];
    print!("{}", table::markdown(header, [row].into_iter()));
    ensure!(
        report["tokens"].as_array().is_some_and(|made| made.len() == args.tokens),
        "tokens are missing"
    );
    ensure!(peak_bytes <= MEMORY_BYTES, "the peak is over the budget");
    ensure!(start_seconds <= MOST_START_SECONDS, "the start took over {MOST_START_SECONDS} s");
    Ok(())
}

/// A BF16 tensor.
struct Tensor {
    name: String,
    shape: Vec<u64>,
    is_random: bool,
}

/// Those of a Qwen3-MoE, with a tensor for each matrix of each expert.
fn tensors() -> Vec<Tensor> {
    let mut all = Vec::new();
    let mut add = |name: &str, shape: &[u64], is_random| {
        all.push(Tensor { name: format!("{name}.weight"), shape: shape.into(), is_random });
    };
    add("model.embed_tokens", &[VOCABULARY, WIDTH], true);
    for layer in 0..LAYERS {
        let mut add = |name: &str, shape: &[u64], is_random| {
            add(&format!("model.layers.{layer}.{name}"), shape, is_random)
        };
        add("input_layernorm", &[WIDTH], true);
        for (name, rows) in
            [("q", WIDTH), ("k", KV_HEADS * HEAD_DIM), ("v", KV_HEADS * HEAD_DIM), ("o", WIDTH)]
        {
            add(&format!("self_attn.{name}_proj"), &[rows, WIDTH], false);
        }
        add("self_attn.q_norm", &[HEAD_DIM], true);
        add("self_attn.k_norm", &[HEAD_DIM], true);
        add("post_attention_layernorm", &[WIDTH], true);
        add("mlp.gate", &[EXPERTS, WIDTH], true);
        for expert in 0..EXPERTS {
            add(&format!("mlp.experts.{expert}.gate_proj"), &[EXPERT_WIDTH, WIDTH], false);
            add(&format!("mlp.experts.{expert}.up_proj"), &[EXPERT_WIDTH, WIDTH], false);
            add(&format!("mlp.experts.{expert}.down_proj"), &[WIDTH, EXPERT_WIDTH], false);
        }
    }
    add("model.norm", &[WIDTH], true);
    add("lm_head", &[VOCABULARY, WIDTH], true);
    all
}

fn write(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    let (tensors, mut weight_map, mut noise) = (tensors(), Map::new(), Noise(1));
    for shard in 0..SHARDS {
        let name = format!("model-{:05}-of-{SHARDS:05}.safetensors", shard + 1);
        let share = &tensors[shard * tensors.len() / SHARDS..(shard + 1) * tensors.len() / SHARDS];
        write_shard(&folder.join(&name), share, &mut noise)?;
        weight_map.extend(share.iter().map(|tensor| (tensor.name.clone(), name.as_str().into())));
    }
    fs::write(
        folder.join("model.safetensors.index.json"),
        json!({"weight_map": weight_map}).to_string(),
    )?;
    let config = json!({
        "model_type": "qwen3_moe",
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": WIDTH / HEAD_DIM,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_DIM,
        "num_experts": EXPERTS,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": EXPERT_WIDTH,
    });
    // Last, because it marks the folder as whole.
    Ok(fs::write(folder.join("config.json"), config.to_string())?)
}

fn write_shard(path: &Path, tensors: &[Tensor], noise: &mut Noise) -> Result<()> {
    let (mut header, mut extents, mut end) = (Map::new(), Vec::new(), 0);
    for Tensor { name, shape, is_random } in tensors {
        let start = end;
        end += 2 * shape.iter().product::<u64>();
        header.insert(
            name.clone(),
            json!({"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}),
        );
        extents.extend(is_random.then_some(start..end));
    }
    let header = Value::from(header).to_string();
    let header = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
    let file = File::create(path)?;
    file.write_all_at(&header, 0)?;
    for extent in extents {
        let bytes = Vec::from_iter(extent.clone().step_by(2).flat_map(|_| noise.bf16()));
        file.write_all_at(&bytes, header.len() as u64 + extent.start)?;
    }
    Ok(file.set_len(header.len() as u64 + end)?)
}

/// A xorshift generator.
struct Noise(u64);

impl Noise {
    /// A number of either sign, from 1/8 to 1/2 in size.
    fn bf16(&mut self) -> [u8; 2] {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        ((self.0 >> 32) as u16 & 0x80ff | 0x3e00).to_le_bytes()
    }
}

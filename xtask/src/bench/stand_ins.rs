//! Sparse checkpoints with the real shapes of very large models. They take a few MB of disk.
//!
//! The sizes are those of each model's published `config.json`.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::Result;
use serde_json::{Map, Value, json};

/// As transformers cuts them.
const SHARD_BYTES: u64 = 5_000_000_000;

pub fn configs() -> [(&'static str, Value); 2] {
    let llama = json!({
        "model_type": "llama", "num_hidden_layers": 126, "hidden_size": 16_384,
        "intermediate_size": 53_248, "num_attention_heads": 128, "num_key_value_heads": 8,
        "head_dim": 128, "vocab_size": 128_256, "max_position_embeddings": 131_072,
        "rope_theta": 500_000.0, "tie_word_embeddings": false,
        "rope_scaling": {
            "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    });
    let qwen = json!({
        "model_type": "qwen3_moe", "num_hidden_layers": 94, "hidden_size": 4096,
        "intermediate_size": 12_288, "num_attention_heads": 64, "num_key_value_heads": 4,
        "head_dim": 128, "vocab_size": 151_936, "max_position_embeddings": 40_960,
        "rope_theta": 1_000_000.0, "tie_word_embeddings": false, "num_experts": 128,
        "num_experts_per_tok": 8, "moe_intermediate_size": 1536, "norm_topk_prob": true,
    });
    [("Llama-3.1-405B", llama), ("Qwen3-235B-A22B", qwen)]
}

fn tensors(config: &Value) -> Vec<(String, Vec<u64>)> {
    let size = |key: &str| config[key].as_u64().unwrap_or(0);
    let width = size("hidden_size");
    let head = size("head_dim");
    let experts = size("num_experts");
    let [queries, keys] =
        ["num_attention_heads", "num_key_value_heads"].map(|key| size(key) * head);
    let feed_forward = |name: &str, hidden: u64| {
        [("gate", [hidden, width]), ("up", [hidden, width]), ("down", [width, hidden])]
            .map(|(part, shape)| (format!("{name}.{part}_proj"), shape.to_vec()))
    };
    let named = |(name, shape): (&str, &[u64])| (name.to_owned(), shape.to_vec());

    let mut layer = Vec::from(
        [
            ("input_layernorm", &[width][..]),
            ("self_attn.q_proj", &[queries, width]),
            ("self_attn.k_proj", &[keys, width]),
            ("self_attn.v_proj", &[keys, width]),
            ("self_attn.o_proj", &[width, queries]),
            ("post_attention_layernorm", &[width]),
        ]
        .map(named),
    );
    if experts == 0 {
        layer.extend(feed_forward("mlp", size("intermediate_size")));
    } else {
        layer.extend(
            [
                ("self_attn.q_norm", &[head][..]),
                ("self_attn.k_norm", &[head]),
                ("mlp.gate", &[experts, width]),
            ]
            .map(named),
        );
        let expert =
            |index| feed_forward(&format!("mlp.experts.{index}"), size("moe_intermediate_size"));
        layer.extend((0..experts).flat_map(expert));
    }
    let table = [size("vocab_size"), width];
    let mut all = Vec::from(
        [("model.embed_tokens", &table[..]), ("lm_head", &table), ("model.norm", &[width])]
            .map(named),
    );
    for index in 0..size("num_hidden_layers") {
        all.extend(
            layer
                .iter()
                .map(|(name, shape)| (format!("model.layers.{index}.{name}"), shape.clone())),
        );
    }
    all
}

/// Writes a sharded BF16 checkpoint into `folder`, and returns its number of parameters.
pub fn write(folder: &Path, config: &Value) -> Result<u64> {
    let bytes = total_bytes(&tensors(config));
    write_shards(folder, config, bytes.div_ceil(SHARD_BYTES), |_| false).map(|()| bytes / 2)
}

fn total_bytes(tensors: &[(String, Vec<u64>)]) -> u64 {
    tensors.iter().map(|(_, shape)| 2 * shape.iter().product::<u64>()).sum()
}

/// The same in so many `shards`, with noise in the tensors that `is_random` picks.
pub fn write_shards(
    folder: &Path,
    config: &Value,
    shards: u64,
    is_random: fn(&str) -> bool,
) -> Result<()> {
    fs::create_dir_all(folder)?;
    let tensors = tensors(config);
    let all_bytes = total_bytes(&tensors);
    let mut tensors = tensors.into_iter();
    let mut index = Map::new();
    let mut written = 0;
    let mut noise = Noise(1);
    for number in 1..=shards {
        let file = format!("model-{number:05}-of-{shards:05}.safetensors");
        let mut header = Map::new();
        let mut random = Vec::new();
        let mut end = 0;
        while written + end < all_bytes * number / shards
            && let Some((name, shape)) = tensors.next()
        {
            let start = end;
            end += 2 * shape.iter().product::<u64>();
            random.extend(is_random(&name).then_some(start..end));
            let entry = json!({"dtype": "BF16", "shape": shape, "data_offsets": [start, end]});
            header.insert(format!("{name}.weight"), entry);
            index.insert(format!("{name}.weight"), file.as_str().into());
        }
        let header = serde_json::to_vec(&header)?;
        let shard = File::create(folder.join(file))?;
        let header = [&(header.len() as u64).to_le_bytes()[..], &header].concat();
        shard.write_all_at(&header, 0)?;
        for extent in random {
            let bytes = Vec::from_iter(extent.clone().step_by(2).flat_map(|_| noise.bf16()));
            shard.write_all_at(&bytes, header.len() as u64 + extent.start)?;
        }
        shard.set_len(header.len() as u64 + end)?;
        written += end;
    }
    fs::write(
        folder.join("model.safetensors.index.json"),
        json!({"weight_map": index}).to_string(),
    )?;
    // Last, because it marks the folder as whole.
    Ok(fs::write(folder.join("config.json"), config.to_string())?)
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

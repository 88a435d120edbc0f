//! Sparse checkpoints with the real shapes of very large models. They take a few MB of disk.
//!
//! The sizes are those of each model's published `config.json`.

use std::fs::{self, File};
use std::io::Write;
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
    let (width, head, experts) = (size("hidden_size"), size("head_dim"), size("num_experts"));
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
    fs::create_dir_all(folder)?;
    let (mut index, mut parameters) = (Map::new(), 0);
    let mut tensors = tensors(config).into_iter().peekable();
    for number in 1.. {
        let (file, mut header, mut end) = (format!("model-{number:05}.safetensors"), Map::new(), 0);
        while end < SHARD_BYTES
            && let Some((name, shape)) = tensors.next()
        {
            let (name, start) = (format!("{name}.weight"), end);
            end += 2 * shape.iter().product::<u64>();
            header.insert(
                name.clone(),
                json!({"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}),
            );
            index.insert(name, file.as_str().into());
        }
        let (header, mut shard) = (serde_json::to_vec(&header)?, File::create(folder.join(file))?);
        shard.write_all(&[&(header.len() as u64).to_le_bytes()[..], &header].concat())?;
        shard.set_len(8 + header.len() as u64 + end)?;
        parameters += end / 2;
        if tensors.peek().is_none() {
            break;
        }
    }
    fs::write(
        folder.join("model.safetensors.index.json"),
        json!({"weight_map": index}).to_string(),
    )?;
    fs::write(folder.join("config.json"), config.to_string())?;
    Ok(parameters)
}

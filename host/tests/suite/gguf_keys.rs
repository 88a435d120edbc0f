//! GGUF keys that llama.cpp or Ollama obeys: each is applied, or refused by name.

use std::path::{Path, PathBuf};

use forebay::Model;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fixture::{self, Fixture, bits, forebay, largest_difference, logits, options, scratch};
use crate::rewrite::{Gguf, Tensor, configure};

/// A GGUF in a folder of its own.
struct Saved {
    _folder: TempDir,
    path: PathBuf,
}

fn gguf_of(fixture: &str) -> Gguf {
    Gguf::read(&Fixture::named(fixture).gguf().unwrap())
}

/// A value's type code, and its bytes.
fn encoded(value: &Value) -> (u32, Vec<u8>) {
    let length = |count: usize| (count as u64).to_le_bytes();
    match value {
        Value::Bool(flag) => (7, vec![u8::from(*flag)]),
        Value::String(text) => (8, [&length(text.len()), text.as_bytes()].concat()),
        Value::Array(items) => {
            let head = [&encoded(&items[0]).0.to_le_bytes()[..], &length(items.len())].concat();
            (9, head.into_iter().chain(items.iter().flat_map(|it| encoded(it).1)).collect())
        }
        number => match number.as_u64() {
            Some(whole) => (4, (whole as u32).to_le_bytes().into()),
            None => (6, (number.as_f64().unwrap() as f32).to_le_bytes().into()),
        },
    }
}

fn save(mut gguf: Gguf, more_keys: &Value) -> Saved {
    for (key, value) in more_keys.as_object().unwrap() {
        let (type_code, bytes) = encoded(value);
        gguf.add_key(key, type_code, &bytes);
    }
    let folder = scratch();
    // Ollama's files have no extension.
    let path = folder.path().join("sha256-0123");
    gguf.write(&path, 32);
    Saved { _folder: folder, path }
}

/// Of a position past the fixtures' sliding windows.
fn late_logits(model: &Path) -> Vec<Vec<f32>> {
    logits(model, &options(), &Fixture::named("llama").tokens[..30], 29)
}

#[test]
fn a_key_that_is_not_applied_is_refused_by_name() {
    for (fixture, key, value) in [
        ("llama", "prism.hadamard.version", json!(1)),
        ("qwen3-moe", "prism.hadamard.weight_names", json!(["output.weight"])),
        ("qwen3-moe", "qwen3moe.expert_group_count", json!(2)),
        ("gpt-oss", "gpt-oss.rope.freq_base_swa", json!(50.0)),
        ("gpt-oss", "gpt-oss.attention.sliding_window_pattern", json!([true])),
        ("glm4-moe", "glm4moe.rope.dimension_sections", json!([1, 0, 0, 1])),
    ] {
        let saved = save(gguf_of(fixture), &json!({key: value}));
        let error = Model::open(&saved.path).unwrap_err().to_string();
        assert!(error.contains(key), "{error}");
    }
    let mut gguf = gguf_of("llama");
    let scale = Tensor { dtype: "F16".into(), shape: vec![1], bytes: vec![0, 0x40] };
    gguf.add_f16("output.scale".into(), scale);
    let error = Model::open(&save(gguf, &json!({})).path).unwrap_err().to_string();
    assert!(error.contains("output.scale"), "{error}");
}

#[test]
fn keys_that_change_nothing_are_accepted() {
    let keys = json!({
        "gpt-oss.expert_group_count": 1,
        "gpt-oss.rope.freq_base_swa": 1000.0,
        "gpt-oss.attention.sliding_window_pattern": 2,
        "gpt-oss.pooling_type": 0,
        "quantize.imatrix.file": "imatrix.dat",
    });
    let found = late_logits(&save(gguf_of("gpt-oss"), &keys).path);
    assert!(bits(&found) == bits(&late_logits(&Fixture::named("gpt-oss").gguf().unwrap())));
}

#[test]
fn a_pattern_of_sliding_windows_acts_as_layer_types_do() {
    for (fixture, pattern, slides) in [
        ("gpt-oss", json!(1), &[false, false][..]),
        ("gpt-oss", json!([false, true]), &[false, true]),
        ("gemma3", json!(0), &[true; 6]),
        ("gemma3", json!([0, 1, 1, 0, 1, 1]), &[false, true, true, false, true, true]),
    ] {
        let original = Fixture::named(fixture).safetensors().unwrap();
        let usual = late_logits(original.path());
        let name = |&slides| if slides { "sliding_attention" } else { "full_attention" };
        configure(original.path(), "layer_types", slides.iter().map(name).collect());
        let expected = late_logits(original.path());

        let key = format!("{fixture}.attention.sliding_window_pattern");
        let found = late_logits(&save(gguf_of(fixture), &json!({key: pattern})).path);
        let [error, effect] = [found, usual].map(|it| largest_difference(&it, &expected));
        assert!(error < effect / 4.0, "{pattern}: off by {error}, and by {effect} if ignored");
    }
}

#[test]
fn suppressed_tokens_are_never_drawn() {
    let answer = |keys: Value| {
        let saved = save(gguf_of("llama"), &keys);
        let flags = "--tokens 5,6,7 -n 4 --ignore-eos --memory 256MiB";
        fixture::json(&mut forebay("run", &saved.path, flags))["tokens"].take()
    };
    assert_ne!(answer(json!({})), json!([9, 9, 9, 9]));
    // The list goes on past the model's 101 tokens.
    let others = Vec::from_iter((0..5000).filter(|&token| token != 9));
    assert_eq!(answer(json!({"tokenizer.ggml.suppress_tokens": others})), json!([9, 9, 9, 9]));
}

/// The fixture's layers over and over, with `keys` in the place of its context, epsilon and RoPE.
fn gemma3(layers: usize, keys: Value) -> Saved {
    let mut gguf = gguf_of("gemma3");
    for layer in 6..layers {
        let prefix = format!("blk.{}.", layer % 6);
        for mut tensor in gguf_of("gemma3").tensors {
            if let Some(rest) = tensor.name.strip_prefix(&prefix) {
                tensor.name = format!("blk.{layer}.{rest}");
                gguf.tensors.push(tensor);
            }
        }
    }
    let replaced = "block_count context_length attention.layer_norm_rms_epsilon rope.freq_base \
                    rope.freq_base_swa rope.scaling.type rope.scaling.factor";
    for key in replaced.split(' ') {
        gguf.rename_key(&format!("gemma3.{key}"), &format!("unused.{key}"));
    }
    let keys =
        keys.as_object().unwrap().iter().map(|(key, it)| (format!("gemma3.{key}"), it.clone()));
    save(gguf, &keys.chain([("gemma3.block_count".into(), layers.into())]).collect())
}

#[test]
fn ollamas_gemma_3_gives_the_logits_of_llama_cpps() {
    let early_1b = json!({
        "context_length": 32_768,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "final_logit_softcapping": 30.0,
        "rope.global.freq_base": 500.0,
        "rope.local.freq_base": 50.0,
    });
    for (layers, ollamas, [global, local, factor]) in [
        (6, early_1b, [500.0, 50.0, 1.0]),
        (6, json!({"context_length": 131_072, "mm.tokens_per_image": 256}), [1e6, 1e4, 8.0]),
        (34, json!({"context_length": 8192, "vision.block_count": 27}), [1e6, 1e4, 8.0]),
    ] {
        let usual = json!({
            "context_length": ollamas["context_length"],
            "attention.layer_norm_rms_epsilon": 1e-6,
            "rope.freq_base": global,
            "rope.freq_base_swa": local,
            "rope.scaling.type": "linear",
            "rope.scaling.factor": factor,
        });
        let [expected, found] = [usual, ollamas].map(|it| late_logits(&gemma3(layers, it).path));
        assert!(bits(&found) == bits(&expected), "{layers} layers, factor {factor}");
    }
}

#[test]
fn ollamas_list_of_stop_tokens_is_read() {
    let saved = save(gguf_of("gemma3"), &json!({"tokenizer.ggml.eos_token_ids": [2, 7]}));
    assert_eq!(Model::open(&saved.path).unwrap().stop_tokens(), [2, 7]);
}

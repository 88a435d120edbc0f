//! FP8 whose scales apply to the result of a GEMM, against the same weights in F32. No fixture is 128
//! wide, so each model here is one that is widened and filled with random numbers.

use std::path::Path;

use half::bf16;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fixture::{Fixture, assert_refused, bits, forebay, largest_difference, logits, options};
use crate::rewrite::{Tensor, Tensors, configure, edit_json, edit_tensors};

const WIDTH: u64 = 128;

#[derive(Clone, Copy, PartialEq)]
enum Scales {
    /// As in Ministral 3.
    ByTensor,
    /// As in compressed-tensors' `FP8_DYNAMIC`.
    ByRow,
}

fn e4m3(code: u8) -> f32 {
    let fraction = f32::from(code & 7) / 8.0;
    let magnitude = match i32::from(code >> 3 & 15) {
        0 => fraction * 2f32.powi(-6),
        exponent => (1.0 + fraction) * 2f32.powi(exponent - 7),
    };
    if code < 128 { magnitude } else { -magnitude }
}

fn f32_tensor(shape: &[u64], values: impl Iterator<Item = f32>) -> Tensor {
    let bytes = values.flat_map(f32::to_le_bytes).collect();
    Tensor { dtype: "F32".into(), shape: shape.into(), bytes }
}

/// The shape of a language model's tensor, once every size but the vocabulary is [`WIDTH`].
fn widened(name: &str, shape: &[u64]) -> Vec<u64> {
    match shape {
        [_] => vec![WIDTH],
        _ if name.contains("qkv_proj") => vec![3 * WIDTH, WIDTH],
        _ if name.contains("gate_up_proj") => vec![2 * WIDTH, WIDTH],
        _ if name.contains("_proj") => vec![WIDTH, WIDTH],
        _ => vec![shape[0], WIDTH],
    }
}

/// The model in FP8, and in F32.
fn models(fixture: &Fixture, scales: Scales) -> [TempDir; 2] {
    let [quantized, plain] = [(); 2].map(|()| fixture.safetensors().unwrap());
    let mut random = fastrand::Rng::with_seed(1);
    let mut in_fp8 = Tensors::new();
    edit_tensors(plain.path(), |tensors| {
        tensors.retain(|name, _| !name.contains("vision") && !name.contains("projector"));
        for (name, tensor) in tensors {
            let shape = widened(name, &tensor.shape);
            let count = shape.iter().product::<u64>() as usize;
            if !name.ends_with("_proj.weight") {
                let centre = if shape.len() == 1 { 1.0 } else { 0.0 };
                *tensor = f32_tensor(&shape, (0..count).map(|_| centre + random.f32() - 0.5));
                in_fp8.insert(name.clone(), tensor.clone());
                continue;
            }
            let (ending, scale_shape) = match scales {
                Scales::ByTensor => ("_scale_inv", vec![]),
                Scales::ByRow => ("_scale", vec![shape[0], 1]),
            };
            let factors = (0..scale_shape.iter().product::<u64>())
                .map(|_| bf16::from_f32((0.5 + random.f32()) / 1024.0));
            let factors: Vec<_> = factors.collect();
            // 127 is NaN.
            let codes: Vec<_> =
                (0..count).map(|_| random.u8(..127) | random.u8(..2) << 7).collect();
            let groups = codes.chunks(count / factors.len()).zip(&factors);
            let values =
                groups.flat_map(|(codes, by)| codes.iter().map(|&it| e4m3(it) * by.to_f32()));
            *tensor = f32_tensor(&shape, values);

            let bytes = factors.iter().flat_map(|factor| factor.to_le_bytes()).collect();
            let factors = Tensor { dtype: "BF16".into(), shape: scale_shape, bytes };
            if scales == Scales::ByTensor {
                in_fp8.insert(name.replace(".weight", ".activation_scale"), factors.clone());
            }
            in_fp8.insert(format!("{name}{ending}"), factors);
            in_fp8.insert(name.clone(), Tensor { dtype: "F8_E4M3".into(), shape, bytes: codes });
        }
    });
    edit_tensors(quantized.path(), |tensors| *tensors = in_fp8);
    for folder in [&quantized, &plain] {
        edit_json(&folder.path().join("config.json"), widen_config);
    }
    configure(quantized.path(), "quantization_config", stated(scales));
    [quantized, plain]
}

fn widen_config(config: &mut Value) {
    let text = if config["text_config"].is_null() { config } else { &mut config["text_config"] };
    for (key, size) in [
        ("hidden_size", WIDTH),
        ("intermediate_size", WIDTH),
        ("num_attention_heads", 8),
        ("num_key_value_heads", 8),
        ("head_dim", 16),
    ] {
        text[key] = size.into();
    }
}

fn stated(scales: Scales) -> Value {
    let weights = json!({"type": "float", "num_bits": 8, "strategy": "channel", "symmetric": true});
    match scales {
        Scales::ByTensor => {
            json!({"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": null})
        }
        Scales::ByRow => json!({
            "quant_method": "compressed-tensors", "format": "float-quantized",
            "config_groups": {"group_0": {"weights": weights}},
        }),
    }
}

#[test]
fn fp8_by_tensor_or_by_row_matches_its_weights_in_f32() {
    for (name, scales) in [
        ("mistral3-ministral3", Scales::ByTensor),
        ("mistral3-ministral3", Scales::ByRow),
        // Its projections are fused.
        ("phi3", Scales::ByRow),
    ] {
        let fixture = Fixture::named(name);
        let [quantized, plain] = models(&fixture, scales);
        let run = |model: &Path, options| logits(model, &options, &fixture.tokens[..8], 6);
        let found = run(quantized.path(), options());
        let difference = largest_difference(&found, &run(plain.path(), options()));
        assert!(difference < 0.01, "{name}: off by {difference}");
        let on_two_chips = run(quantized.path(), options().chips(2).cores(1));
        assert!(bits(&on_two_chips) == bits(&found), "{name}");
    }
}

#[test]
fn a_scale_for_each_row_of_an_expert_is_refused_by_name() {
    let folder = Fixture::named("deepseek-v3-fp8").safetensors().unwrap();
    let mut scales = String::new();
    edit_tensors(folder.path(), |tensors| {
        let is_of_expert = |name: &&String| name.ends_with("experts.0.up_proj.weight");
        let name = tensors.keys().find(is_of_expert).unwrap();
        let rows = tensors[name].shape[0];
        scales = format!("{name}_scale_inv");
        tensors.insert(scales.clone(), f32_tensor(&[rows, 1], (0..rows).map(|_| 1.0)));
    });
    let output = forebay("run", folder.path(), "--tokens 5,6 -n 1 --memory 256MiB").output();
    assert_refused(&output.unwrap(), 1, &[&scales, "for each row", "experts"]);
}

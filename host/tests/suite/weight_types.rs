//! The optional weight types, INT4, NVFP4 and per-tensor FP8, under each publisher's names.

use std::path::Path;

use half::bf16;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fixture::{
    Fixture, assert_refused, bits, floats, forebay, largest_difference, logits, options,
};
use crate::rewrite::{Tensor, configure, edit_json, edit_tensors};
use crate::same_bits::{PROMPT, option_sets};

/// Activations are rounded to 8 bits, and logits deviate by 1.
const TOLERANCE: f32 = 0.15;
const EXPERT: &str = "model.layers.0.mlp.experts.1.up_proj";

/// One that `scripts/make_quantized_fixtures.py` writes.
fn quantized(name: &str) -> Fixture {
    Fixture::named(&format!("../quantized/{name}"))
}

fn int4() -> Fixture {
    quantized("kimi-k2-int4")
}

fn nvfp4() -> Fixture {
    quantized("qwen3-moe-nvfp4")
}

fn late_logits(fixture: &Fixture, model: &Path) -> Vec<Vec<f32>> {
    logits(model, &options(), &fixture.tokens, PROMPT)
}

fn assert_same_bits_anywhere(fixture: &Fixture, model: &Path) {
    let plain = bits(&late_logits(fixture, model));
    let on_chips = [2, 4].map(|chips| options().chips(chips).cores(1));
    for options in option_sets().into_iter().chain(on_chips) {
        let found = logits(model, &options, &fixture.tokens, PROMPT);
        assert!(bits(&found) == plain, "{} differs with {options:?}", model.display());
    }
}

fn assert_matches_transformers(fixture: &Fixture, model: &Path) {
    let found = logits(model, &options(), &fixture.tokens, 36);
    let difference = largest_difference(&found, &fixture.expected[36..]);
    println!("{}: off by {difference}", fixture.name);
    assert!(difference < TOLERANCE, "{}: off by {difference}", fixture.name);
    assert_same_bits_anywhere(fixture, model);
}

#[track_caller]
fn refused(model: &Path, words: &[&str]) {
    let output = forebay("run", model, "--tokens 5,6 -n 1 --memory 256MiB").output().unwrap();
    assert_refused(&output, 1, words);
}

fn scalar(dtype: &str, bytes: &[u8]) -> Tensor {
    Tensor { dtype: dtype.into(), shape: Vec::new(), bytes: bytes.into() }
}

#[test]
fn int4_matches_compressed_tensors() {
    assert_matches_transformers(&int4(), int4().safetensors().unwrap().path());
}

#[test]
fn nvfp4_matches_compressed_tensors() {
    assert_matches_transformers(&nvfp4(), nvfp4().safetensors().unwrap().path());
}

#[test]
fn nvfp4_matches_in_the_converters_gguf() {
    assert_matches_transformers(&nvfp4(), &nvfp4().gguf().unwrap());
}

#[test]
fn nvfp4_has_the_same_bits_under_modelopts_names() {
    let fixture = nvfp4();
    let folder = fixture.safetensors().unwrap();
    let expected = bits(&late_logits(&fixture, folder.path()));
    edit_tensors(folder.path(), |tensors| {
        for (name, mut tensor) in std::mem::take(tensors) {
            if name.ends_with("_global_scale") {
                tensor = scalar("F32", &floats(&tensor.bytes)[0].recip().to_le_bytes());
            }
            let name = name.replace("weight_global_scale", "weight_scale_2");
            tensors.insert(name.replace("_global", "").replace("_packed", ""), tensor);
        }
        tensors.insert("model.layers.0.self_attn.k_proj.k_scale".into(), scalar("F32", &[1; 4]));
    });
    let stated = json!({"quant_method": "modelopt", "quant_algo": "NVFP4"});
    configure(folder.path(), "quantization_config", stated);
    assert!(bits(&late_logits(&fixture, folder.path())) == expected);
}

/// DeepSeek's FP8 with one scale for each tensor: in all of its blocks, and as Ministral 3 has it.
fn fp8_with_even_scales() -> [TempDir; 2] {
    [false, true].map(|is_per_tensor| {
        let folder = Fixture::named("deepseek-v3-fp8").safetensors().unwrap();
        edit_tensors(folder.path(), |tensors| {
            for (name, mut scales) in tensors.clone() {
                let Some(module) = name.strip_suffix("weight_scale_inv") else { continue };
                let scale = bf16::from_f32(floats(&scales.bytes)[0]);
                scales.bytes = scale.to_f32().to_le_bytes().repeat(scales.bytes.len() / 4);
                if is_per_tensor {
                    scales = scalar("BF16", &scale.to_le_bytes());
                    tensors.insert(format!("{module}activation_scale"), scales.clone());
                }
                tensors.insert(name, scales);
            }
        });
        if is_per_tensor {
            let stated = json!({
                "quant_method": "fp8", "activation_scheme": "static", "weight_block_size": null,
            });
            configure(folder.path(), "quantization_config", stated);
        }
        folder
    })
}

#[test]
fn fp8_with_a_scale_for_each_tensor_is_that_of_blocks_with_equal_scales() {
    let fixture = Fixture::named("deepseek-v3-fp8");
    let [blocks, per_tensor] = fp8_with_even_scales();
    let expected = late_logits(&fixture, blocks.path());
    let found = late_logits(&fixture, per_tensor.path());
    let difference = largest_difference(&found, &expected);
    assert!(difference < 0.01, "off by {difference}");
    assert_same_bits_anywhere(&fixture, per_tensor.path());

    // As compressed-tensors and ModelOpt name the scale.
    edit_tensors(per_tensor.path(), |tensors| {
        let renamed = |(name, it): (String, _)| (name.replace("_scale_inv", "_scale"), it);
        *tensors = std::mem::take(tensors).into_iter().map(renamed).collect();
    });
    let weights = json!({"type": "float", "num_bits": 8, "strategy": "tensor"});
    let stated = json!({
        "quant_method": "compressed-tensors", "format": "float-quantized",
        "config_groups": {"group_0": {"weights": weights}},
    });
    configure(per_tensor.path(), "quantization_config", stated);
    assert!(bits(&late_logits(&fixture, per_tensor.path())) == bits(&found));
}

#[test]
fn other_schemes_are_refused_by_the_setting_that_differs() {
    let assert_named = |fixture: Fixture, key: &str, value: Value| {
        let folder = fixture.safetensors().unwrap();
        edit_json(&folder.path().join("config.json"), |config| {
            *key.split('.').fold(config, |section, name| &mut section[name]) = value.clone();
        });
        refused(folder.path(), &[&format!("{key} is {value}")]);
    };
    let of_weights = |key| format!("quantization_config.config_groups.group_0.weights.{key}");
    assert_named(int4(), &of_weights("num_bits"), json!(8));
    assert_named(int4(), &of_weights("group_size"), json!(128));
    assert_named(int4(), &of_weights("strategy"), json!("channel"));
    assert_named(int4(), &of_weights("symmetric"), json!(false));
    assert_named(int4(), &of_weights("actorder"), json!("group"));
    assert_named(nvfp4(), &of_weights("group_size"), json!(32));
    assert_named(nvfp4(), "quantization_config.format", json!("mxfp4-pack-quantized"));
    assert_named(nvfp4(), "quantization_config.transform_config", json!({"config_groups": {}}));
}

#[test]
fn a_global_scale_that_is_missing_or_no_number_is_named() {
    let name = format!("{EXPERT}.weight_global_scale");
    let two = Tensor { shape: vec![2], ..scalar("F32", &[1; 8]) };
    for (scale, cause) in [
        (None, "missing"),
        (Some(scalar("F32", &f32::NAN.to_le_bytes())), "NaN"),
        (Some(scalar("U8", &[1])), "U8"),
        (Some(two), "shape"),
    ] {
        let folder = nvfp4().safetensors().unwrap();
        edit_tensors(folder.path(), |tensors| {
            tensors.remove(&name);
            tensors.extend(scale.map(|scale| (name.clone(), scale)));
        });
        refused(folder.path(), &[&name, cause]);
    }
}

#[test]
fn a_board_runs_an_optional_type_only_if_its_description_lists_it() {
    let folder = nvfp4().safetensors().unwrap();
    let plan = |flags: &str| forebay("plan", folder.path(), flags).output().unwrap();
    let lacked = ["NVFP4 (split) (for model.layers.0.", "ExpertScale (in layer.0)", "[image]"];
    assert_refused(&plan("--board qemu-riscv64 --memory 512MiB"), 1, &lacked);

    let (_, description) =
        forebay_firmware::ALL_BOARDS.iter().find(|it| it.0 == "qemu-riscv64").unwrap();
    let table = String::from_utf8(plan("--image --memory 512MiB").stdout).unwrap();
    let file = folder.path().join("board.toml");
    std::fs::write(&file, format!("{description}\n{table}")).unwrap();
    let listed = plan(&format!("--board {} --memory 512MiB", file.display()));
    assert!(listed.status.success(), "{}", String::from_utf8_lossy(&listed.stderr));
}

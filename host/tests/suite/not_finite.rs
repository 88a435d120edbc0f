//! An infinity or a NaN in a weight ends in an error, whatever saturates on its way to the logits.

use std::path::Path;

use forebay::{KvType, Model, Options, Sampling};

use crate::fixture::{Fixture, options};
use crate::rewrite::{edit_tensors, read_safetensors};

const INFINITY: f32 = f32::INFINITY;

/// Sets one element of a tensor.
fn poke(folder: &Path, name: &str, element: usize, value: f32) {
    edit_tensors(folder, |tensors| {
        let tensor = tensors.get_mut(name).unwrap();
        let bytes = match tensor.dtype.as_str() {
            "F16" => half::f16::from_f32(value).to_le_bytes().to_vec(),
            "BF16" => half::bf16::from_f32(value).to_le_bytes().to_vec(),
            _ => value.to_le_bytes().to_vec(),
        };
        tensor.bytes[bytes.len() * element..][..bytes.len()].copy_from_slice(&bytes);
    });
}

fn is_refused(folder: &Path, options: &Options, prompt: &[u32]) -> bool {
    let mut session = Model::open(folder).unwrap().load(options).unwrap();
    let first = session.generate(prompt, Sampling::default()).unwrap().stop_at(&[]).next();
    first.unwrap().is_err_and(|error| error.to_string().contains("not finite"))
}

#[test]
fn no_cache_clamp_gate_or_router_hides_a_weight_that_is_not_finite() {
    let cases: [(_, &[_]); 7] = [
        ("llama", &["k_proj", "v_proj", "lm_head"]),
        ("qwen2", &["q_proj.bias"]),
        ("qwen2-moe", &["mlp.gate.", "shared_expert_gate"]),
        ("gpt-oss", &["sinks", "router.bias"]),
        ("deepseek-v3", &["kv_a_proj", "mlp.gate.weight", "correction_bias"]),
        ("qwen3-next", &["A_log", "dt_bias", "in_proj_ba"]),
        (
            "deepseek-v4",
            &["hc_attn_base", "hc_ffn_scale", "shared_experts.w1", "0.ffn.gate.weight"],
        ),
    ];
    let options = options().cores(1).context(32);
    for (model, parts) in cases {
        let fixture = Fixture::named(model);
        let whole = fixture.safetensors().unwrap();
        let tensors = read_safetensors(&whole.path().join("model.safetensors"));
        for part in parts {
            let name = tensors.keys().find(|name| name.contains(part)).expect(part);
            for value in [INFINITY, -INFINITY, f32::NAN] {
                let folder = fixture.safetensors().unwrap();
                poke(folder.path(), name, 1, value);
                for prompt in [&[5][..], &[5, 6, 7]] {
                    assert!(is_refused(folder.path(), &options, prompt), "{model} {name} {value}");
                }
                let q8_0 = options.clone().kv_type(KvType::Q8_0);
                assert!(model != "llama" || is_refused(folder.path(), &q8_0, &[5, 6]), "{name}");
            }
        }
    }
}

#[test]
fn the_clamped_gate_of_an_expert_hides_no_infinity() {
    let fixture = Fixture::named("gpt-oss");
    // Gates and up projections take turns.
    for (element, value) in [(0, INFINITY), (1, INFINITY), (1, -INFINITY)] {
        let folder = fixture.safetensors().unwrap();
        let name = "model.layers.0.mlp.experts.gate_up_proj_bias";
        let shape = &read_safetensors(&folder.path().join("model.safetensors"))[name].shape;
        for expert in 0..shape[0] {
            poke(folder.path(), name, (expert * shape[1]) as usize + element, value);
        }
        assert!(is_refused(folder.path(), &options(), &[5]), "{element} {value}");
    }
}

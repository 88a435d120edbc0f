//! Language models beside a vision encoder or saved alone, and the settings of their families.

use std::path::Path;

use forebay::{Model, MoeExpertStrategy};
use serde_json::{Value, json};

use crate::fixture::{Fixture, assert_refused, bits, forebay, logits, options};
use crate::rewrite::{Gguf, configure, edit_json, edit_tensors};

fn last_bits(fixture: &Fixture, model: &Path) -> Vec<u32> {
    bits(&logits(model, &options(), &fixture.tokens[..8], 7))
}

/// Leaves only the language model, with `root` before its names.
fn save_alone(folder: &Path, class: &str, root: &str) {
    edit_json(&folder.join("config.json"), |config| {
        let is_tied =
            [&*config, &config["text_config"]].iter().any(|it| it["tie_word_embeddings"] == true);
        *config = config["text_config"].take();
        config["architectures"] = json!([class]);
        config["tie_word_embeddings"] = is_tied.into();
    });
    edit_tensors(folder, |tensors| {
        let renamed = std::mem::take(tensors).into_iter().filter_map(|(name, tensor)| {
            if name.ends_with("lm_head.weight") {
                return Some(("lm_head.weight".to_owned(), tensor));
            }
            let (_, own) = name.split_once("language_model.")?;
            Some((format!("{root}{}", own.trim_start_matches("model.")), tensor))
        });
        *tensors = renamed.collect();
    });
}

#[test]
fn a_language_model_saved_alone_gives_the_same_bits() {
    for (name, class, root) in [
        ("mistral3", "MistralForCausalLM", "model."),
        ("qwen3-vl", "Qwen3VLTextModel", ""),
        ("qwen3-vl-moe", "Qwen3VLMoeTextModel", "model."),
        ("mistral3-ministral3", "Ministral3ForCausalLM", "model."),
        ("kimi-k25", "DeepseekV3ForCausalLM", "model."),
    ] {
        let fixture = Fixture::named(name);
        let model = fixture.safetensors().unwrap();
        let wrapped = last_bits(&fixture, model.path());
        save_alone(model.path(), class, root);
        assert!(last_bits(&fixture, model.path()) == wrapped, "{name}");
    }
}

#[test]
fn kimi_k25_gives_the_same_bits_under_the_names_that_transformers_saves() {
    let fixture = Fixture::named("kimi-k25");
    let model = fixture.safetensors().unwrap();
    let published = last_bits(&fixture, model.path());
    edit_tensors(model.path(), |tensors| {
        let renamed =
            |(name, it): (String, _)| (name.replace("model.layers.", "model.blocks."), it);
        *tensors = std::mem::take(tensors).into_iter().map(renamed).collect();
        assert!(tensors.contains_key("language_model.model.blocks.0.input_layernorm.weight"));
    });
    assert!(last_bits(&fixture, model.path()) == published);
}

#[test]
fn int4_experts_give_the_same_bits_inside_kimi_k25() {
    let fixture = Fixture::named("../quantized/kimi-k2-int4");
    let model = fixture.safetensors().unwrap();
    let alone = last_bits(&fixture, model.path());
    edit_json(&model.path().join("config.json"), |config| {
        *config = json!({"model_type": "kimi_k25", "text_config": config.take()});
    });
    edit_tensors(model.path(), |tensors| {
        let nested = |(name, tensor)| (format!("language_model.{name}"), tensor);
        *tensors = std::mem::take(tensors).into_iter().map(nested).collect();
    });
    assert!(last_bits(&fixture, model.path()) == alone);
}

#[test]
fn mlp_layer_types_overrule_the_count_of_dense_layers() {
    let fixture = Fixture::named("glm4-moe-lite");
    let model = fixture.safetensors().unwrap();
    let expected = last_bits(&fixture, model.path());
    configure(model.path(), "first_k_dense_replace", 2.into());
    configure(model.path(), "mlp_layer_types", json!(["dense", "sparse"]));
    assert!(last_bits(&fixture, model.path()) == expected);
}

#[test]
fn a_gguf_with_neither_a_gating_function_nor_a_router_bias_is_refused_as_deepseek_v2() {
    let mut gguf = Gguf::read(&Fixture::named("glm4-moe-lite").gguf().unwrap());
    gguf.tensors.retain(|tensor| !tensor.name.contains("exp_probs_b"));
    let folder = crate::fixture::scratch();
    let path = folder.path().join("model.gguf");
    gguf.write(&path, 32);
    let output = forebay("run", &path, "--tokens 1 -n 1").output().unwrap();
    assert_refused(&output, 1, &["deepseek2.expert_gating_func", "sigmoid"]);
}

#[test]
fn a_setting_that_these_families_do_not_implement_is_refused_by_name() {
    let cases: [(&str, &str, Value, &str); _] = [
        ("mistral3", "/text_config/model_type", "mistral4".into(), "text_config.model_type"),
        ("mistral3", "/text_config", Value::Null, "text_config"),
        ("qwen3-vl", "/tie_word_embeddings", false.into(), "lm_head.weight"),
        ("qwen3-vl-moe", "/text_config/norm_topk_prob", false.into(), "norm_topk_prob"),
        (
            "mistral3-ministral3",
            "/text_config/model_type",
            "mistral".into(),
            "llama_4_scaling_beta",
        ),
        ("minimax-m2", "/qk_norm_type", "per_head".into(), "qk_norm_type"),
        ("minimax-m2", "/scoring_func", "softmax".into(), "scoring_func"),
        ("minimax-m2", "/attn_type_list/1", 0.into(), "attn_type_list"),
        ("minimax-m2", "/use_routing_bias", false.into(), "use_routing_bias"),
    ];
    for (name, pointer, value, words) in cases {
        let model = Fixture::named(name).safetensors().unwrap();
        let config = model.path().join("config.json");
        edit_json(&config, |config| *config.pointer_mut(pointer).unwrap() = value);
        let output = forebay("run", model.path(), "--tokens 1 -n 1").output().unwrap();
        assert_refused(&output, 1, &[words]);
    }
}

#[test]
fn transposed_experts_refuse_the_tensor_core_strategy() {
    let model = Fixture::named("qwen3-vl-moe").safetensors().unwrap();
    let options = options().expert_strategy(MoeExpertStrategy::TensorCore);
    let error = Model::open(model.path()).unwrap().load(&options).err().unwrap();
    assert!(error.to_string().contains("stored transposed"), "{error}");
}

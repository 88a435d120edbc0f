//! LoRA adapters, which are refused by name wherever they turn up.

use std::fs;
use std::path::Path;

use crate::fixture::{Fixture, assert_refused, forebay, json, scratch};
use crate::rewrite::{Gguf, Tensor, Tensors, edit_tensors, write_safetensors};

const RUN: &str = "--tokens 5,6,7 -n 1 --memory 256MiB";
const FACTOR: &str = "base_model.model.model.layers.0.self_attn.v_proj.lora_A.weight";

fn factor() -> Tensor {
    Tensor { dtype: "F16".into(), shape: vec![2, 16], bytes: vec![0; 64] }
}

fn write_adapter(path: &Path) {
    if path.extension().unwrap() == "gguf" {
        let mut gguf = Gguf::read(&Fixture::named("llama").gguf().unwrap());
        gguf.tensors.clear();
        gguf.add_f16("blk.0.attn_v.weight.lora_a".into(), factor());
        gguf.write(path, 32);
    } else if path.extension().unwrap() == "bin" {
        fs::write(path, b"PK\x03\x04").unwrap();
    } else {
        write_safetensors(path, &Tensors::from([(FACTOR.into(), factor())]));
    }
}

#[track_caller]
fn refused(model: &Path, file: &str) {
    let output = forebay("run", model, RUN).output().unwrap();
    assert_refused(&output, 1, &[file, "LoRA adapter", "merge_and_unload", "llama-export-lora"]);
}

#[test]
fn an_adapter_is_named_alone_and_beside_weights_of_either_format() {
    let llama = Fixture::named("llama");
    for name in ["adapter_model.safetensors", "adapter_model.bin", "tuned.safetensors", "b.gguf"] {
        let with_gguf = scratch();
        fs::copy(llama.gguf().unwrap(), with_gguf.path().join("a.gguf")).unwrap();
        for folder in [scratch(), llama.safetensors().unwrap(), with_gguf] {
            write_adapter(&folder.path().join(name));
            refused(folder.path(), name);
            refused(&folder.path().join(name), name);
        }
    }
}

#[test]
fn damaged_weights_are_not_blamed_on_an_adapter_beside_them() {
    let folder = Fixture::named("llama").safetensors().unwrap();
    write_adapter(&folder.path().join("adapter_model.safetensors"));
    let weights = fs::File::options().write(true).open(folder.path().join("model.safetensors"));
    weights.unwrap().set_len(100).unwrap();
    let output = forebay("run", folder.path(), RUN).output().unwrap();
    let message = assert_refused(&output, 1, &["/model.safetensors", "truncated"]);
    assert!(!message.contains("LoRA"), "{message}");
}

#[test]
fn factors_among_a_models_own_tensors_are_refused() {
    let folder = Fixture::named("llama").safetensors().unwrap();
    edit_tensors(folder.path(), |tensors| _ = tensors.insert(FACTOR.into(), factor()));
    refused(folder.path(), "model.safetensors");
}

#[test]
fn weights_run_by_their_own_name_or_beside_a_config_that_a_merge_left() {
    let folder = Fixture::named("llama").safetensors().unwrap();
    let tokens = |model: &Path| json(&mut forebay("run", model, RUN))["tokens"].take();
    fs::write(folder.path().join("adapter_config.json"), r#"{"peft_type": "LORA"}"#).unwrap();
    let alone = tokens(folder.path());
    write_adapter(&folder.path().join("adapter_model.safetensors"));
    assert_eq!(tokens(&folder.path().join("model.safetensors")), alone);
}

//! Checkpoints as they turn up: sharded, linked, damaged, and with settings that are easy to miss.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::Path;

use forebay::{Model, Sampling};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fixture::{self, Fixture, assert_refused, bits, forebay, logits, options, scratch};
use crate::rewrite::*;

const WEIGHTS: &str = "model.safetensors";
const HEAD: &str = "lm_head.weight";
const RUN: &str = "--tokens 5,6,7 -n 6 --memory 256MiB";

fn copy_of(name: &str) -> TempDir {
    Fixture::named(name).safetensors().unwrap()
}

/// The logits of a late position, where every weight and every angle counts.
fn late_bits(model: &Path) -> Vec<u32> {
    let tokens = Fixture::named("llama").tokens;
    bits(&logits(model, &options(), &tokens, tokens.len() - 1))
}

#[track_caller]
fn assert_same_logits(model: &Path, fixture: &str) {
    assert!(late_bits(model) == late_bits(copy_of(fixture).path()));
}

#[track_caller]
fn refused(model: &Path, words: &[&str]) {
    let output = forebay("run", model, RUN).output().unwrap();
    assert_refused(&output, 1, words);
    assert!(output.stdout.is_empty());
}

fn answer(model: &Path, flags: &str) -> Vec<u32> {
    let mut report = fixture::json(&mut forebay("run", model, &format!("{RUN} {flags}")));
    serde_json::from_value(report["tokens"].take()).unwrap()
}

fn three_shards() -> TempDir {
    let folder = copy_of("llama");
    shard(folder.path(), 3);
    folder
}

#[test]
fn shards_give_the_logits_of_one_file_whichever_is_named() {
    let folder = three_shards();
    for entry in ["", INDEX, &shard_name(2, 3)] {
        assert_same_logits(&folder.path().join(entry), "llama");
    }
}

#[test]
fn more_shards_than_descriptors_are_read() {
    let folder = copy_of("gemma3");
    shard(folder.path(), 80);
    let streamed = "--residency dense-disk-stream --hbm 256KiB --sram 128KiB --host-cache 0";
    let run = fixture::forebay("run", folder.path(), &format!("{RUN} {streamed}"));
    let tokens = fixture::json(&mut fixture::under_ulimit("-n 64", &run))["tokens"].take();
    assert_eq!(tokens, json!(answer(copy_of("gemma3").path(), "")));
}

#[test]
fn a_missing_shard_or_tensor_is_named() {
    let folder = three_shards();
    edit_json(&folder.path().join(INDEX), |index| {
        index["weight_map"][HEAD] = shard_name(3, 3).into()
    });
    refused(folder.path(), &[HEAD, &shard_name(3, 3)]);
    fs::remove_file(folder.path().join(shard_name(2, 3))).unwrap();
    refused(folder.path(), &[&shard_name(2, 3), "missing"]);
}

#[test]
fn only_what_the_index_names_is_read() {
    let folder = three_shards();
    let mut stale = read_safetensors(&folder.path().join(shard_name(1, 3)));
    stale.values_mut().for_each(|tensor| tensor.bytes.fill(0));
    write_safetensors(&folder.path().join("consolidated.safetensors"), &stale);
    let last = folder.path().join(shard_name(3, 3));
    stale.extend(read_safetensors(&last));
    write_safetensors(&last, &stale);
    assert_same_logits(folder.path(), "llama");
}

#[test]
fn a_tied_head_is_the_embedding_even_beside_a_head_of_its_own() {
    let folder = copy_of("qwen3");
    let planned =
        || fixture::json(&mut forebay("run", folder.path(), RUN))["planned_bytes"]["hbm"].take();
    let without = planned();
    edit_tensors(folder.path(), |tensors| {
        let mut head = tensors["model.embed_tokens.weight"].clone();
        head.bytes.fill(0);
        assert!(tensors.insert(HEAD.into(), head).is_none());
    });
    assert_same_logits(folder.path(), "qwen3");
    assert_eq!(planned(), without);
}

#[test]
fn an_untied_head_may_not_be_missing() {
    let folder = copy_of("llama");
    edit_tensors(folder.path(), |tensors| _ = tensors.remove(HEAD).unwrap());
    refused(folder.path(), &[HEAD]);
}

#[test]
fn a_git_lfs_pointer_is_explained() {
    let folder = copy_of("llama");
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 999999999999\n";
    for name in [WEIGHTS, "model.gguf"] {
        fs::write(folder.path().join(name), pointer).unwrap();
        refused(&folder.path().join(name), &[name, "pointer", "git lfs pull"]);
    }
}

#[test]
fn a_file_that_is_cut_short_is_refused_with_both_sizes() {
    let folder = copy_of("llama");
    fs::copy(Fixture::named("llama").gguf().unwrap(), folder.path().join("model.gguf")).unwrap();
    for name in [WEIGHTS, "model.gguf"] {
        let path = folder.path().join(name);
        let file = File::options().write(true).open(&path).unwrap();
        let whole = path.metadata().unwrap().len();
        let model = Model::open(&path).unwrap();
        file.set_len(whole - 1).unwrap();
        let error = model.load(&options()).unwrap_err().to_string();
        assert!(error.contains(&format!("{whole} bytes, and has {}", whole - 1)), "{error}");
        refused(&path, &[name, &format!("{whole} bytes, found {}", whole - 1)]);
        for size in [100, 0] {
            file.set_len(size).unwrap();
            refused(&path, &[name, "expected at least", &format!("found {size}")]);
        }
    }
}

#[test]
fn a_hub_snapshot_of_links_finds_its_shards_and_names_a_dangling_one() {
    let source = three_shards();
    let cache = scratch();
    let [blobs, snapshot] = ["blobs", "snapshots/commit"].map(|name| cache.path().join(name));
    [&blobs, &snapshot].into_iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
    for (blob, entry) in fs::read_dir(source.path()).unwrap().flatten().enumerate() {
        fs::rename(entry.path(), blobs.join(blob.to_string())).unwrap();
        symlink(format!("../../blobs/{blob}"), snapshot.join(entry.file_name())).unwrap();
    }
    assert_same_logits(&snapshot.join(shard_name(1, 3)), "llama");
    fs::remove_file(snapshot.join(shard_name(3, 3)).canonicalize().unwrap()).unwrap();
    refused(&snapshot, &[&shard_name(3, 3), "link", "does not exist"]);
}

#[test]
fn a_split_gguf_loads_from_any_part_and_names_a_missing_one() {
    let first = Fixture::named("llama-llama3").gguf().unwrap();
    let folder = scratch();
    let names = [1, 2, 3].map(|part| format!("model-0000{part}-of-00003.gguf"));
    for name in &names {
        fs::copy(first.with_file_name(name), folder.path().join(name)).unwrap();
    }
    for entry in ["", &names[1]] {
        assert!(late_bits(&folder.path().join(entry)) == late_bits(&first));
    }
    fs::remove_file(folder.path().join(&names[2])).unwrap();
    refused(&folder.path().join(&names[0]), &[&names[2], "part 3 of 3"]);
}

#[test]
fn any_gguf_alignment_but_zero_gives_the_same_logits() {
    let original = Fixture::named("qwen3-q8_0").gguf().unwrap();
    let folder = scratch();
    let gguf = Gguf::read(&original);
    let path = folder.path().join("model.gguf");
    for alignment in [16, 64, 4096] {
        gguf.write(&path, alignment);
        assert!(late_bits(&path) == late_bits(&original), "{alignment}");
    }
    gguf.write(&path, 0);
    refused(&path, &["general.alignment is 0"]);
}

#[test]
fn a_gguf_type_that_no_kernel_reads_is_named_with_those_that_are() {
    let mut gguf = Gguf::read(&Fixture::named("llama").gguf().unwrap());
    let folder = scratch();
    let path = folder.path().join("model.gguf");
    for (code, name) in [(999, "type 999"), (26, "type I32"), (43, "type GGUF F8_E4M3")] {
        gguf.tensors[1].type_code = code;
        gguf.write(&path, 32);
        refused(&path, &[&gguf.tensors[1].name, name, "Q4_K", "BF16"]);
    }
}

#[test]
fn a_deepseek_gguf_from_before_its_matrices_were_split_still_runs() {
    let fixture = Fixture::named("kimi-k2");
    let folder = copy_of("kimi-k2");
    let mut gguf = Gguf::read(&fixture.gguf().unwrap());
    let path = folder.path().join("old.gguf");
    for size in ["key_length", "value_length"] {
        let key = format!("deepseek2.attention.{size}");
        gguf.rename_key(&key, &format!("unused.{size}"));
        gguf.rename_key(&format!("{key}_mla"), &key);
    }
    gguf.tensors.retain(|it| !it.name.contains("attn_k_b") && !it.name.contains("attn_v_b"));
    let mut source = read_safetensors(&folder.path().join(WEIGHTS));
    for layer in 0..2 {
        let whole = source.remove(&format!("model.layers.{layer}.self_attn.kv_b_proj.weight"));
        gguf.add_f16(format!("blk.{layer}.attn_kv_b.weight"), whole.unwrap());
    }
    gguf.write(&path, 32);
    let found = logits(&path, &options(), &fixture.tokens, 66);
    assert!(fixture::largest_difference(&found, &fixture.expected[66..]) < 0.01);
}

#[test]
fn rope_scaling_is_read_under_each_of_its_names_and_never_ignored() {
    for fixture in ["llama-linear", "llama-llama3", "llama-yarn"] {
        let config = fs::read(copy_of(fixture).path().join("config.json")).unwrap();
        let mut scaling = serde_json::from_slice::<Value>(&config).unwrap()["rope_scaling"].take();
        let kinds = ["type", "rope_type"].map(|key| scaling.as_object_mut().unwrap().remove(key));
        let kind = kinds.into_iter().flatten().next().unwrap();
        for (section, key) in [
            ("rope_scaling", "type"),
            ("rope_scaling", "rope_type"),
            ("rope_parameters", "rope_type"),
        ] {
            let folder = copy_of("llama");
            let mut scaling = scaling.clone();
            scaling[key] = kind.clone();
            configure(folder.path(), section, scaling.clone());
            assert_same_logits(folder.path(), fixture);
            scaling[key] = "invented".into();
            configure(folder.path(), section, scaling);
            refused(folder.path(), &[&format!("{section}.{key}"), "invented"]);
        }
    }
}

#[test]
fn what_would_change_the_arithmetic_is_refused_by_name() {
    for (key, value, named) in [
        ("attn_logit_softcapping", json!(50.0), "attn_logit_softcapping"),
        ("hidden_act", json!("relu2"), "relu2"),
        ("partial_rotary_factor", json!(0.5), "partial_rotary_factor"),
        ("sliding_window", json!(20), "sliding_window"),
        ("quantization_config", json!({"quant_method": "awq", "bits": 4}), "awq"),
        ("model_type", json!("mamba"), "mamba"),
        ("num_key_value_heads", json!(4), "k_proj"),
        ("attention_bias", json!(true), "q_proj.bias"),
    ] {
        let folder = copy_of("llama");
        configure(folder.path(), key, value);
        refused(folder.path(), &[named]);
    }
    let folder = copy_of("granite");
    configure(folder.path(), "mlp_bias", json!(false));
    refused(folder.path(), &["proj.bias", "no place"]);
}

#[test]
fn quantized_safetensors_are_read_as_stated_or_refused() {
    for (key, value) in [
        ("weight_block_size", json!([64, 64])),
        ("weight_block_size", json!([1, 128])),
        ("fmt", json!("e5m2")),
        ("activation_scheme", json!("static")),
        ("quant_method", json!("gptq")),
    ] {
        let folder = copy_of("deepseek-v3-fp8");
        edit_json(&folder.path().join("config.json"), |config| {
            config["quantization_config"][key] = value
        });
        refused(folder.path(), &[&format!("quantization_config.{key}")]);
    }
    for (fixture, scales) in [
        ("deepseek-v3-fp8", "model.layers.0.self_attn.o_proj.weight_scale_inv"),
        ("gpt-oss", "model.layers.1.mlp.experts.down_proj_scales"),
    ] {
        let folder = copy_of(fixture);
        edit_tensors(folder.path(), |tensors| {
            let Tensor { shape, bytes, .. } = tensors.get_mut(scales).unwrap();
            (shape[0], *bytes) = (2 * shape[0], bytes.repeat(2));
        });
        refused(folder.path(), &[scales, "shape"]);
        edit_tensors(folder.path(), |tensors| _ = tensors.remove(scales));
        refused(folder.path(), &[scales, "missing"]);
    }
}

#[test]
fn of_two_equal_rows_in_the_head_the_lower_id_wins() {
    let best = answer(copy_of("llama").path(), "--ignore-eos")[0];
    assert!((1..100).contains(&best));
    for twin in [0, 100] {
        let folder = copy_of("llama");
        edit_tensors(folder.path(), |tensors| {
            let head = &mut tensors.get_mut(HEAD).unwrap().bytes;
            let row = head.len() / 101;
            head.copy_within(best as usize * row..(best as usize + 1) * row, twin as usize * row);
        });
        for cores in [1, 3] {
            assert_eq!(answer(folder.path(), &format!("--cores {cores}"))[0], best.min(twin));
        }
    }
}

#[test]
fn any_stop_token_ends_the_answer_and_is_not_given_out() {
    let folder = copy_of("llama");
    // Greedy answers of a random model repeat one token.
    let draw = |flags| answer(folder.path(), &format!("--temperature 2 --seed 1 {flags}"));
    let all = draw("--ignore-eos");
    let before = |stop| Vec::from_iter(all.iter().copied().take_while(|&token| token != stop));
    assert!(!before(all[2]).is_empty());
    for (stated, expected) in [
        (json!(all[2]), before(all[2])),
        (json!([1000, all[3]]), before(all[3])),
        (Value::Null, all.clone()),
    ] {
        configure(folder.path(), "eos_token_id", stated);
        assert_eq!(draw(""), expected);
    }
    let generation = json!({"eos_token_id": [all[4]]}).to_string();
    fs::write(folder.path().join("generation_config.json"), generation).unwrap();
    assert_eq!(draw(""), before(all[4]));
}

#[test]
fn a_recurrent_model_rolls_back_to_a_state_snapshot_and_gives_the_same_logits() {
    let fixture = Fixture::named("lfm2");
    let model = fixture.safetensors().unwrap();
    let mut session = Model::open(model.path()).unwrap().load(&options()).unwrap();
    for length in [70, 60, 70, 30, 29, 3] {
        let prompt = &fixture.tokens[..length];
        let mut generation = session.generate(prompt, Sampling::default()).unwrap().stop_at(&[]);
        generation.next().unwrap().unwrap();
        let fresh = logits(model.path(), &options(), prompt, length - 1);
        assert!(bits(&[generation.logits().to_vec()]) == bits(&fresh), "{length}");
        assert_eq!(generation.take(3).count(), 3);
    }
}

/// Why a file that starts with `bytes`, and goes on with zeros, is not opened.
fn open_error(name: &str, bytes: &[u8], zeros: u64) -> String {
    let folder = copy_of("llama");
    let path = folder.path().join(name);
    fs::write(&path, bytes).unwrap();
    File::options().write(true).open(&path).unwrap().set_len(bytes.len() as u64 + zeros).unwrap();
    let model = if name.ends_with(".gguf") { &path } else { folder.path() };
    let error = Model::open(model).unwrap_err().to_string();
    assert!(error.contains(name), "{error}");
    error
}

#[test]
fn a_safetensors_header_that_breaks_the_format_or_a_limit_is_refused() {
    let entry = |name: &str, start: u64| {
        format!(r#""{name}":{{"dtype":"F32","shape":[1],"data_offsets":[{start},{}]}}"#, start + 4)
    };
    let a = entry("a", 0);
    let ones = "1,".repeat(1000);
    for (entries, data_bytes, words) in [
        (a.clone(), 5, "too long"),
        (entry("a", 4), 8, "bytes before tensor a"),
        (format!("{a},{}", entry("b", 8)), 12, "bytes before tensor b"),
        (format!("{a},{}", entry("b", 2)), 6, "overlaps"),
        (format!("{a},{}", entry("a", 4)), 8, "twice"),
        (a.replace("[1]", "[2]"), 4, "does not fill"),
        (a.replace("[1]", &format!("[{ones}1]")), 4, "9 dimensions"),
        (entry(&"n".repeat(70_000), 0), 4, "65536 bytes in one name"),
        (format!(r#""__metadata__":{}"#, "[".repeat(1000)), 0, "128 levels"),
    ] {
        let header = format!("{{{entries}}}");
        let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
        let error = open_error(WEIGHTS, &file, data_bytes);
        assert!(error.contains(words), "{error}");
    }
    let error = open_error(WEIGHTS, &[&100_000_001u64.to_le_bytes()[..], b"{"].concat(), 1 << 30);
    assert!(error.contains("bytes of header"), "{error}");
}

#[test]
fn padding_long_metadata_and_empty_tensors_change_nothing() {
    let folder = copy_of("llama");
    let path = folder.path().join(WEIGHTS);
    let file = fs::read(&path).unwrap();
    let (length, rest) = file.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
    let mut header: Value = serde_json::from_slice(header).unwrap();
    header["__metadata__"] = json!({"thumbnail": "[".repeat(100_000)});
    header["visual.empty"] = json!({"dtype": "I64", "shape": [0, 3], "data_offsets": [0, 0]});
    let header = format!("{header}   ");
    let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat();
    fs::write(&path, file).unwrap();
    assert_same_logits(folder.path(), "llama");
}

#[test]
fn a_gguf_header_past_a_limit_is_refused_at_the_number_that_says_so() {
    let long = |number: u64| number.to_le_bytes().to_vec();
    let word = |number: u32| number.to_le_bytes().to_vec();
    let counts = |tensors, keys| [word(3), long(tensors), long(keys)].concat();
    let name = [long(1), b"k".to_vec()].concat();
    let key = |kind| [counts(0, 1), name.clone(), word(kind)].concat();
    for (header, words) in [
        (vec![word(3 << 24)], "big-endian"),
        (vec![word(1)], "version 1"),
        (vec![counts(1_000_001, 0)], "1000001 tensors"),
        (vec![counts(0, 65_537)], "65537 metadata keys"),
        (vec![counts(0, 1), long(65_536)], "bytes in one name"),
        (vec![counts(1, 0), name.clone(), word(9)], "9 dimensions"),
        (vec![key(8), long(1 << 29)], "bytes in one string"),
        (vec![key(9), word(0), long(1 << 29)], "items in one array"),
        (vec![key(9), [word(9), long(1)].concat().repeat(9)], "nested arrays"),
    ] {
        let error =
            open_error("model.gguf", &[b"GGUF".to_vec(), header.concat()].concat(), 1 << 30);
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn a_gguf_type_that_is_only_listed_has_the_size_that_ggml_gives_it() {
    for (code, bytes) in [(9u32, 72), (42, 18), (43, 64)] {
        let mut file = b"GGUF\x03\0\0\0".to_vec();
        // One tensor and no key. It has no name, and one dimension of 64.
        file.extend([1, 0, 0].map(u64::to_le_bytes).concat());
        file.extend([&1u32.to_le_bytes()[..], &64u64.to_le_bytes(), &code.to_le_bytes()].concat());
        let error = open_error("model.gguf", &file, 8);
        assert!(error.contains(&format!("at least {} bytes", 64 + bytes)), "{error}");
    }
}

#[test]
fn a_config_or_an_index_past_a_limit_is_refused() {
    let deep = format!(r#"{{"unread": {}"#, "[".repeat(1000));
    let wide = format!("[{}", "0,".repeat(4 << 20));
    for name in ["config.json", INDEX] {
        for (text, zeros, words) in [
            (deep.as_str(), 0, "128 levels"),
            (wide.as_str(), 0, "JSON values"),
            ("{", 1 << 30, "bytes of JSON"),
        ] {
            let error = open_error(name, text.as_bytes(), zeros);
            assert!(error.contains(words), "{error}");
        }
    }
    let shards: serde_json::Map<_, _> =
        (0..10_001).map(|shard| (shard.to_string(), shard.to_string().into())).collect();
    let error = open_error(INDEX, json!({"weight_map": shards}).to_string().as_bytes(), 0);
    assert!(error.contains("10001 weight files"), "{error}");
}

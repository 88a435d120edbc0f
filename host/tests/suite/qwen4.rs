//! What Qwen3.8-Flash-Next needs beyond the tests that run every fixture.

use std::path::Path;

use forebay::{Model, Options, planning};
use forebay_shared::program::{Op, Rows};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fixture::{
    Fixture, KIB, assert_refused, bits, forebay, json, largest_difference, logits, options, scratch,
};
use crate::rewrite::{Gguf, Tensor, Tensors, edit_json, edit_tensors};
use crate::same_bits::{PROMPT, option_sets};

const EMBEDDING: &str = "model.language_model.layers.1.ple.ple_embedding";
const CONSTANTS: [&str; 3] = ["layer_multipliers", "heads_vocab_sizes", "heads_offsets"];
/// Of the fixture's n-gram table.
const HEADS: u64 = 4;
const COLUMNS: u64 = 8;

fn fixture() -> Fixture {
    Fixture::named("qwen4-exp")
}

fn run(model: &Path, options: &Options) -> Vec<u32> {
    bits(&logits(model, options, &fixture().tokens, PROMPT))
}

fn edited(edit: impl FnOnce(&mut Tensors)) -> TempDir {
    let model = fixture().safetensors().unwrap();
    edit_tensors(model.path(), edit);
    model
}

fn configure(model: &Path, key: &str, value: Value) {
    edit_json(&model.join("config.json"), |config| config["text_config"][key] = value);
}

fn is_constant(name: &str) -> bool {
    CONSTANTS.iter().any(|ending| name.ends_with(ending))
}

fn shards(tensors: &mut Tensors) -> impl Iterator<Item = &mut Tensor> {
    tensors.iter_mut().filter(|(name, _)| name.contains(".shard_")).map(|(_, shard)| shard)
}

#[test]
fn it_gives_the_same_bits_with_any_options_and_on_three_chips() {
    let model = fixture().safetensors().unwrap();
    let plain = run(model.path(), &options());
    for options in option_sets().into_iter().chain([options().chips(3).cores(1)]) {
        assert!(run(model.path(), &options) == plain, "it differs with {options:?}");
    }
}

/// A chip whose experts are all pinned skips the prefetch, and would leave the others waiting.
#[test]
fn chips_exchange_nothing_while_they_prefetch_experts() {
    let folder = scratch();
    let file = folder.path().join("plan");
    json(forebay("plan", fixture().gguf().unwrap(), "--chips 2 --memory 128MiB -o").arg(&file));
    let plan = planning::load(file).unwrap().into_inner();
    let program = plan.chips[0].program(0);
    let prefetches = |op: &Op| op.check(&program).unwrap().rows == Rows::PREFETCH;
    let ops: Vec<_> = program.ops().filter(prefetches).map(|op| op.name()).collect();
    assert!(ops.contains(&"Route") && !ops.contains(&"Exchange"), "{ops:?}");
}

#[test]
fn a_token_reads_only_its_own_rows_of_the_table() {
    const ROWS_PER_HEAD: u64 = 250_000;
    const BLOCK_BYTES: u64 = 4096;
    let rows = HEADS * (ROWS_PER_HEAD + 1000);
    let model = edited(|tensors| {
        tensors.retain(|name, _| !name.starts_with(EMBEDDING));
        let bytes = vec![0; (2 * rows * COLUMNS) as usize];
        let table = Tensor { dtype: "F16".into(), shape: vec![rows, COLUMNS], bytes };
        tensors.insert(format!("{EMBEDDING}.ngram_embedding.weight"), table);
    });
    configure(model.path(), "ngram_vocab_size_base", json!(ROWS_PER_HEAD));

    let flags = "--tokens 3,4,5 -n 20 --ignore-eos --no-speculation --memory 512MiB --cores 1";
    let report = json(&mut forebay("run", model.path(), flags));
    // Nothing else is on disk. A row lies in one block, or across two.
    let read = report["disk_bytes_per_token"].as_f64().unwrap() as u64;
    assert!((HEADS * 2 * COLUMNS..=HEADS * 2 * BLOCK_BYTES).contains(&read), "{report}");
    // The budget would hold the table's 16 MB, and yet none of it is loaded.
    assert_eq!(report["residency"], "fully-resident");
    assert!(report["pinned_bytes"].as_u64().unwrap() < 200 * KIB, "{report}");
}

#[test]
fn hash_constants_that_are_missing_or_not_downloaded_follow_from_the_config() {
    for fixture in ["qwen4-exp", "qwen4-exp-text"].map(Fixture::named) {
        let model = fixture.safetensors().unwrap();
        let stored = run(model.path(), &options());
        edit_tensors(model.path(), |tensors| {
            let constants = tensors.iter_mut().filter(|(name, _)| is_constant(name));
            assert!(constants.map(|(_, tensor)| tensor.bytes.fill(0)).count() >= CONSTANTS.len());
        });
        assert!(run(model.path(), &options()) == stored, "{}", fixture.name);
        edit_tensors(model.path(), |tensors| tensors.retain(|name, _| !is_constant(name)));
        assert!(run(model.path(), &options()) == stored, "{}", fixture.name);
    }
}

#[test]
fn stored_hash_constants_win_over_the_config() {
    let model = fixture().safetensors().unwrap();
    let plain = run(model.path(), &options());
    configure(model.path(), "seed", json!(1));
    configure(model.path(), "ngram_vocab_size_base", json!(11));
    assert!(run(model.path(), &options()) == plain);
}

const FP8_SCALE: f32 = 0.125;

/// E4M3 codes from 1/4 to nearly 4, of either sign.
fn fp8_codes(count: usize) -> Vec<u8> {
    (0..count).map(|at| (0x28 + at * 37 % 32 + at % 3 / 2 * 0x80) as u8).collect()
}

/// What those stand for, times [`FP8_SCALE`], in F32.
fn decoded(codes: &[u8]) -> Vec<u8> {
    let value = |code: u8| {
        let size = (1.0 + f32::from(code & 7) / 8.0) * 2_f32.powi(i32::from(code >> 3 & 15) - 7);
        FP8_SCALE * if code < 0x80 { size } else { -size }
    };
    codes.iter().flat_map(|&code| value(code).to_le_bytes()).collect()
}

#[test]
fn a_table_in_fp8_gives_the_bits_of_its_values() {
    let in_fp8 = edited(|tensors| {
        for shard in shards(tensors) {
            shard.bytes = fp8_codes(shard.bytes.len() / 2);
            shard.dtype = "F8_E4M3".into();
        }
        let bytes = FP8_SCALE.to_le_bytes()[2..].into();
        let scale = Tensor { dtype: "BF16".into(), shape: vec![1], bytes };
        tensors.insert(format!("{EMBEDDING}.ngram_embedding.weight_scale"), scale);
    });
    let in_f32 = edited(|tensors| {
        for shard in shards(tensors) {
            shard.bytes = decoded(&fp8_codes(shard.bytes.len() / 2));
            shard.dtype = "F32".into();
        }
    });
    assert!(run(in_fp8.path(), &options()) == run(in_f32.path(), &options()));

    edit_tensors(in_fp8.path(), |tensors| tensors.retain(|name, _| !name.ends_with("_scale")));
    let output = forebay("run", in_fp8.path(), "--tokens 3 -n 1").output().unwrap();
    assert_refused(&output, 1, &["ngram_embedding.weight_scale"]);
}

#[test]
fn a_gguf_table_in_fp8_gives_the_bits_of_its_values() {
    const F8_E4M3: u32 = 43;
    let [in_fp8, in_f32] = [F8_E4M3, 0].map(|type_code| {
        let mut gguf = Gguf::read(&fixture().gguf().unwrap());
        let table = gguf.tensors.iter_mut().find(|it| it.name.starts_with("per_layer")).unwrap();
        let codes = fp8_codes(table.bytes.len());
        table.type_code = type_code;
        table.bytes = if type_code == F8_E4M3 { codes } else { decoded(&codes) };
        if type_code == F8_E4M3 {
            let bytes = half::f16::from_f32(FP8_SCALE).to_le_bytes().into();
            let scale = Tensor { dtype: "F16".into(), shape: vec![1], bytes };
            gguf.add_f16("per_layer_token_embd.scale".into(), scale);
        }
        let folder = scratch();
        gguf.write(&folder.path().join("model.gguf"), 32);
        run(folder.path(), &options())
    });
    assert!(in_fp8 == in_f32);
}

#[test]
fn a_gguf_without_a_ratio_runs_as_far_as_dense_attention_is_right() {
    const BUDGET: usize = 16;
    let fixture = fixture();
    let mut gguf = Gguf::read(&fixture.gguf().unwrap());
    let key = "qwen4exp.attention.compress_ratios";
    gguf.rename_key(key, "general.unused");
    let zeros = [&4_u32.to_le_bytes()[..], &4_u64.to_le_bytes(), &[0; 16]].concat();
    gguf.add_key(key, 9, &zeros);
    let folder = scratch();
    gguf.write(&folder.path().join("model.gguf"), 32);

    let found = logits(folder.path(), &options(), &fixture.tokens[..BUDGET - 1], 0);
    assert!(largest_difference(&found, &fixture.expected[..BUDGET - 1]) <= 0.01);
    let longer = Model::open(folder.path()).unwrap().load(&options().context(32));
    assert!(longer.unwrap_err().to_string().contains(&BUDGET.to_string()));
}

#[test]
fn what_it_cannot_follow_is_refused_by_name() {
    let assert_named = |model: &TempDir, word| {
        let output = forebay("run", model.path(), "--tokens 3 -n 1").output().unwrap();
        assert_refused(&output, 1, &[word]);
    };
    for (key, value) in [
        ("output_gate_type", json!("tanh")),
        ("indexer_kv_heads", json!(2)),
        ("indexer_budget", json!(18)),
        ("indexer_head_dim", json!(6)),
        ("indexer_compress_ratio", Value::Null),
        ("indexer_compress_ratio", json!(3)),
        ("ple_layer_ids", json!([0])),
        ("ple_embed_dim", json!(30)),
        ("ngram_size", json!(1)),
        ("eos_token_id", json!([])),
    ] {
        let model = fixture().safetensors().unwrap();
        configure(model.path(), key, value);
        assert_named(&model, key);
    }
    assert_named(&edited(|all| all.retain(|name, _| !name.contains("shard_2"))), "shard_2");
    assert_named(&edited(|all| shards(all).last().unwrap().dtype = "BF16".into()), "shard_2");
    let sizes = format!("{EMBEDDING}.ngram_heads_vocab_sizes");
    assert_named(&edited(|all| all.get_mut(&sizes).unwrap().bytes[..8].fill(0)), &sizes);
}

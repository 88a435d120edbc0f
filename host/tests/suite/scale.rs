//! Sizes out of proportion: offsets that 32 bits cannot hold, and tensors far larger than a tier.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use forebay::ExecutionResidency::{DenseDiskStream, FullyResident};
use forebay_shared::plan::{PagePlacement, Plan};
use forebay_shared::program::Bank;
use serde_json::{Map, Value, json};

use crate::fixture::{self, Fixture, KIB, bits, forebay, logits, options};
use crate::rewrite::{configure, edit_tensors};

const FOUR_GIB: u64 = 1 << 32;

#[test]
fn tensors_past_4_gib_in_a_file_give_the_same_bits() {
    let fixture = Fixture::named("deepseek-v3-fp8");
    let model = fixture.safetensors().unwrap();
    let expected = bits(&logits(model.path(), &options(), &fixture.tokens, 68));

    // A hole comes first, of such a size that one tensor lies across the boundary.
    let path = model.path().join("model.safetensors");
    let hole = FOUR_GIB - 50_001;
    let file = fs::read(&path).unwrap();
    let (length, rest) = file.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
    let mut header: Map<String, Value> = serde_json::from_slice(header).unwrap();
    for offsets in header.values_mut().filter_map(|entry| entry.get_mut("data_offsets")) {
        *offsets = json!([0, 1].map(|end| offsets[end].as_u64().unwrap() + hole));
    }
    header.insert(
        "visual.hole".into(),
        json!({"dtype": "U8", "shape": [hole], "data_offsets": [0, hole]}),
    );
    let header = Value::from(header).to_string();
    let header = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
    let file = File::create(&path).unwrap();
    file.write_all_at(&header, 0).unwrap();
    file.write_all_at(data, header.len() as u64 + hole).unwrap();

    let streamed =
        options().residency(DenseDiskStream).host_cache(0).sram(128 * KIB).hbm(256 * KIB);
    for options in [options(), streamed] {
        assert!(bits(&logits(model.path(), &options, &fixture.tokens, 68)) == expected);
    }
}

#[test]
fn weights_past_4_gib_in_hbm_give_the_same_bits() {
    // Its heads are repeated until a long context's KV cache, which is never touched, takes 5 GiB.
    const REPEATS: u64 = 256;
    const CONTEXT: u32 = 81_920;
    let fixture = Fixture::named("llama");
    let model = fixture.safetensors().unwrap();
    edit_tensors(model.path(), |tensors| {
        for (name, tensor) in tensors.iter_mut().filter(|(name, _)| name.contains("self_attn")) {
            tensor.bytes = tensor.bytes.repeat(REPEATS as usize);
            tensor.shape[usize::from(name.contains("o_proj"))] *= REPEATS;
        }
    });
    for (key, value) in [
        ("head_dim", 16),
        ("num_attention_heads", 4 * REPEATS),
        ("num_key_value_heads", 2 * REPEATS),
        ("max_position_embeddings", CONTEXT.into()),
    ] {
        configure(model.path(), key, value.into());
    }

    let path = model.path().join("plan");
    let tokens = &fixture.tokens[..4];
    let flags = format!(
        "--memory 32GiB --cores 2 --chunk 4 --context {CONTEXT} --residency fully-resident -o"
    );
    fixture::json(forebay("plan", model.path(), &flags).arg(&path));
    let plan = Plan::decode(&fs::read(&path).unwrap()).unwrap();
    let mut weights = plan.chips[0].pages.pages.iter().filter(|page| page.is_weights());
    assert!(
        weights
            .any(|page| matches!(page.home, PagePlacement::Device(Bank::HBM, at) if at > FOUR_GIB))
    );

    let large = options().memory(8 * FOUR_GIB).chunk(4).context(CONTEXT).residency(FullyResident);
    let [small, large] =
        [options().context(32), large].map(|options| logits(model.path(), &options, tokens, 2));
    assert!(bits(&small) == bits(&large));
}

#[test]
fn an_embedding_and_an_lm_head_eight_times_the_only_tier_stream_in_tiles() {
    const REPEATS: usize = 84;
    let fixture = Fixture::named("llama");
    let model = fixture.safetensors().unwrap();
    let sram = 128 * KIB;
    edit_tensors(model.path(), |tensors| {
        for name in ["model.embed_tokens.weight", "lm_head.weight"] {
            let tensor = tensors.get_mut(name).unwrap();
            tensor.bytes = tensor.bytes.repeat(REPEATS);
            tensor.shape[0] *= REPEATS as u64;
            assert!(tensor.bytes.len() as u64 > 8 * sram);
        }
    });
    let known = fixture.expected[0].len();
    configure(model.path(), "vocab_size", (REPEATS * known).into());

    // Each token is taken from another copy of its row.
    let copies = fixture.tokens.iter().zip((0..REPEATS).cycle());
    let tokens: Vec<_> = copies.map(|(token, copy)| token + (copy * known) as u32).collect();
    let found = logits(
        model.path(),
        &options().sram(sram).hbm(0).host_cache(0).speculation(false),
        &tokens,
        68,
    );
    let expected: Vec<_> = fixture.expected[68..].iter().map(|row| row.repeat(REPEATS)).collect();
    assert!(fixture::largest_difference(&found, &expected) < 0.15);
}

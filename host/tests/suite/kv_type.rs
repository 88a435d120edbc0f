//! `--kv-type q8_0`: close to transformers' logits, the same bits with any other option, and never
//! mixed up with an F16 cache.

use forebay::{ErrorKind, KvType, Model, Options};
use serde_json::Value;

use crate::fixture::{
    Fixture, assert_refused, bits, forebay, json, largest_difference, logits, options, scratch,
};
use crate::same_bits::{PROMPT, option_sets};

fn q8_0(options: Options) -> Options {
    options.kv_type(KvType::Q8_0)
}

#[test]
fn a_q8_0_cache_gives_the_same_bits_at_any_budget_chunk_core_and_chip_count() {
    // A sliding window, sinks with experts, and recurrent state beside the cache.
    for fixture in ["llama", "gemma3", "gpt-oss", "qwen3-next"].map(Fixture::named) {
        let folder = fixture.safetensors().unwrap();
        let run = |options: &Options| logits(folder.path(), options, &fixture.tokens, PROMPT);
        let plain = run(&q8_0(options()));
        let error = largest_difference(&plain, &fixture.expected[PROMPT..]);
        assert!(error < 0.25, "{} is off by {error}", fixture.name);
        assert!(bits(&plain) != bits(&run(&options())), "{} has kept F16", fixture.name);
        let on_chips = [2, 3].map(|chips| options().chips(chips).cores(1));
        for options in option_sets().into_iter().chain(on_chips).map(q8_0) {
            assert!(bits(&run(&options)) == bits(&plain), "{}: {options:?}", fixture.name);
        }
    }
}

#[test]
fn a_spilled_q8_0_cache_and_a_draft_model_change_no_token() {
    let fixture = Fixture::named("llama");
    let folder = fixture.safetensors().unwrap();
    let run = |flags: &str| {
        let tokens = vec![fixture.token_list(); 6].join(",");
        let flags = format!("--kv-type q8_0 --tokens {tokens} -n 40 --ignore-eos {flags}");
        let mut command = forebay("run", folder.path(), &flags);
        json(command.current_dir(folder.path()).args(["--memory=256MiB", "--spill-dir=."]))
    };
    let plain = run("--no-speculation");
    assert_eq!(plain["kv_type"], "q8_0");
    let spilled = run("--hbm 0 --sram 96KiB --cores 1 --host-cache 0 --context 512");
    assert!(spilled["spilled_bytes"].as_u64() > Some(0), "{spilled}");
    assert_eq!(spilled["tokens"], plain["tokens"]);
    let drafted = run("--draft . --residency layerwise-host");
    assert!(drafted["accepted_tokens"].as_u64() > Some(0), "{drafted}");
    assert_eq!(drafted["tokens"], plain["tokens"]);
}

#[test]
fn plan_shows_the_type_its_bytes_and_what_an_image_needs() {
    let folder = Fixture::named("llama").safetensors().unwrap();
    // Two layers have a key and a value for each of two heads, of 16 values.
    let heads = 2 * 2 * 2;
    for (ty, head_bytes) in [("f16", 16 * 2), ("q8_0", 16 + 2)] {
        let flags = format!("--memory 256MiB --context 96 --kv-type {ty}");
        let plan = json(&mut forebay("plan", folder.path(), &flags));
        assert_eq!(plan["kv_type"], ty);
        let tiers = plan["chips"][0]["bytes"]["kv_cache_and_recurrent_state"].as_object().unwrap();
        let bytes: u64 = tiers.values().filter_map(Value::as_u64).sum();
        assert_eq!(bytes, 96 * heads * head_bytes, "{ty}");
        let operations = plan["image"]["operations"].as_array().unwrap();
        assert_eq!(operations.contains(&"KvQ8_0".into()), ty == "q8_0");
        let table = forebay("plan", folder.path(), &flags).output().unwrap().stdout;
        assert!(String::from_utf8(table).unwrap().contains(&format!("KV cache in {ty}")));
    }
}

#[test]
fn a_saved_plan_is_followed_only_with_its_own_type() {
    let folder = Fixture::named("llama").safetensors().unwrap();
    let saved = scratch();
    let command = |verb, flags: &str| {
        let mut command = forebay(verb, folder.path(), &format!("--memory 256MiB {flags}"));
        command.current_dir(saved.path());
        command
    };
    for (ty, other) in [("q8_0", ""), ("f16", "--kv-type q8_0")] {
        json(&mut command("plan", &format!("--kv-type {ty} -o saved")));
        assert_eq!(json(&mut forebay("inspect", saved.path().join("saved"), ""))["kv_type"], ty);
        let run = |flags: &str| command("run", &format!("--tokens 5,6,7 -n 8 {flags}"));
        let followed = json(&mut run(&format!("--kv-type {ty} --plan saved")));
        assert_eq!(followed["kv_type"], ty);
        assert_eq!(followed["tokens"], json(&mut run(&format!("--kv-type {ty}")))["tokens"]);
        let output = run(&format!("{other} --plan saved")).output().unwrap();
        assert_refused(&output, 2, &["saved", &format!("made with --kv-type {ty}")]);
    }
}

#[test]
fn mla_is_refused_by_name() {
    let mla = Fixture::named("deepseek-v3").safetensors().unwrap();
    for (verb, flags) in [("run", "--tokens 1,2"), ("plan", "")] {
        let output = forebay(verb, mla.path(), flags).arg("--kv-type=q8_0").output().unwrap();
        assert_refused(&output, 2, &["--kv-type q8_0", "MLA"]);
    }
    let error = Model::open(mla.path()).unwrap().load(&q8_0(options())).unwrap_err();
    assert!(error.kind() == ErrorKind::Usage && error.to_string().contains("MLA"), "{error}");
}

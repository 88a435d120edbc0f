//! Tensor and expert parallelism: several chips give the logits of one, bit for bit.

use std::fs;
use std::path::Path;

use forebay::planning::{self, Plan, VerifyError};
use forebay::{ExecutionResidency, Options};
use serde_json::Value;

use crate::fixture::{Fixture, KIB, bits, forebay, json, logits, options, scratch};

const PROMPT: usize = 67;

fn assert_as_on_one_chip(fixture: &Fixture, model: &Path, choices: &[Options]) {
    let alone = logits(model, &options(), &fixture.tokens, PROMPT);
    for choice in choices {
        let together = logits(model, choice, &fixture.tokens, PROMPT);
        assert!(bits(&together) == bits(&alone), "{} differs with {choice:?}", fixture.name);
    }
}

fn on(chips: u32) -> Options {
    options().chips(chips).cores(1)
}

#[test]
fn every_family_gives_the_same_bits_on_two_chips() {
    for fixture in Fixture::all() {
        if let Some(folder) = fixture.safetensors() {
            assert_as_on_one_chip(&fixture, folder.path(), &[on(2)]);
        }
        if let Some(file) = fixture.gguf() {
            assert_as_on_one_chip(&fixture, &file, &[on(2)]);
        }
    }
}

#[test]
fn counts_that_do_not_divide_give_the_same_bits() {
    // 14 query heads, 2 KV heads, 101 tokens and 5 experts; fused tensors; weights stored `[K, N]`;
    // a QK-norm across all heads.
    for fixture in ["qwen3-moe-odd-counts", "phi3", "gpt2", "minimax-m2"].map(Fixture::named) {
        let choices = [on(3), on(4).cores(2), on(8)];
        assert_as_on_one_chip(&fixture, fixture.safetensors().unwrap().path(), &choices);
    }
}

#[test]
fn chips_give_the_same_bits_with_any_placement() {
    let choices = [
        on(2).residency(ExecutionResidency::LayerwiseHost),
        on(2).sram(64 * KIB).hbm(256 * KIB).host_cache(0).staged(true),
        on(3).sram(320 * KIB).hbm(0).host_cache(0).chunk(7),
    ];
    for fixture in ["llama", "qwen3-q8_0", "qwen2-moe"].map(Fixture::named) {
        assert_as_on_one_chip(&fixture, &fixture.gguf().unwrap(), &choices);
    }
}

/// The report and the logits of a run of the command.
fn run(flags: &str, relay: &str) -> (Value, Vec<u8>) {
    let fixture = Fixture::named("qwen2-moe");
    let folder = scratch();
    let file = folder.path().join("logits");
    let flags =
        format!("--tokens {} -n 4 --ignore-eos --memory 128MiB {flags}", fixture.token_list());
    let mut command = forebay("run", fixture.gguf().unwrap(), &flags);
    let report = json(command.env("FOREBAY_RELAY", relay).arg("--logits").arg(&file));
    (report, fs::read(file).unwrap())
}

#[test]
fn board_processes_exchange_through_a_shared_area_or_through_the_host() {
    let (_, alone) = run("", "");
    for relay in ["", "1"] {
        let (report, together) = run("--chips 3", relay);
        assert!(together == alone && report["chips"] == 3, "{report}");
    }
}

fn saved_plan(folder: &Path) -> Plan {
    let model = Fixture::named("phi3").safetensors().unwrap();
    let file = folder.join("plan");
    let report = json(forebay("plan", model.path(), "--chips 2 --memory 128MiB -o").arg(&file));
    assert!(report["collective_bytes_per_token"].as_u64() > Some(0));
    json(forebay("run", model.path(), "--tokens 1,2 -n 2 --plan").arg(&file));
    planning::load(file).unwrap().into_inner()
}

#[test]
fn the_manifest_names_slices_and_collectives() {
    let Plan { names, manifest, .. } = saved_plan(scratch().path());
    let named = |name: &str| names.find(name).unwrap();
    let fused = named("model.layers.0.self_attn.qkv_proj.weight@1");
    let slice = manifest.slices.iter().find(|slice| slice.tensor == fused).unwrap();
    // The second half of 4 query heads, and of 2 key and 2 value heads, all 16 wide.
    assert_eq!((slice.axis, &slice.ranges[..]), (0, &[32..64, 80..96, 112..128][..]));
    assert_eq!(manifest.chip_running(fused), 1);
    assert_eq!(manifest.chip_running(named("model.norm.weight")), 0);

    let gather = manifest.collectives.iter().find(|it| it.result == named("layer.0.attention"));
    let gather = gather.unwrap();
    assert_eq!(gather.partials, ["layer.0.attention@0", "layer.0.attention@1"].map(named));
    assert!(gather.statements.iter().all(|&it| manifest.collective_folding(it) == Some(gather)));
}

#[test]
fn a_manifest_with_an_overlap_a_gap_or_a_missing_chip_is_refused() {
    let plan = saved_plan(scratch().path());
    let refusal = |change: fn(&mut Plan)| {
        let mut plan = plan.clone();
        change(&mut plan);
        planning::verify(plan).unwrap_err()
    };
    let overlap = refusal(|plan| plan.manifest.slices[1].ranges[0].start -= 1);
    assert!(matches!(overlap, VerifyError::SlicesOverlap { .. }), "{overlap}");
    let gaps: [fn(&mut Plan); 2] = [
        |plan| plan.manifest.slices[1].ranges[0].start += 1,
        |plan| drop(plan.manifest.slices.pop()),
    ];
    assert!(gaps.map(refusal).iter().all(|gap| matches!(gap, VerifyError::SlicesGap { .. })));
    let missing = refusal(|plan| plan.manifest.place(plan.manifest.slices[0].tensor, 2));
    assert_eq!(missing, VerifyError::Manifest);
    let swapped = refusal(|plan| plan.chips.swap(0, 1));
    assert_eq!(swapped, VerifyError::OutOfStep { chip: 0 });
}

//! What an entry is tied to, and the golden files of its format.

use std::fs::File;
use std::time::{Duration, SystemTime};

use forebay::MoeExpertStrategy;

use super::*;
use crate::fixture::{forebay, json};
use crate::rewrite::edit_tensors;

/// Gives the weights a time that does not depend on the checkout.
fn set_time(folder: &TempDir, seconds: u64) {
    let weights = File::open(folder.path().join("model.safetensors")).unwrap();
    weights.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)).unwrap();
}

fn copy_of(name: &str) -> TempDir {
    let folder = Fixture::named(name).safetensors().unwrap();
    set_time(&folder, 1_000_000_000);
    folder
}

#[test]
fn a_setting_that_changes_the_bits_finds_no_entry() {
    let model = model("gpt-oss");
    let folder = scratch();
    let options = cached(folder.path());
    let prompt = prompt(&[(0, 60)]);
    let preferring = |strength| options.clone().prefer_cached_experts(strength);
    let all = [
        options.clone(),
        options.clone().kv_type(KvType::Q8_0),
        options.clone().chips(2),
        options.clone().expert_strategy(MoeExpertStrategy::Scalar),
        preferring(0.9).assume_cached_experts(2),
        preferring(0.5).assume_cached_experts(2),
        preferring(0.9).assume_cached_experts(1),
    ];
    for (case, options) in all.iter().enumerate() {
        assert_eq!(ask_anew(&model, options, &prompt).computed, 60, "case {case}");
    }
    assert_eq!(computed(&model, &options, &prompt), 1);
    assert_eq!(warnings(), [""; 0]);
}

#[test]
fn other_weights_or_another_config_find_no_entry() {
    let folder = scratch();
    let prompt = prompt(&[(0, 40)]);
    let computed = |copy: &TempDir| {
        computed(&Model::open(copy.path()).unwrap(), &cached(folder.path()), &prompt)
    };
    let copy = copy_of("llama");
    edit_tensors(copy.path(), |_| {});
    set_time(&copy, 1);
    assert_eq!([computed(&copy), computed(&copy)], [40, 1]);

    // One weight that no sample has.
    edit_tensors(copy.path(), |tensors| {
        tensors.get_mut("model.layers.0.self_attn.k_proj.weight").unwrap().bytes[1001] ^= 1;
    });
    set_time(&copy, 2);
    assert_eq!(computed(&copy), 40);
    configure(copy.path(), "rms_norm_eps", 0.01.into());
    assert_eq!(computed(&copy), 40);
}

/// With `FOREBAY_NEW_GOLDEN=1` it writes the files, which a new version of the format needs.
#[test]
fn the_golden_entries_are_found_and_give_the_logits_of_a_run_without_them() {
    let golden = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/prefix-cache-1");
    for (name, resumed) in [("qwen2-window", 49), ("lfm2", 34)] {
        let copy = copy_of(name);
        let run = |isa: &str, cache: Option<&Path>| {
            let tokens: Vec<_> = (0..50).map(|at| (3 + at * 7 % 97).to_string()).collect();
            let flags = "--memory 64MiB --cores 1 -n 2 --ignore-eos --logits logits --tokens";
            let mut run = forebay("run", copy.path(), &format!("{flags} {}", tokens.join(",")));
            run.current_dir(copy.path()).env("FOREBAY_ISA", isa);
            run.args(cache.iter().flat_map(|cache| [Path::new("--prefix-cache"), cache]));
            (json(&mut run), fs::read(copy.path().join("logits")).unwrap())
        };
        if std::env::var_os("FOREBAY_NEW_GOLDEN").is_some() {
            run("scalar", Some(&golden.join(name)));
            fs::remove_file(golden.join(name).join("forebay-prefix-cache.lock")).unwrap();
        }
        let folder = scratch();
        for path in entries(&golden.join(name)).keys() {
            fs::copy(path, folder.path().join(path.file_name().unwrap())).unwrap();
        }
        let (report, logits) = run("scalar", Some(folder.path()));
        assert_eq!([&report["cached_tokens"], &report["prefill_tokens"]], [resumed, 50 - resumed]);
        assert!(logits == run("scalar", None).1, "{name}");

        let best = fixture::kernels().isa().name();
        let (report, _) = run(best, Some(folder.path()));
        assert_eq!(report["cached_tokens"], if best == "scalar" { resumed } else { 0 }, "{best}");
    }
}

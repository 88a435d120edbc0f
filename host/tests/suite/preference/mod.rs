//! `--prefer-cached-experts`: its answers depend on the tokens and its two settings, and on nothing
//! else of a run.

mod reference;

use std::fs;
use std::path::Path;

use forebay::{Model, Options, Sampling};
use serde_json::Value;
use tempfile::TempDir;

use crate::fixture::{Fixture, KIB, assert_refused, bits, forebay, json, logits, options};
use crate::rewrite::{configure, edit_tensors};

const LAYERS: u64 = 8;
const TOP_K: u64 = 4;
const PROMPT: usize = 60;
const PREFER: &str = "--prefer-cached-experts 2 --assume-cached-experts 4";
const PAGED: &str = "--memory 256M --sram 128K --hbm 1380K --host-cache 0 --context 160 --cores 2";
const KEY: &str = "prefer_cached_experts";

/// A fixture with its second layer repeated, and with more choices than the two that are kept.
fn deep(name: &str) -> (Fixture, TempDir) {
    let fixture = Fixture::named(name);
    let model = fixture.safetensors().unwrap();
    configure(model.path(), "num_hidden_layers", LAYERS.into());
    configure(model.path(), "num_experts_per_tok", TOP_K.into());
    edit_tensors(model.path(), |tensors| {
        // DeepSeek's third layer is for multi-token prediction.
        tensors.retain(|name, _| !name.starts_with("model.layers.2."));
        for (name, tensor) in tensors.clone() {
            let Some(rest) = name.strip_prefix("model.layers.1.") else { continue };
            tensors.extend(
                (2..LAYERS).map(|at| (format!("model.layers.{at}.{rest}"), tensor.clone())),
            );
        }
    });
    (fixture, model)
}

fn preferring(strength: f32) -> Options {
    options().prefer_cached_experts(strength).assume_cached_experts(4)
}

fn run(model: &Path, flags: &str) -> Value {
    json(&mut forebay("run", model, &format!("--ignore-eos {flags}")))
}

#[test]
fn a_strength_of_zero_changes_no_bit_and_another_changes_the_logits() {
    // A softmax, and a sigmoid with a bias and groups.
    for (fixture, model) in ["qwen3-moe", "deepseek-v3"].map(deep) {
        let with = |options| bits(&logits(model.path(), &options, &fixture.tokens, PROMPT));
        let exact = with(options());
        assert!(with(preferring(0.0)) == exact && with(preferring(2.0)) != exact);
    }
}

#[test]
fn no_chunk_budget_or_chip_count_changes_a_bit() {
    for (fixture, model) in ["qwen3-moe", "deepseek-v3"].map(deep) {
        let base = preferring(2.0);
        let expected = logits(model.path(), &base, &fixture.tokens, PROMPT);
        for options in [
            base.clone().chunk(1),
            base.clone().cores(3).chunk(7),
            base.clone().chips(2).cores(1),
            base.clone().staged(true).sram(64 * KIB),
            base.clone().sram(128 * KIB).hbm(1200 * KIB).host_cache(0).context(96),
            // The model of the cache is paged too.
            base.clone().sram(128 * KIB).hbm(256 * KIB).host_cache(0).context(96),
        ] {
            let found = logits(model.path(), &options, &fixture.tokens, PROMPT);
            assert!(bits(&found) == bits(&expected), "{} with {options:?}", fixture.name);
        }
        // The last token as part of a prompt, and not decoded.
        let whole = logits(model.path(), &base, &fixture.tokens, fixture.tokens.len() - 1);
        assert!(bits(&whole) == bits(&expected[expected.len() - 1..]));
    }
}

#[test]
fn a_prompt_that_diverges_from_the_last_gets_the_logits_that_it_gets_alone() {
    let (fixture, model) = deep("qwen3-moe");
    let options = preferring(2.0);
    let mut session = Model::open(model.path()).unwrap().load(&options).unwrap();
    for shared in [70, 65, 20] {
        let prompt = [&fixture.tokens[..shared], &[7, 8, 9]].concat();
        let mut generation = session.generate(&prompt, Sampling::default()).unwrap().stop_at(&[]);
        generation.next().unwrap().unwrap();
        assert_eq!(generation.cached_tokens() > 0, shared == 65);
        let alone = logits(model.path(), &options, &prompt, prompt.len() - 1);
        assert!(bits(&[generation.logits().to_vec()]) == bits(&alone), "{shared}");
    }
    assert!(session.changed_expert_choices() > 0);
}

#[test]
fn rejected_draft_tokens_leave_no_trace() {
    let (_, model) = deep("qwen3-moe");
    // The draft routes exactly, and the target samples, so some draft tokens are wrong.
    let draft = Fixture::named("qwen3-moe").safetensors().unwrap();
    let [plain, drafted] = ["--no-speculation", &format!("--draft {}", draft.path().display())]
        .map(|speculation| {
            let file = model.path().join("logits");
            let flags = "--memory 256M --cores 2 --residency layerwise-host -n 60";
            let prompt = "--tokens 5,9,33,5,9,33,5,9,33,5,9,33,5,9";
            let flags =
                format!("{flags} {prompt} {PREFER} {speculation} --logits {}", file.display());
            (run(model.path(), &flags), fs::read(file).unwrap())
        });
    assert!(drafted.0["drafted_tokens"].as_u64() > drafted.0["accepted_tokens"].as_u64());
    assert!(drafted.1 == plain.1);
}

#[test]
fn it_saves_misses_and_the_summary_counts_what_it_changed() {
    let (_, model) = deep("qwen3-moe");
    // So hot that both runs draw nearly the same tokens.
    let flags =
        format!("--tokens 5,9,33 -n 151 --no-speculation --temperature 99 --seed 1 {PAGED}");
    let exact = run(model.path(), &flags);
    let flags = format!("{flags} {PREFER}");
    let preferred = run(model.path(), &flags);
    let count = |report: &Value, key: &str| report["experts"][key].as_u64().unwrap();
    let misses = [&preferred, &exact].map(|report| count(report, "misses"));
    assert!(4 * misses[0] < 3 * misses[1], "{misses:?}");
    assert!(count(&preferred, "prefetch_hits") > 0);

    // The last layer stays exact.
    let choices = (3 + 150) * (LAYERS - 1) * TOP_K;
    let changed = preferred[KEY]["changed_choices"].as_u64().unwrap();
    assert!(exact[KEY].is_null() && preferred[KEY]["choices"] == choices && changed > 0);
    let output = forebay("run", model.path(), &format!("--ignore-eos {flags}")).output().unwrap();
    let summary = String::from_utf8_lossy(&output.stderr);
    assert!(summary.contains(&format!("{changed} of {choices} choices changed")), "{summary}");
}

#[test]
fn perplexity_routes_as_decode_does() {
    let (fixture, model) = deep("qwen3-moe");
    let tokens = &fixture.tokens;
    let middle = tokens.len() / 2;
    let rows = logits(model.path(), &preferring(2.0), tokens, middle);
    let losses = rows.iter().zip(&tokens[middle + 1..]).map(|(row, &next)| {
        let sum: f64 = row.iter().map(|&logit| f64::from(logit).exp()).sum();
        sum.ln() - f64::from(row[next as usize])
    });
    let expected = (losses.sum::<f64>() / (rows.len() - 1) as f64).exp();
    let flags = format!("--tokens {} --window {} {PREFER}", fixture.token_list(), tokens.len());
    let report = json(&mut forebay("perplexity", model.path(), &flags));
    assert!((report["perplexity"].as_f64().unwrap() / expected - 1.0).abs() < 1e-6, "{report}");
    assert!(report[KEY]["changed_choices"].as_u64() > Some(0));
}

#[test]
fn the_modelled_size_follows_the_caps_alone() {
    let (_, model) = deep("qwen3-moe");
    let size = |verb, flags: &str| {
        let caps = "--memory 256M --sram 128K --host-cache 0 --prefer-cached-experts";
        let report = json(&mut forebay(verb, model.path(), &format!("{caps} {flags}")));
        assert_eq!(
            report[KEY]["strength"].as_f64().unwrap() as f32,
            Options::RECOMMENDED_PREFERENCE
        );
        report[KEY]["assumed_cached_experts"].as_u64().unwrap()
    };
    let planned = size("plan", "--hbm 320K --parallel 2");
    assert_eq!(size("run", "--hbm 320K --tokens 1 -n 1 --no-speculation"), planned);
    assert!(size("plan", "--hbm 256K") < planned);
}

#[test]
fn a_plan_is_followed_only_with_its_own_routing() {
    let (_, model) = deep("qwen3-moe");
    let path = model.path().join("saved.plan");
    let save = |flags: &str| {
        json(forebay("plan", model.path(), &format!("{PAGED} {flags} -o")).arg(&path))
    };
    let follow = |flags: &str| format!("--tokens 5,9 -n 20 --plan {} {flags}", path.display());
    let refused = |flags, words: &[&str]| {
        assert_refused(&forebay("run", model.path(), &follow(flags)).output().unwrap(), 2, words)
    };
    let made = save(PREFER);
    assert_eq!(json(&mut forebay("inspect", &path, ""))[KEY], made[KEY]);
    let shown = String::from_utf8(forebay("inspect", &path, "").output().unwrap().stdout).unwrap();
    assert!(shown.contains("prefers cached experts, by 2 in a modelled cache of 4"), "{shown}");
    let planned = run(model.path(), &follow("--prefer-cached-experts 2"));
    let direct = run(model.path(), &format!("--tokens 5,9 -n 20 {PAGED} {PREFER}"));
    assert_eq!(planned["tokens"], direct["tokens"]);
    assert_eq!(planned[KEY]["assumed_cached_experts"], 4);
    refused("", &[PREFER]);
    refused("--prefer-cached-experts 1", &[PREFER]);
    save("");
    refused(PREFER, &["leave --prefer-cached-experts out"]);
}

#[test]
fn a_preference_that_can_do_nothing_says_why_and_a_bad_one_is_refused() {
    let flags = "--memory 256M --tokens 1 -n 1 --prefer-cached-experts";
    for (name, reason) in [("llama", "two"), ("qwen3-moe", "two"), ("granite-moe", "all experts")] {
        let report = run(Fixture::named(name).safetensors().unwrap().path(), flags);
        assert_eq!(report[KEY]["is_active"], false);
        assert!(report[KEY]["reason"].as_str().unwrap().contains(reason), "{report}");
    }
    let model = Fixture::named("granite-moe").safetensors().unwrap();
    for assumed in [0, 5] {
        let report = run(model.path(), &format!("{flags} --assume-cached-experts {assumed}"));
        assert!(report[KEY]["reason"].as_str().unwrap().contains("--assume"), "{report}");
    }
    for strength in ["-1", "nan", "inf", "much"] {
        let output = forebay("run", model.path(), &format!("{flags} {strength}")).output().unwrap();
        assert_refused(&output, 2, &["--prefer-cached-experts"]);
    }
}

#[test]
fn a_model_that_is_taken_for_the_strength_gets_advice() {
    let mut command = forebay("run", "--prefer-cached-experts", "model.gguf --tokens 1");
    assert_refused(&command.output().unwrap(), 2, &["model.gguf", "put it before this flag"]);
}

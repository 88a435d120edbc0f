//! Mixtures of experts (MoE): their layouts and kernels, the expert cache and prefetch.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use forebay::{Model, MoeExpertStrategy, Options, Sampling};
use serde_json::Value;
use tempfile::TempDir;

use crate::fixture::{
    Fixture, KIB, assert_refused, bits, forebay, json, largest_difference, logits, options,
};
use crate::rewrite::{Tensor, configure, edit_tensors};

const LAYERS: u64 = 12;
const EXPERTS: u64 = 8;
const CHOICES: u64 = 2;

/// Qwen3-MoE with its layers repeated, so that a cache has experts to choose between.
fn deep_model() -> (Fixture, TempDir) {
    let fixture = Fixture::named("qwen3-moe");
    let model = fixture.safetensors().unwrap();
    configure(model.path(), "num_hidden_layers", LAYERS.into());
    edit_tensors(model.path(), |tensors| {
        for (name, tensor) in tensors.clone() {
            for layer in 2..LAYERS {
                if let Some(rest) = name.strip_prefix(&format!("model.layers.{}.", layer % 2)) {
                    tensors.insert(format!("model.layers.{layer}.{rest}"), tensor.clone());
                }
            }
        }
    });
    (fixture, model)
}

/// Flags that leave experts on disk, and `hbm` KiB for the other weights and the cache.
fn paged(hbm: u64) -> String {
    format!("--memory 256M --sram 128K --hbm {hbm}K --host-cache 0 --context 96 --cores 2")
}

fn trace_of(model: &Path, flags: &str) -> Vec<Value> {
    let path = model.join("trace.json");
    json(forebay("run", model, flags).arg("--trace").arg(&path));
    let trace: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    trace["traceEvents"].as_array().unwrap().clone()
}

#[test]
fn every_size_of_cache_gives_the_same_bits() {
    let (fixture, model) = deep_model();
    let resident = logits(model.path(), &options(), &fixture.tokens, 40);
    for (hbm, host_cache) in [(512, 0), (900, 0), (1000, 0), (1500, 0), (1500, 512), (1400, 4096)] {
        let options =
            options().sram(128 * KIB).hbm(hbm * KIB).host_cache(host_cache * KIB).context(96);
        let found = logits(model.path(), &options, &fixture.tokens, 40);
        assert!(bits(&found) == bits(&resident), "{options:?}");
    }
}

#[test]
fn experts_in_kv_blocks_give_the_same_bits_as_sequences_grow_and_roll_back() {
    let (fixture, model) = deep_model();
    let tokens: Vec<_> = fixture.tokens.iter().copied().cycle().take(200).collect();
    // Each prompt keeps what it shares with the last, and the blocks after that are freed.
    let logits_at_lengths = |options: &Options| {
        let mut session = Model::open(model.path()).unwrap().load(options).unwrap();
        let mut rows = Vec::new();
        for length in [20, 60, 190, 30, 125, 3, 190] {
            let generation = session.generate(&tokens[..length], Sampling::default());
            let mut generation = generation.unwrap().stop_at(&[]);
            for _ in 0..6 {
                generation.next().unwrap().unwrap();
                rows.push(generation.logits().to_vec());
            }
        }
        bits(&rows)
    };
    let resident = logits_at_lengths(&options());
    for (hbm, staged) in [(1200, false), (1500, true)] {
        let options = options().sram(128 * KIB).hbm(hbm * KIB).host_cache(0).context(200);
        assert!(logits_at_lengths(&options.staged(staged)) == resident, "{hbm} KiB");
    }
}

#[test]
fn a_long_context_takes_the_room_of_experts_only_once_it_is_reached() {
    let (_, model) = deep_model();
    let [short, long] = [32, 384].map(|context| {
        let flags = paged(1500).replace("--context 96", &format!("--context {context}"));
        let flags = format!("{flags} --chunk 8 --no-speculation");
        let plan = json(&mut forebay("plan", model.path(), &flags));
        let run = json(&mut forebay("run", model.path(), &format!("{flags} --tokens 5,9 -n 4")));
        (plan, run["expert_cache_capacity"].as_u64().unwrap())
    });
    let state = long.0["residency"]["placed"].as_array().unwrap();
    let state_bytes: u64 = state.iter().map(|part| part["bytes"].as_u64().unwrap()).sum();
    assert!(state_bytes > 1500 * KIB / 4);
    assert!(state.iter().all(|part| part["tier"] != "disk"), "{state:?}");
    // Only the demand ring grows.
    assert!(long.1 > 0 && 8 * long.1 >= 7 * short.1, "{} and {}", long.1, short.1);
    let disk = |cost: &Value| cost["bytes_per_token"]["disk"].as_f64().unwrap();
    assert!(disk(&long.0) <= 1.1 * disk(&short.0));
    assert!(disk(&long.0["context_full"]) > 1.1 * disk(&long.0));
}

#[test]
fn decode_caches_experts_in_the_buffers_of_prefill() {
    let (_, model) = deep_model();
    let prompt = ["5"; 80].join(",");
    // The first token comes from prefill, and the second from a decode step.
    let [in_prefill, in_decode] = [1, 2].map(|tokens| {
        let flags = format!("--tokens {prompt} -n {tokens} {}", paged(1500));
        let flags = format!("{flags} --chunk 80 --ignore-eos --no-speculation");
        json(&mut forebay("run", model.path(), &flags))["expert_cache_capacity"].as_u64().unwrap()
    });
    assert!(in_prefill < in_decode, "{in_prefill} and {in_decode}");
}

#[test]
fn a_run_reports_every_choice_as_a_hit_or_a_miss() {
    let (_, model) = deep_model();
    let [none, some] = [512, 1500].map(|hbm| {
        let flags = format!(
            "--tokens 5,9,33 -n 41 --ignore-eos --no-speculation --temperature 1 --seed 1 {}",
            paged(hbm)
        );
        let report = json(&mut forebay("run", model.path(), &flags));
        let counts = ["hits", "misses", "foreseen", "wasted_reads"];
        let [hits, misses, prefetch_hits, wasted] =
            counts.map(|key| report["experts"][key].as_u64().unwrap());
        assert_eq!(report["experts"]["prefetch_hits"], prefetch_hits);
        assert_eq!(hits + misses, 40 * LAYERS * CHOICES);
        (report["expert_cache_capacity"].as_u64().unwrap(), hits, prefetch_hits, wasted)
    });
    assert_eq!(none, (0, 0, 0, 0));
    let (capacity, hits, prefetch_hits, _) = some;
    assert!(
        (16..LAYERS * EXPERTS).contains(&capacity) && hits > 0 && prefetch_hits > 0,
        "{some:?}"
    );
}

#[test]
fn a_step_reads_each_chosen_expert_once_and_no_other() {
    let (fixture, model) = deep_model();
    // Without a cache, with one that is smaller than a layer, and with a large one.
    for (hbm, tokens) in [(512, 70), (1000, 70), (1500, 70), (1500, 1)] {
        let list: Vec<_> = fixture.tokens[..tokens].iter().map(u32::to_string).collect();
        let events =
            trace_of(model.path(), &format!("--tokens {} -n 1 {}", list.join(","), paged(hbm)));
        let named = |name: &'static str| events.iter().filter(move |event| event["name"] == name);
        let mut chosen = HashSet::new();
        for event in named("experts") {
            let first = event["args"]["layer"].as_u64().unwrap();
            for expert in event["args"]["chosen"].as_array().unwrap() {
                // Each of the three matrices is one page.
                chosen
                    .extend((0..3).map(|stack| first + stack * EXPERTS + expert.as_u64().unwrap()));
            }
        }
        let first = named("experts").next().unwrap()["args"]["layer"].as_u64().unwrap();
        let read = events
            .iter()
            .filter_map(|event| event["name"].as_str()?.strip_prefix("read page ")?.parse().ok());
        let read: Vec<u64> =
            read.filter(|page| (first..first + 3 * EXPERTS * LAYERS).contains(page)).collect();
        let steps = named("step").count();
        assert!(
            chosen
                .iter()
                .all(|page| (1..=steps).contains(&read.iter().filter(|&it| it == page).count()))
        );
        // A step of one token also prefetches.
        assert!(tokens == 1 || read.iter().all(|page| chosen.contains(page)));
    }
}

#[test]
fn experts_one_by_one_and_packed_give_the_same_bits() {
    let fixture = Fixture::named("qwen3-moe");
    let model = fixture.safetensors().unwrap();
    let one_by_one = logits(model.path(), &options(), &fixture.tokens, 60);
    edit_tensors(model.path(), |tensors| {
        for (layer, (packed, parts)) in (0..2).flat_map(|layer| {
            [("gate_up_proj", &["gate", "up"][..]), ("down_proj", &["down"])].map(|it| (layer, it))
        }) {
            let experts = format!("model.layers.{layer}.mlp.experts");
            let names = (0..EXPERTS).flat_map(|expert| {
                parts.iter().map(move |part| format!("{expert}.{part}_proj.weight"))
            });
            let all: Vec<_> =
                names.map(|name| tensors.remove(&format!("{experts}.{name}")).unwrap()).collect();
            let shape = vec![EXPERTS, parts.len() as u64 * all[0].shape[0], all[0].shape[1]];
            let bytes = all.iter().flat_map(|part| part.bytes.clone()).collect();
            tensors.insert(
                format!("{experts}.{packed}"),
                Tensor { dtype: all[0].dtype.clone(), shape, bytes },
            );
        }
    });
    assert!(bits(&logits(model.path(), &options(), &fixture.tokens, 60)) == bits(&one_by_one));
}

#[test]
fn a_missing_or_odd_expert_is_refused_by_name() {
    const NAME: &str = "model.layers.1.mlp.experts.5.up_proj.weight";
    let refused = |change: &dyn Fn(&Path), word| {
        let model = Fixture::named("qwen3-moe").safetensors().unwrap();
        change(model.path());
        assert_refused(&forebay("run", model.path(), "--tokens 1").output().unwrap(), 1, &[word]);
    };
    refused(&|model| edit_tensors(model, |all| drop(all.remove(NAME))), NAME);
    refused(
        &|model| edit_tensors(model, |all| all.get_mut(NAME).unwrap().dtype = "BF16".into()),
        NAME,
    );
    refused(&|model| configure(model, "num_experts_per_tok", 9.into()), "num_experts_per_tok");
    refused(&|model| configure(model, "num_experts", 0.into()), "num_experts");
}

#[test]
fn the_scalar_strategy_matches_transformers_with_other_bits() {
    let fixture = Fixture::named("mixtral");
    let [auto, scalar] = [MoeExpertStrategy::Auto, MoeExpertStrategy::Scalar].map(|strategy| {
        logits(&fixture.gguf().unwrap(), &options().expert_strategy(strategy), &fixture.tokens, 60)
    });
    assert!(largest_difference(&scalar, &fixture.expected[60..]) < 0.01);
    let has_vectors = crate::fixture::kernels().isa().name() != "scalar";
    assert_eq!(bits(&auto) != bits(&scalar), has_vectors);
}

#[test]
fn tensor_cores_are_refused_before_the_run_where_the_type_or_the_board_lacks_them() {
    let floats = Model::open(Fixture::named("mixtral").gguf().unwrap()).unwrap();
    let error = floats.load(&options().expert_strategy(MoeExpertStrategy::TensorCore)).unwrap_err();
    assert!(error.to_string().contains("matrix instructions for F32 experts"), "{error}");

    let model = Fixture::named("granite-moe").safetensors().unwrap();
    let mut run = forebay("run", model.path(), "--tokens 1 --expert-strategy tensor-core");
    assert_refused(&run.env("FOREBAY_ISA", "scalar").output().unwrap(), 2, &["BF16", "scalar"]);
}

#[test]
fn a_gated_shared_expert_does_not_make_the_plan_count_every_routed_one() {
    let model = Fixture::named("qwen2-moe").safetensors().unwrap();
    let path = model.path().join("config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    let [two, four] = [2, 4].map(|top_k| {
        config["num_experts_per_tok"] = top_k.into();
        fs::write(&path, config.to_string()).unwrap();
        let plan = json(&mut forebay("plan", model.path(), "--memory 64MiB --cores 1"));
        plan["operations_per_token"].as_u64().unwrap()
    });
    // Two more experts, of three 24 x 32 matrices, in each of 2 layers; a multiply and an add each.
    assert_eq!(four - two, 2 * 3 * 24 * 32 * 2 * 2);
}

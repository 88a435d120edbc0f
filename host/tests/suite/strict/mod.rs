//! Real models on a card whose DMA engine and matrix engine are stricter than any hardware.
//!
//! Both poison a destination at the start, read their sources only when they are polled, and finish
//! out of order. So a firmware that skips a wait, or reuses a buffer early, gets other numbers.

mod card;
mod dma;
mod engine;
mod queue;

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use forebay::{ExecutionResidency, Model, Options, Sampling};
use forebay_firmware::matrix_engine::{HardwareFault, WeightTypes};
use forebay_shared::weight::ActivationFormat;

use self::card::{Build, Card};
use self::engine::{Kind, Seen};
use crate::families::tolerance;
use crate::fixture::{Fixture, KIB, bits, forebay, json, largest_difference, logits, options};

/// A prompt of more than a block of the KV cache, and two decoded tokens.
const PROMPT: usize = 36;
const TOKENS: usize = PROMPT + 3;

const DIRECT: Build = Build {
    engine: None,
    types: WeightTypes::ALL,
    staged: false,
    dma_alignment: 1,
    has_small_bar: false,
};
const STAGED: Build = Build { staged: true, ..DIRECT };
const ARRAY: Build = Build { engine: Some(Kind::Array), ..STAGED };
const GPU: Build = Build { engine: Some(Kind::Gpu { queues: 1 }), ..DIRECT };

const WITH_ENGINES: [Build; 6] = [
    ARRAY,
    Build { staged: false, dma_alignment: 16, ..ARRAY },
    GPU,
    Build { engine: Some(Kind::Gpu { queues: 2 }), ..STAGED },
    Build { engine: Some(Kind::Instructions), ..DIRECT },
    Build { engine: Some(Kind::Instructions), dma_alignment: 8, ..STAGED },
];

fn seen(card: &Card) -> &Seen {
    &card.engine.as_ref().unwrap().seen
}

fn streamed(options: &Options) -> Options {
    options.clone().residency(ExecutionResidency::DenseDiskStream).hbm(256 * KIB).host_cache(0)
}

/// The logits, once they are close to those of transformers.
fn checked_logits(fixture: &Fixture, model: &Path, options: &Options) -> Vec<Vec<f32>> {
    let found = logits(model, options, &fixture.tokens[..TOKENS], PROMPT);
    let difference = largest_difference(&found, &fixture.expected[PROMPT..TOKENS]);
    assert!(difference <= tolerance(model), "{}: off by {difference}", fixture.name);
    found
}

#[test]
fn late_dma_gives_the_bits_of_the_native_board_at_any_alignment() {
    for fixture in ["llama", "gpt2", "qwen3-moe"].map(Fixture::named) {
        let model = fixture.safetensors().unwrap();
        let expected = bits(&checked_logits(&fixture, model.path(), &options().context(96)));
        for (dma_alignment, has_small_bar) in [(1, false), (1, true), (64, true)] {
            Build { dma_alignment, has_small_bar, ..STAGED }.run(|options, card| {
                let found = checked_logits(&fixture, model.path(), &streamed(options));
                assert!(bits(&found) == expected, "{}", fixture.name);
                assert_eq!(card.dma.bounced.load(Relaxed) > 0, has_small_bar);
                assert!(dma_alignment > 1 || card.dma.deepest.load(Relaxed) > 1);
            });
        }
    }
}

#[test]
fn quantized_weights_give_the_bits_of_the_cores_on_every_engine() {
    let types = WeightTypes::with_format(ActivationFormat::Block32);
    for fixture in ["qwen3-q8_0", "deepseek-v3-q8_0"].map(Fixture::named) {
        let model = fixture.gguf().unwrap();
        let expected = bits(&checked_logits(&fixture, &model, &options().context(96)));
        for build in WITH_ENGINES {
            Build { types, ..build }.run(|options, card| {
                for options in [options.clone(), streamed(options)] {
                    let found = logits(&model, &options, &fixture.tokens[..TOKENS], PROMPT);
                    assert!(bits(&found) == expected, "{} {options:?}", fixture.name);
                }
                assert!(seen(card).gemms[0].load(Relaxed) > 0);
            });
        }
    }
}

#[test]
fn float_weights_match_transformers_on_every_engine() {
    let fixtures = ["llama", "gpt2", "qwen3-moe", "deepseek-v3-fp8", "gpt-oss"].map(Fixture::named);
    for (round, build) in WITH_ENGINES.into_iter().enumerate() {
        build.run(|options, card| {
            for (index, fixture) in fixtures.iter().enumerate() {
                let is_streamed = (round + index) % 2 == 1;
                let options = if is_streamed { streamed(options) } else { options.clone() };
                checked_logits(fixture, fixture.safetensors().unwrap().path(), &options);
            }
            assert!(seen(card).gemms[..2].iter().all(|count| count.load(Relaxed) > 0));
        });
    }
}

#[test]
fn gradients_match_autograd_on_every_engine() {
    for build in WITH_ENGINES {
        build.run(|options, card| {
            crate::training::assert_gradients_match_by_default(options);
            assert!(seen(card).gemms.iter().all(|count| count.load(Relaxed) > 0));
        });
    }
}

#[test]
fn the_pipeline_overlaps_its_stages_and_names_what_an_engine_may_keep() {
    let fixture = Fixture::named("llama");
    let model = fixture.safetensors().unwrap();
    ARRAY.run(|options, card| {
        checked_logits(&fixture, model.path(), options);
        let gemms = seen(card).gemms[0].load(Relaxed);
        assert!(2 * seen(card).queued.load(Relaxed) > gemms);
        assert!(2 * card.overlapped.load(Relaxed) > gemms);
    });
    GPU.run(|options, card| {
        // The second load has other weights under the same keys.
        for fixture in [fixture, Fixture::named("qwen3")] {
            let model = fixture.safetensors().unwrap();
            checked_logits(&fixture, model.path(), &options.clone().chunk(16));
        }
        assert!(seen(card).known_activations.load(Relaxed) > 0);
        assert!(seen(card).known_weights.load(Relaxed) > 0);
    });
}

#[test]
fn the_selftest_passes_on_every_engine() {
    for build in [ARRAY, GPU, Build { engine: Some(Kind::Instructions), ..DIRECT }] {
        build.run(|_, card| {
            let report = json(&mut forebay("selftest", "--only=engine", &card.flag));
            let checks = report["checks"].as_array().unwrap();
            assert_eq!(checks.len(), WeightTypes::ALL.iter().count());
            assert!(checks.iter().all(|check| check["result"] == "ok"), "{report}");
            assert!(seen(card).gemms.iter().all(|count| count.load(Relaxed) > 0));
        });
    }
}

/// The error of a prompt during which `plant` has set a fault off.
fn failure(model: &Path, options: &Options, plant: impl FnOnce()) -> String {
    let mut session = Model::open(model).unwrap().load(options).unwrap();
    let prompt: Vec<u32> = (3..40).collect();
    plant();
    let mut generation = session.generate(&prompt, Sampling::default()).unwrap();
    generation.next().unwrap().unwrap_err().to_string()
}

const FAULTS: [(HardwareFault, &str); 2] =
    [(HardwareFault::Status(0x2a), "status 0x2a"), (HardwareFault::Timeout, "it hung")];

#[test]
fn a_fault_or_a_hang_of_the_engine_names_the_operation_and_leaves_the_board_usable() {
    let fixture = Fixture::named("llama");
    let model = fixture.safetensors().unwrap();
    for build in [ARRAY, Build { engine: Some(Kind::Gpu { queues: 2 }), ..DIRECT }] {
        build.run(|options, card| {
            let queue = &card.engine.as_ref().unwrap().queue;
            for (fault, cause) in FAULTS {
                let message = failure(model.path(), options, || queue.plant(0, fault));
                for words in ["matrix engine", cause, "MatMul", "layers.0.self_attn.q_proj"] {
                    assert!(message.contains(words), "no `{words}` in: {message}");
                }
                assert!(queue.is_empty() && card.dma.queue.is_empty());
            }
            assert!(card.beats_while_hung.load(Relaxed) > 30);
            checked_logits(&fixture, model.path(), options);
        });
    }
}

#[test]
fn a_fault_or_a_hang_of_any_transfer_names_the_operation_and_leaves_the_board_usable() {
    let fixture = Fixture::named("llama");
    let model = fixture.safetensors().unwrap();
    for build in [STAGED, Build { dma_alignment: 64, ..ARRAY }] {
        build.run(|options, card| {
            let before = card.dma.queue.started();
            logits(model.path(), options, &fixture.tokens[..=PROMPT], PROMPT);
            let transfers = card.dma.queue.started() - before;
            let places = (0..transfers * 3 / 4).step_by(transfers as usize / 16);
            for (after, (fault, cause)) in places.zip(FAULTS.into_iter().cycle()) {
                let message = failure(model.path(), options, || card.dma.queue.plant(after, fault));
                let first = if after == 0 { "Lookup" } else { "" };
                for words in ["DMA engine", cause, first] {
                    assert!(message.contains(words), "no `{words}` in: {message}");
                }
                assert!(card.dma.queue.is_empty());
                assert!(card.engine.as_ref().is_none_or(|engine| engine.queue.is_empty()));
            }
            checked_logits(&fixture, model.path(), options);
        });
    }
}

#[test]
fn a_fault_of_the_bounce_buffer_is_an_error() {
    let model = Fixture::named("llama").safetensors().unwrap();
    Build { has_small_bar: true, ..DIRECT }.run(|options, card| {
        card.dma.queue.plant(0, HardwareFault::Status(1));
        let run = || {
            let mut session = Model::open(model.path())?.load(options)?;
            session.generate(&[1, 2], Sampling::default())?.next().transpose()
        };
        let message = run().unwrap_err().to_string();
        assert!(message.contains("beyond its BAR"), "{message}");
    });
}

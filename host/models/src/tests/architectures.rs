//! Architectures that no family has, built from the shared parts as a family would build them.
//! Each is planned, run on the native board, and compared with the [`Naive`] computation.

use std::fs;
use std::path::Path;
use std::rc::Rc;

use forebay_checkpoint::Checkpoint;
use forebay_driver::device::BoardSpec;
use forebay_driver::engine::{BatchEntry, Engine, SequenceId, Setup};
use forebay_planner::graph::{Epilogue, Graph, View};
use forebay_planner::{PlanRequest, Workload};
use forebay_shared::size::MIB;
use serde_json::json;

use super::naive::{self, Heads, Naive, Rows, add, zip_with};
use crate::block::{Block, Residual};
use crate::blocks::{Attention, Moe};
use crate::config::{Config, Key};
use crate::context::Context;
use crate::error::ModelError;
use crate::hyperparameters::Hyperparameters;
use crate::model::Model;
use crate::rope::Rope;

const CONTEXT: u32 = 64;
/// Long enough to cross a block of the KV cache.
const PROMPT: usize = 35;
const DECODED: usize = 3;
const EXPERTS: usize = 3;
/// Logits deviate by about 1, and only the F16 KV cache rounds.
const TOLERANCE: f64 = 0.01;
/// The attention that the config states.
const USUAL: Heads =
    Heads { query: 4, kv: 2, size: 8, sliding_window: None, rope_theta: Some(10_000.0) };

/// Holds that the model that `build` makes has the hidden states that `compute` makes of the
/// embedding, as far as the logits show.
fn assert_matches(
    layers: usize,
    build: impl FnOnce(&Config, &Hyperparameters) -> Model,
    compute: impl FnOnce(&mut Naive, Rows) -> Rows,
) {
    let tokens: Vec<u32> =
        (0..PROMPT + DECODED).map(|at| ((at * at + 3 * at) % naive::VOCABULARY) as u32).collect();
    let mut naive = Naive::new();
    let embedded = naive.embed(&tokens);
    let hidden = compute(&mut naive, embedded);
    let expected = naive.logits(&hidden)[PROMPT - 1..].concat();

    let folder = tempfile::tempdir().unwrap();
    naive.write_safetensors(&folder.path().join("model.safetensors"));
    let config = json!({
        "num_hidden_layers": layers,
        "hidden_size": naive::HIDDEN_SIZE,
        "intermediate_size": naive::INTERMEDIATE_SIZE,
        "num_attention_heads": USUAL.query,
        "num_key_value_heads": USUAL.kv,
        "max_position_embeddings": CONTEXT,
        "rms_norm_eps": naive::EPSILON,
        "num_local_experts": EXPERTS,
        "num_experts_per_tok": EXPERTS,
    });
    let path = folder.path().join("config.json");
    fs::write(&path, config.to_string()).unwrap();
    let config = Config::from_json(path).unwrap().unwrap();
    let model = build(&config, &Hyperparameters::read(&config).unwrap());
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let graph = model.into_graph(&checkpoint).unwrap_or_else(|error| panic!("{error}"));

    let mut engine = start(&graph, &checkpoint);
    let (prompt, decoded) = tokens.split_at(PROMPT);
    let mut found = Vec::new();
    for tokens in [prompt].into_iter().chain(decoded.chunks(1)) {
        let sequence = SequenceId { model: 0, slot: 0 };
        engine.step(&[BatchEntry::new(sequence, tokens, 1)]).unwrap();
        let mut logits = [0.0; naive::VOCABULARY];
        engine.read_result(0, &mut logits);
        found.extend(logits);
    }
    assert_eq!(found.len(), expected.len());
    for (found, expected) in found.into_iter().zip(expected) {
        assert!((f64::from(found) - expected).abs() < TOLERANCE, "{found}, not {expected}");
    }
}

fn start(graph: &Graph, checkpoint: &Checkpoint) -> Engine {
    let request = PlanRequest {
        memory: 64 * MIB,
        sram: None,
        hbm: None,
        host_cache: None,
        residency: None,
        chips: 1,
        machines: 1,
        board: Default::default(),
        cores: 2,
        context: None,
        longest_sequence: None,
        longest_prompt: None,
        sequences: 1,
        outputs: 1,
        optional: Default::default(),
        host: Default::default(),
    };
    let workload = Workload { graph, first_file: 0, max_positions: CONTEXT, is_draft: false };
    let planned = forebay_planner::plan(&[workload], &request).unwrap();
    let board = BoardSpec::new("native", None, false).unwrap();
    Engine::start(planned, Setup::on_board(&board, false, checkpoint.files())).unwrap()
}

#[test]
fn layers_may_differ_in_head_size_kv_heads_sliding_window_and_rope() {
    let build = |_: &Config, params: &Hyperparameters| {
        let wide = Attention {
            heads: 3,
            kv_heads: 1,
            head_dim: 16,
            scale: 0.25,
            sliding_window: Some(5),
            rope: Some(Rc::new(Rope::plain(100.0, 16, CONTEXT))),
            ..params.attention()
        };
        params.model(|layer| {
            let attention = if layer == 1 { wide.clone() } else { params.attention() };
            vec![params.mixer_block(attention), params.ffn_block()]
        })
    };
    assert_matches(3, build, |naive, mut x| {
        let wide =
            Heads { query: 3, kv: 1, size: 16, sliding_window: Some(5), rope_theta: Some(100.0) };
        for (layer, heads) in [USUAL, wide, USUAL].into_iter().enumerate() {
            x = naive.attention_block(layer, &x, heads);
            x = naive.ffn_block(layer, &x);
        }
        x
    });
}

#[test]
fn a_layer_may_have_no_positions() {
    for has_rope in [[true, false], [false, true], [false, false]] {
        let build = |_: &Config, params: &Hyperparameters| {
            params.model(|layer| {
                let rope = has_rope[layer].then(|| params.rope.clone());
                let attention = Attention { rope, ..params.attention() };
                vec![params.mixer_block(attention), params.ffn_block()]
            })
        };
        assert_matches(2, build, |naive, mut x| {
            for (layer, has_rope) in has_rope.into_iter().enumerate() {
                let rope_theta = USUAL.rope_theta.filter(|_| has_rope);
                x = naive.attention_block(layer, &x, Heads { rope_theta, ..USUAL });
                x = naive.ffn_block(layer, &x);
            }
            x
        });
    }
}

#[test]
fn a_rare_setting_is_refused_unless_the_family_allows_it() {
    let path =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/models/llama/config.json");
    let config = Config::from_json(path).unwrap().unwrap();
    let config = config.with_family_keys(&[], json!({"no_rope_layers": [1, 0]}));
    let error = Hyperparameters::read(&config).err().unwrap();
    assert!(error.to_string().contains("no_rope_layers"), "{error}");
    assert!(Hyperparameters::read_allowing(&config, &[Key::json("no_rope_layers")]).is_ok());
}

#[test]
fn a_layer_may_have_only_a_mixer_or_only_an_ffn() {
    // Attention, FFN, and an MoE with a norm after it, as in the patterns of Nemotron-H.
    for pattern in ["FAAF", "MMAMM", "FM"].map(str::as_bytes) {
        let build = |config: &Config, params: &Hyperparameters| {
            let moe = Moe::read(config, params.ffn).unwrap();
            let residual = Residual { post_norm: Some("moe_norm"), ..params.ffn_residual() };
            params.model(|layer| match pattern[layer] {
                b'A' => vec![params.mixer_block(params.attention())],
                b'F' => vec![params.ffn_block()],
                _ => vec![moe.into_block(residual)],
            })
        };
        assert_matches(pattern.len(), build, |naive, mut x| {
            for (layer, kind) in pattern.iter().enumerate() {
                x = match kind {
                    b'A' => naive.attention_block(layer, &x, USUAL),
                    b'F' => naive.ffn_block(layer, &x),
                    _ => {
                        let module = |name| format!("layers.{layer}.{name}");
                        let normed = naive.rms_norm(&module("post_attention_layernorm"), &x);
                        let mixed = naive.moe(&module("mlp"), &normed, EXPERTS);
                        add(&x, &naive.rms_norm(&module("moe_norm"), &mixed))
                    }
                };
            }
            x
        });
    }
}

#[test]
fn attention_and_the_ffn_may_run_in_parallel() {
    let build = |_: &Config, params: &Hyperparameters| {
        params.model(|_| vec![params.mixer_block((params.attention(), params.ffn))])
    };
    assert_matches(2, build, |naive, mut x| {
        for layer in 0..2 {
            let normed = naive.rms_norm(&format!("layers.{layer}.input_layernorm"), &x);
            x = add(&x, &naive.attention(layer, &normed, USUAL));
            x = add(&x, &naive.swiglu(&format!("layers.{layer}.mlp"), &normed));
        }
        x
    });
}

/// A family's own block: each stream becomes a weighted sum of all, as in hyper-connections.
struct MixStreams([[f32; 3]; 3]);

impl Block for MixStreams {
    fn mixes_positions(&self) -> bool {
        false
    }

    fn build(
        &mut self,
        cx: &mut Context,
        streams: &mut [View],
        _next_layer: &mut [Box<dyn Block>],
    ) -> Result<(), ModelError> {
        let before: Vec<_> =
            streams.iter().map(|&stream| cx.graph.copy("before", stream)).collect();
        for (&stream, weights) in streams.iter().zip(self.0) {
            cx.graph.combine(stream, Epilogue::STORE, before[0], weights[0]);
            for from in 1..before.len() {
                cx.graph.combine(stream, Epilogue::ADD, before[from], weights[from]);
            }
        }
        Ok(())
    }
}

#[test]
fn a_model_may_have_several_residual_streams() {
    const MIX: [[f32; 3]; 3] = [[0.5, 0.25, 0.25], [-0.5, 1.0, 0.75], [0.125, -1.0, 0.5]];
    let build = |_: &Config, params: &Hyperparameters| {
        let model = params.model(|layer| {
            vec![
                Residual { stream: layer, ..params.mixer_residual() }.around(params.attention()),
                Residual { stream: 2, ..params.ffn_residual() }.around(params.ffn),
                Box::new(MixStreams(MIX)),
            ]
        });
        Model { streams: 3, ..model }
    };
    assert_matches(2, build, |naive, x| {
        let mut streams = [x.clone(), x.clone(), x];
        for layer in 0..2 {
            streams[layer] = naive.attention_block(layer, &streams[layer], USUAL);
            streams[2] = naive.ffn_block(layer, &streams[2]);
            streams = MIX.map(|weights| {
                let [a, b, c] = weights.map(f64::from);
                let first_two = zip_with(&streams[0], &streams[1], |x, y| a * x + b * y);
                zip_with(&first_two, &streams[2], |sum, z| sum + c * z)
            });
        }
        add(&add(&streams[0], &streams[1]), &streams[2])
    });
}

//! Seeded random graphs, and random budgets for them.

use forebay_planner::graph::{
    AttentionSpec, Builder, Epilogue, ExpertProjection, ExpertStacks, Function, Graph, Input,
    Location, Norm, Stored, View, Weight, WeightId,
};
use forebay_planner::{BoardMemory, PlanRequest};
use forebay_shared::plan::ExecutionResidency::{DenseDiskStream, FullyResident, LayerwiseHost};
use forebay_shared::program::{Gating, Routing, Scoring};
use forebay_shared::size::{KIB, MIB};
use forebay_shared::weight::WeightType;

use super::request;

/// SplitMix64.
pub struct Rng(pub u64);

impl Rng {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ (mixed >> 31)) % bound as u64) as usize
    }

    pub fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    /// One of `options`, unless there is none.
    pub fn any<T: Copy>(&mut self, options: impl IntoIterator<Item = T>) -> Option<T> {
        let options: Vec<_> = options.into_iter().collect();
        (!options.is_empty()).then(|| self.pick(&options))
    }
}

/// A builder whose weights follow each other in one file, at odd offsets.
#[derive(Default)]
pub struct TestGraph {
    pub builder: Builder,
    end: u64,
}

impl TestGraph {
    pub fn weight(&mut self, ty: WeightType, rows: u32, columns: u32) -> WeightId {
        self.stack(1, ty, rows, columns)
    }

    fn stack(&mut self, count: u32, ty: WeightType, rows: u32, columns: u32) -> WeightId {
        let name = format!("weight@{}", self.end);
        let bytes = u64::from(rows) * ty.row_bytes(columns as usize) as u64;
        let matrix = |_| {
            self.end += 6 + bytes;
            Stored::new(Location { file: 0, offset: self.end - bytes }, None)
        };
        let weight = Weight { name, ty, rows, columns, matrices: (0..count).map(matrix).collect() };
        self.builder.weight(weight)
    }

    pub fn embed(&mut self, width: u32) -> View {
        let table = self.weight(WeightType::Bf16, 100, width);
        self.builder.embed(table, 1.0)
    }

    pub fn linear(&mut self, name: &str, input: View, ty: WeightType, rows: u32) -> View {
        let weight = self.weight(ty, rows, input.width);
        self.builder.linear(name, &mut Input::new(input), weight, 1.0)
    }

    pub fn attend(&mut self, query: View, sliding_window: Option<u32>) -> View {
        let both = self.linear("key_value", query, WeightType::Bf16, 64);
        let spec = AttentionSpec { head_dim: 32, scale: 1.0, sliding_window, sinks: None };
        self.builder.attention(query, both.columns(0, 32), both.columns(32, 32), spec)
    }

    pub fn convolve(&mut self, values: View) {
        let taps = self.weight(WeightType::F32, 1, 3 * values.width);
        self.builder.convolve(values, taps);
    }

    /// Adds the mix of two of `count` experts to `values`.
    pub fn mix_experts(&mut self, values: View, count: u32, ty: WeightType) {
        let logits = self.linear("router", values, WeightType::F32, count);
        let routes = self.builder.route(logits, 2, Routing::new(Scoring::SOFTMAX, true), None);
        let [gate, up, down] =
            [(32, values.width), (32, values.width), (values.width, 32)].map(|(rows, columns)| {
                ExpertProjection { stack: self.stack(count, ty, rows, columns), bias: None }
            });
        let stacks =
            ExpertStacks { gate, up: Some(up), down, gating: Gating::plain(Function::SILU) };
        self.builder.announce(routes, &stacks);
        let parts = self.builder.experts(routes, &Input::new(values), &stacks);
        self.builder.mix_into(values, Epilogue::ADD, routes, parts, 1.0);
    }

    pub fn finish(mut self, last: View) -> Graph {
        let selected = self.builder.select_outputs(last);
        let result = self.linear("logits", selected, WeightType::Bf16, 100);
        self.builder.finish(result)
    }
}

/// Each operation takes any earlier value, so live ranges cross in ways that no model has.
pub fn random_graph(rng: &mut Rng) -> Graph {
    const WIDTHS: [u32; 6] = [32, 64, 96, 160, 256, 512];
    const TYPES: [WeightType; 4] =
        [WeightType::F32, WeightType::Bf16, WeightType::Q8_0, WeightType::Q4_0];
    let mut test_graph = TestGraph::default();
    let mut values = vec![test_graph.embed(rng.pick(&WIDTHS))];
    for _ in 0..2 + rng.below(20) {
        let value = rng.pick(&values);
        let other = rng.pick(&values);
        match rng.below(11) {
            0..3 => {
                values.push(test_graph.linear("gemm", value, rng.pick(&TYPES), rng.pick(&WIDTHS)))
            }
            3 => values.push(test_graph.attend(value, rng.pick(&[None, Some(40)]))),
            4 => test_graph.convolve(value),
            7 => test_graph.mix_experts(value, rng.pick(&[2, 5]), rng.pick(&TYPES)),
            5 => test_graph.builder.activate(value, Function::SILU),
            6 => {
                let norm_weight = test_graph.weight(WeightType::F32, 1, value.width);
                test_graph.builder.normalize(value, Norm::rms(norm_weight, 1e-5));
            }
            _ if value == other => values.push(test_graph.builder.copy("copy", value)),
            _ => test_graph.builder.combine(
                value.columns(0, 32),
                Epilogue::ADD,
                other.columns(0, 32),
                1.0,
            ),
        }
    }
    test_graph.finish(rng.pick(&values))
}

/// A chain of grouped GEMMs, each with its forward and its backward phase, and then an SGD step. So
/// values are saved across phases that do not use them.
pub fn random_training_graph(rng: &mut Rng) -> Graph {
    const WIDTHS: [u32; 4] = [8, 40, 96, 256];
    let mut builder = Builder::default();
    let experts = rng.pick(&[2, 5]);
    let learning_rate = builder.host_value("learning_rate", 1);
    let logits = builder.host_value("logits", experts);
    let input = builder.host_value("input", rng.pick(&WIDTHS));
    builder.begin_phase(&[logits, input]);
    let segments = builder.route(logits, 1, Routing::new(Scoring::SOFTMAX, false), None);
    let mut activations = vec![builder.scatter("scattered", segments, input, false)];
    builder.end_phase(&[segments.routes]);

    let mut layers = Vec::new();
    for layer in 0..1 + rng.below(3) {
        let shape = [experts, rng.pick(&WIDTHS), activations[layer].width];
        let types = [rng.pick(&[WeightType::F32, WeightType::Bf16]), WeightType::F32];
        let [weight, gradient] = [0, 1].map(|at| {
            builder.weight(Weight::mutable(&format!("weight.{layer}.{at}"), types[at], shape))
        });
        builder.begin_phase(&[]);
        let out = builder.choice_slots("out", segments, shape[1]);
        builder.expert_linear_into(out, segments, &Input::new(activations[layer]), weight);
        builder.end_phase(&[out]);
        activations.push(out);
        layers.push((weight, gradient));
    }
    let mut dy = activations[layers.len()];
    for (layer, &(weight, gradient)) in layers.iter().enumerate().rev() {
        builder.begin_phase(&[]);
        builder.expert_weight_gradient_into(gradient, segments, dy, activations[layer]);
        let dx = if layer == 0 {
            input
        } else {
            builder.choice_slots("dx", segments, activations[layer].width)
        };
        builder.expert_input_gradient_into(dx, Epilogue::STORE, segments, dy, weight);
        builder.end_phase(&[dx, dy]);
        dy = dx;
    }
    builder.begin_phase(&[learning_rate]);
    layers.iter().for_each(|&(weight, gradient)| builder.sgd_step(weight, gradient, learning_rate));
    builder.end_phase(&[]);
    builder.finish_phases()
}

/// It may be too small.
pub fn random_request(rng: &mut Rng) -> PlanRequest {
    let sequences = rng.pick(&[1, 1, 3]);
    PlanRequest {
        memory: rng.pick(&[MIB, 2 * MIB, 8 * MIB, 256 * MIB]),
        sram: rng.pick(&[None, Some(96 * KIB), Some(300 * KIB), Some(8 * MIB)]),
        hbm: rng.pick(&[None, None, Some(0), Some(400 * KIB), Some(MIB)]),
        host_cache: rng.pick(&[None, Some(0), Some(200 * KIB)]),
        residency: rng.pick(&[
            None,
            None,
            Some(FullyResident),
            Some(LayerwiseHost),
            Some(DenseDiskStream),
        ]),
        chips: rng.pick(&[1, 1, 1, 2, 3]),
        cores: rng.pick(&[1, 2, 3]),
        context: Some(rng.pick(&[8, 33, 200])),
        longest_prompt: rng.pick(&[None, Some(7), Some(48)]),
        sequences,
        outputs: sequences + rng.pick(&[0, 2]),
        optional: Default::default(),
        machines: 1,
        board: BoardMemory {
            table_bytes: rng.pick(&[None, None, Some(4 * KIB), Some(12 * KIB), Some(64 * KIB)]),
            has_own_banks: rng.pick(&[false, false, true]),
            ..BoardMemory::default()
        },
        ..request()
    }
}

//! The gated residual, a hyper-connection in the place of each pre-norm. For `n` streams `x`:
//!
//! ```text
//! u     = RMSNorm(x), of each stream by itself
//! input = mean over the streams of sigmoid(up(silu(down(u) / n))) * u
//! x[s] += 2 * sigmoid(inject(u)[s] / n) * sublayer(input)
//! ```

use forebay_planner::graph::{Builder, Epilogue, Function, Input, Norm, View, WeightId};

use crate::block::{Connection, Output};
use crate::config::{Config, Key, MAX_SIZE};
use crate::context::{Context, NormSpec};
use crate::error::ModelError;
use crate::hyperparameters::Hyperparameters;
use crate::tensors::Tensors;

const MAX_STREAMS: u32 = 16;

/// The residual streams, which lie side by side in one value.
#[derive(Clone, Copy)]
pub(super) struct Streams {
    pub count: u32,
    /// Of the gates that mix them.
    rank: u32,
    norm: NormSpec,
}

impl Streams {
    pub fn read(config: &Config, params: &Hyperparameters) -> Result<Self, ModelError> {
        let max = MAX_STREAMS.min(MAX_SIZE / params.hidden_size);
        Ok(Self {
            count: config.required_count(Key("hc_count", "hyper_connection.count"), max)?,
            rank: config
                .required_count(Key("hc_lowrank", "hyper_connection.low_rank"), MAX_SIZE)?,
            norm: params.norm,
        })
    }

    /// Declares the norm `module`, whose weight has a part for each stream.
    pub fn norm(self, cx: &mut Context, module: &str) -> Result<StreamNorm, ModelError> {
        let size = cx.hidden_size;
        let whole = cx.tensors.floats(&cx.weight_name(module), &[self.count * size], 1)?;
        let norms = (0..self.count).map(|stream| {
            let part = Tensors::vector_part(&whole, &stream.to_string(), stream * size, size);
            let norm = Norm::rms(cx.graph.weight(part), self.norm.epsilon);
            Norm { gain_offset: self.norm.weight_offset, ..norm }
        });
        Ok(StreamNorm(norms.collect()))
    }
}

/// An RMSNorm for each stream.
pub(super) struct StreamNorm(Vec<Norm>);

impl StreamNorm {
    /// In place.
    pub fn apply(&self, graph: &mut Builder, streams: View) {
        let size = streams.width / self.0.len() as u32;
        for (&norm, stream) in self.0.iter().zip(0..) {
            graph.normalize(streams.columns(stream * size, size), norm);
        }
    }
}

pub(super) struct GatedResidual {
    streams: Streams,
    /// What precedes its tensors' names, in safetensors and in GGUF.
    prefixes: [&'static str; 2],
    /// Whether it writes the streams too.
    injects: bool,
    weights: Option<Weights>,
    /// Half of each stream's weight for the result of the latest input.
    injection: Option<View>,
}

struct Weights {
    norm: StreamNorm,
    down: WeightId,
    up: WeightId,
    inject: Option<WeightId>,
}

impl GatedResidual {
    pub fn around_mixer(streams: Streams) -> Self {
        Self::new(streams, ["attn_hyper_connection.", "hc_attn_"], true)
    }

    pub fn around_moe(streams: Streams) -> Self {
        Self::new(streams, ["mlp_hyper_connection.", "hc_ffn_"], true)
    }

    /// It stands in the place of the final norm, and only reads.
    pub fn before_head(streams: Streams) -> Self {
        Self::new(streams, ["hyper_connection_mixer.", "output_hc_"], false)
    }

    /// The same in the MTP head.
    pub fn before_mtp_head(streams: Streams) -> Self {
        Self::new(streams, ["hyper_connection_mixer.", "nextn.hc_head_"], false)
    }

    fn new(streams: Streams, prefixes: [&'static str; 2], injects: bool) -> Self {
        Self { streams, prefixes, injects, weights: None, injection: None }
    }

    fn declare(&self, cx: &mut Context) -> Result<Weights, ModelError> {
        let Streams { count, rank, .. } = self.streams;
        let width = count * cx.hidden_size;
        let prefix = cx.by_format(self.prefixes[0], self.prefixes[1]);
        let [norm, down, up, inject] = cx.by_format(
            ["hc_norm", "input_mix_weight_down", "input_mix_weight_up", "block_inject_weight"],
            ["norm", "down", "up", "inject"],
        );
        let [down, up, inject, fused] =
            [down, up, inject, "down_inject"].map(|end| cx.weight_name(&format!("{prefix}{end}")));

        let norm = self.streams.norm(cx, &format!("{prefix}{norm}"))?;
        let (down, inject) = if self.injects && cx.tensors.gguf_has(&fused) {
            let both = cx.tensors.matrix(&fused, rank + count, width)?;
            let down = cx.graph.weight(cx.tensors.parts(&both, "down", [0], rank)?);
            (down, Some(cx.graph.weight(cx.tensors.parts(&both, "inject", [rank], count)?)))
        } else {
            let down = cx.matrix(&down, rank, width)?;
            (down, self.injects.then(|| cx.matrix(&inject, count, width)).transpose()?)
        };
        Ok(Weights { norm, down, up: cx.matrix(&up, width, rank)?, inject })
    }
}

impl Connection for GatedResidual {
    fn read(&mut self, cx: &mut Context, streams: &[View]) -> Result<Input, ModelError> {
        let weights = self.weights.take().map_or_else(|| self.declare(cx), Ok)?;
        let weights = self.weights.insert(weights);
        let size = cx.hidden_size;
        let graph = &mut cx.graph;
        let share = (self.streams.count as f32).recip();

        let normalized = graph.copy("normalized_streams", streams[0]);
        weights.norm.apply(graph, normalized);
        let mut input = Input::new(normalized);
        let low_rank = graph.linear("stream_down", &mut input, weights.down, share);
        self.injection = weights.inject.map(|inject| {
            let injection = graph.linear("injection", &mut input, inject, share);
            graph.activate(injection, Function::SIGMOID);
            injection
        });
        graph.activate(low_rank, Function::SILU);
        let gated = graph.linear("gated_streams", &mut Input::new(low_rank), weights.up, 1.0);
        graph.activate(gated, Function::SIGMOID);
        graph.combine(gated, Epilogue::MULTIPLY, normalized, share);

        let mean = gated.columns(0, size);
        for stream in 1..self.streams.count {
            graph.combine(mean, Epilogue::ADD, gated.columns(stream * size, size), 1.0);
        }
        Ok(Input::new(mean))
    }

    fn write(
        &mut self,
        cx: &mut Context,
        streams: &mut [View],
        output: Output,
    ) -> Result<(), ModelError> {
        let size = cx.hidden_size;
        let injection = self.injection.expect("a connection around a sublayer has read its input");
        let result = output.compute(&mut cx.graph, streams[0].columns(0, size));
        cx.graph.mix_streams_into(streams[0], Epilogue::ADD, result, injection, size, 2.0);
        Ok(())
    }
}

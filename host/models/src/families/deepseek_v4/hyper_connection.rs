//! Manifold-constrained hyper-connections (mHC). Each token projects its streams to three sets of
//! weights: `x = mix^T x + write * f(norm(read . x))`.

use forebay_planner::graph::{Epilogue, HyperGateSpec, Input, Norm, View, WeightId};

use crate::block::{Connection, Output};
use crate::context::{Context, NormSpec};
use crate::error::ModelError;

pub(super) struct HyperConnection {
    spec: HyperGateSpec,
    /// `None` for the head's, which only reads.
    sublayer: Option<SublayerNames>,
    weights: Option<Weights>,
    latest: Option<Reading>,
}

#[derive(Clone, Copy)]
struct SublayerNames {
    /// The word for it in the names of the connection's tensors.
    word: &'static str,
    norm: &'static str,
}

#[derive(Clone, Copy)]
struct Weights {
    projection: WeightId,
    scales: WeightId,
    bias: WeightId,
    norm: Norm,
}

/// What [`Connection::read`] leaves for the write.
#[derive(Clone, Copy)]
struct Reading {
    gates: View,
    hidden: View,
}

impl HyperConnection {
    pub fn around(word: &'static str, norm: &'static str, spec: HyperGateSpec) -> Self {
        Self { sublayer: Some(SublayerNames { word, norm }), ..Self::of_head(spec) }
    }

    pub fn of_head(spec: HyperGateSpec) -> Self {
        Self { spec, sublayer: None, weights: None, latest: None }
    }

    fn declare(&self, cx: &mut Context) -> Result<Weights, ModelError> {
        let count = self.spec.count;
        let stem = match self.sublayer {
            Some(SublayerNames { word, .. }) => format!("hc_{word}"),
            None => cx
                .by_format(cx.first_present(&["hc_head", "hc_head.hc"], "_fn"), "output_hc")
                .into(),
        };
        let [projection, scales, bias] = ["fn", "scale", "base"]
            .map(|part| cx.full_name(&format!("{stem}_{part}{}", cx.by_format("", ".weight"))));
        let (parts, gates) = self.sublayer.map_or((1, count), |_| (3, (2 + count) * count));
        let spec = NormSpec::rms(self.spec.norm_epsilon);
        let norm = self.sublayer.map(|names| cx.norm(spec, names.norm, cx.hidden_size));
        Ok(Weights {
            projection: cx.matrix(&projection, gates, count * cx.hidden_size)?,
            scales: cx.vector(&scales, &[parts])?,
            bias: cx.vector(&bias, &[gates])?,
            norm: norm.transpose()?.unwrap_or(Norm::NONE),
        })
    }
}

impl Connection for HyperConnection {
    fn read(&mut self, cx: &mut Context, streams: &[View]) -> Result<Input, ModelError> {
        let weights = self.weights.map_or_else(|| self.declare(cx), Ok)?;
        self.weights = Some(weights);
        let streams = streams[0];
        let graph = &mut cx.graph;
        let gates = graph.linear("hyper_gates", &mut Input::new(streams), weights.projection, 1.0);
        graph.hyper_gates(gates, streams, [weights.scales, weights.bias], self.spec);
        let read = gates.columns(0, self.spec.count);
        let hidden = graph.mix_streams("hidden", streams, read, cx.hidden_size);
        self.latest = Some(Reading { gates, hidden });
        Ok(Input::normalized(hidden, weights.norm))
    }

    fn write(
        &mut self,
        cx: &mut Context,
        streams: &mut [View],
        output: Output,
    ) -> Result<(), ModelError> {
        let Reading { gates, hidden } = self.latest.expect("a block reads before it writes");
        let count = self.spec.count;
        let write = gates.columns(count, count);
        let mix = gates.columns(2 * count, count * count);
        let graph = &mut cx.graph;
        let result = output.compute(graph, hidden);
        streams[0] = graph.mix_streams("streams", streams[0], mix, cx.hidden_size);
        graph.mix_streams_into(streams[0], Epilogue::ADD, result, write, cx.hidden_size, 1.0);
        Ok(())
    }
}

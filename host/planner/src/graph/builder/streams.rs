//! The operations on several residual streams, which lie side by side in one value.

use forebay_shared::program::{Epilogue, HyperGates, MixStreams, View, WeightId};

use super::Builder;

/// The settings of one manifold-constrained hyper-connection (mHC).
#[derive(Clone, Copy, Debug)]
pub struct HyperGateSpec {
    /// The number of streams.
    pub count: u32,
    /// Sinkhorn's iterations.
    pub iterations: u32,
    /// Keeps weights and divisors from zero.
    pub epsilon: f32,
    /// Added to the mean square of the streams.
    pub norm_epsilon: f32,
}

impl Builder {
    /// `count` copies of `input`, side by side.
    pub fn repeat(&mut self, name: &str, input: View, count: u32) -> View {
        let out = self.value(name, self.rows(input), count * input.width);
        for copy in 0..count {
            self.combine(out.columns(copy * input.width, input.width), Epilogue::STORE, input, 1.0);
        }
        out
    }

    /// Weighted sums of the streams of `input`, each `width` wide. For each of those, a row of
    /// `weights` has a weight in each sum.
    pub fn mix_streams(&mut self, name: &str, input: View, weights: View, width: u32) -> View {
        let sums = weights.width / (input.width / width);
        let out = self.value(name, self.rows(input), sums * width);
        self.mix_streams_into(out, Epilogue::STORE, input, weights, width, 1.0);
        out
    }

    /// Applies `epilogue` to `out` and `scale` times those sums.
    pub fn mix_streams_into(
        &mut self,
        out: View,
        epilogue: Epilogue,
        input: View,
        weights: View,
        width: u32,
        scale: f32,
    ) {
        self.push(MixStreams { input, weights, out, width, merge: epilogue, scale });
    }

    /// Turns `values`, a projection of `streams`, into the weights of a hyper-connection, in place.
    pub fn hyper_gates(
        &mut self,
        values: View,
        streams: View,
        [scales, bias]: [WeightId; 2],
        spec: HyperGateSpec,
    ) {
        let HyperGateSpec { count, iterations, epsilon, norm_epsilon } = spec;
        self.push(HyperGates {
            values,
            streams,
            scales,
            bias,
            count,
            iterations,
            epsilon,
            norm_epsilon,
        });
    }
}

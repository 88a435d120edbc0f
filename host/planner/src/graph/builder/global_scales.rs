//! Global scales: one factor for all the weights of a tensor, as NVFP4 and per-tensor FP8 have.
//!
//! A scale belongs to the tensor's bytes, so it reaches every part that is cut from them. It becomes
//! a constant of the program: it costs no page, and a dense GEMM applies it in its epilogue.

use forebay_shared::program::{Epilogue, ExpertScale, Segments, View, WeightId};

use super::Builder;
use crate::graph::{Location, Stored};

/// The scale of the bytes from some place up to `end`.
#[derive(Clone, Copy, Debug)]
pub(super) struct GlobalScale {
    end: u64,
    factor: f32,
}

impl Builder {
    /// Makes the weights in `bytes` from `start` stand for `factor` times what they decode to, in
    /// the operations that follow. Only the matrices of a stack of experts may differ in this.
    pub fn global_scale(&mut self, start: Location, bytes: u64, factor: f32) {
        let scale = GlobalScale { end: start.offset + bytes, factor };
        self.global_scales.insert((start.file, start.offset), scale);
    }

    /// Multiplies each column in place by its value of `factors`, a weight of one row. That applies
    /// a scale for each row of a GEMM's weights to its result.
    pub fn scale_columns(&mut self, values: View, factors: WeightId) {
        // No operation multiplies by a row of weights, so the row is added to zeros.
        let repeated = self.value("factors", self.rows(values), values.width);
        self.combine(repeated, Epilogue::STORE, values, 0.0);
        self.add_bias(repeated, factors);
        self.combine(values, Epilogue::MULTIPLY, repeated, 1.0);
    }

    /// The global scale of `weight`, or 1.
    pub(super) fn scale_of(&self, weight: WeightId) -> f32 {
        let first = self.weights[weight.index()].matrices.first();
        first.and_then(|stored| self.scale_at(stored)).unwrap_or(1.0)
    }

    /// Multiplies the results of a grouped GEMM by the global scales of `stack`, if it has any.
    pub(super) fn scale_experts(&mut self, segments: Segments, values: View, stack: WeightId) {
        let matrices = &self.weights[stack.index()].matrices;
        if matrices.iter().all(|stored| self.scale_at(stored).is_none()) {
            return;
        }
        let factors = Vec::from_iter(matrices.iter().map(|it| self.scale_at(it).unwrap_or(1.0)));
        self.push(ExpertScale { segments, values, scales: self.constants.len() as u32 });
        self.constants.extend(factors);
    }

    fn scale_at(&self, stored: &Stored) -> Option<f32> {
        let Location { file, offset } = stored.data;
        let (_, scale) = self.global_scales.range((file, 0)..=(file, offset)).next_back()?;
        (offset < scale.end).then_some(scale.factor)
    }
}

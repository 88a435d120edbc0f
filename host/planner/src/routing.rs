//! The probability that a row chooses an expert, if experts are chosen evenly.

use std::collections::BTreeMap;

use forebay_shared::program::{BufferId, Choice, Op};

/// For each buffer of routes. A shared expert's gate is a router too, so the last one will not do.
#[derive(Debug, Default)]
pub(crate) struct ChoiceProbabilities(BTreeMap<BufferId, f64>);

impl ChoiceProbabilities {
    /// Takes a program's operations in their order. Gives 1 for any that uses no routed expert.
    pub fn follow(&mut self, op: &Op) -> f64 {
        if let Some(op) = op.route() {
            let top_k = op.out.width / Choice::WORDS;
            self.0.insert(op.out.buffer, f64::from(top_k) / f64::from(op.logits.width));
        }
        let segments = match op {
            Op::ExpertMatMul(op) => op.segments,
            Op::ExpertMatMulKn(op) => op.segments,
            Op::ExpertBias(op) => op.segments,
            Op::ExpertMatMulTransposed(op) => op.segments,
            Op::ExpertWeightGradient(op) => op.segments,
            _ => return 1.0,
        };
        self.0.get(&segments.routes.buffer).copied().unwrap_or(1.0)
    }
}

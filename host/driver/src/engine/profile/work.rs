//! Counts the bytes and multiply-adds of each operation of a step, from its shapes.

use std::collections::HashMap;

use forebay_planner::OpWork;
use forebay_shared::plan::{Chip, Program};
use forebay_shared::program::{
    BufferId, ExpertSet, Op, PageId, PageSetRecord, PageUse, Rows, Segments, Tables, WeightRecord,
};
use forebay_shared::weight::KV_BLOCK_POSITIONS;

use super::OpCost;
use crate::engine::step::StepInput;

/// Takes a step's operations in their order, since those of experts depend on the last routing.
pub struct WorkCounter<'a> {
    program: Program<'a, [u32]>,
    input: &'a StepInput,
    chosen_by_layer: &'a HashMap<PageId, ExpertSet>,
    /// This chip's experts that have rows in the layer at hand.
    chosen: u64,
    /// The experts on all chips that each buffer of routes chooses among.
    experts: HashMap<BufferId, u32>,
}

impl<'a> WorkCounter<'a> {
    pub fn new(
        chip: &'a Chip,
        input: &'a StepInput,
        chosen_by_layer: &'a HashMap<PageId, ExpertSet>,
    ) -> Self {
        let program = chip.program(input.program.index());
        let chosen = input.phase.map_or(0, |phase| phase.experts.iter().count() as u64);
        Self { program, input, chosen_by_layer, chosen, experts: HashMap::new() }
    }

    /// Leaves the times zero.
    pub fn count(&mut self, index: u32) -> OpCost {
        let op = self.program.op(index).expect("the plan is verified");
        let demands = op.check(&self.program).expect("the plan is verified");
        let rows = match demands.rows {
            Rows::STEP => self.input.tokens.len() as u64,
            _ => self.input.output_rows().into(),
        };
        if demands.rows != Rows::PREFETCH {
            self.follow_routing(&op);
        }
        let columns: u64 = demands.operands.iter().map(|it| u64::from(it.view.width)).sum();
        let mut weight_bytes = 0;
        let mut state_bytes = 0;
        let work = OpWork::of(&op, &demands);
        let runs = self.input.position_ranges();
        let multiply_adds = self.uses_of_matrix(&op, work, rows) * work.per_matrix
            + runs.map(|run| work.in_attention(run)).sum::<u64>();
        for used in &demands.pages {
            match (used, &op) {
                (_, Op::Announce(_)) => {}
                (PageUse::Weight(_, weight), _) => {
                    weight_bytes += u64::from(weight.matrices) * matrix_bytes(weight);
                }
                (PageUse::Experts(_, stack), _) => {
                    weight_bytes += self.chosen.min(stack.matrices.into()) * matrix_bytes(stack);
                }
                (PageUse::Set(_, set), Op::Lookup(_) | Op::HashRoute(_)) => {
                    weight_bytes += rows * u64::from(set.page_bytes);
                }
                (PageUse::Set(..), Op::SparseAttention(op)) => {
                    let entries = self.input.positions.iter().map(|&at| work.attended(at));
                    state_bytes +=
                        entries.map(u64::from).sum::<u64>() * 2 * u64::from(op.entry.width);
                }
                (PageUse::Set(_, set), _) => state_bytes += self.state_bytes(work, set),
            }
        }
        let bytes = weight_bytes + state_bytes + 4 * rows * columns;
        OpCost { bytes, weight_bytes, multiply_adds, ..OpCost::default() }
    }

    fn follow_routing(&mut self, op: &Op) {
        if let Some(route) = op.route() {
            self.experts.insert(route.out.buffer, route.logits.width);
        } else if let Op::Announce(op) = op {
            let layer = self.program.weight(op.stack).map(|stack| stack.first_page);
            let chosen = layer.and_then(|layer| self.chosen_by_layer.get(&layer));
            self.chosen = chosen.map_or(0, |experts| experts.iter().count() as u64);
        }
    }

    /// How often a row is multiplied by one of the operation's matrices.
    fn uses_of_matrix(&self, op: &Op, work: OpWork, rows: u64) -> u64 {
        match op {
            Op::ExpertMatMul(op) => self.choices(op.segments, rows),
            Op::ExpertMatMulKn(op) => self.choices(op.segments, rows),
            Op::ExpertMatMulTransposed(op) => self.choices(op.segments, rows),
            Op::ExpertWeightGradient(op) => self.choices(op.segments, rows),
            _ => rows * work.matrices,
        }
    }

    /// This chip's share of the step's choices. The host does not see how they fall, so it divides
    /// them as the experts are divided, in a way that keeps the sum over the chips exact.
    fn choices(&self, segments: Segments, rows: u64) -> u64 {
        let all = rows * u64::from(segments.choices());
        let end = segments.first + segments.experts;
        let experts = self.experts.get(&segments.routes.buffer).copied().unwrap_or(end);
        let before = |expert: u32| all * u64::from(expert) / u64::from(experts);
        before(end) - before(segments.first)
    }

    /// The bytes of the KV cache or recurrent state.
    fn state_bytes(&self, work: OpWork, set: &PageSetRecord) -> u64 {
        let runs = &self.input.runs;
        let page_bytes = u64::from(set.page_bytes);
        if work.per_position == 0 {
            return runs.len() as u64 * page_bytes;
        }
        let seen =
            runs.iter().map(|run| work.visible(run.first_position).len() as u32 + run.rows - 1);
        seen.map(u64::from).sum::<u64>() * page_bytes / KV_BLOCK_POSITIONS as u64
    }
}

/// With its scales.
fn matrix_bytes(weight: &WeightRecord) -> u64 {
    (0..weight.runs()).filter_map(|run| weight.run_bytes(run)).flatten().sum()
}

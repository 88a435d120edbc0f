//! The checks of the training operations: the backward pass of experts, and the SGD step.

use super::{Access, Checker, OpError, PageUse, known, shape};
use crate::program::*;
use crate::weight::WeightType;

/// The smallest block of a backward GEMM, with its operands both staged and packed.
const GEMM_SCRATCH: usize = 24 << 10;

impl<T: Tables> Checker<'_, T> {
    pub(super) fn scatter(&mut self, op: &Scatter) -> Result<(), OpError> {
        let choices = self.routes(op.routes, Access::Read)?;
        let width = self.read(op.input)?;
        known(op.weighted <= 1)?;
        self.scratch(4 * width);
        shape(self.choice_slots(op.out, Access::Write, choices)? == width)
    }

    pub(super) fn expert_mat_mul_transposed(
        &mut self,
        op: &ExpertMatMulTransposed,
    ) -> Result<(), OpError> {
        let choices = self.segments(op.segments)?;
        let (ty, rows, columns) = self.stack(op.stack, op.segments)?;
        known(is_trainable(ty) && op.accumulate <= 1)?;
        let per_page = self.last_stack()?.rows_per_page as usize;
        shape(per_page >= rows || per_page.is_multiple_of(TERM_GROUP))?;
        self.scratch(GEMM_SCRATCH);
        shape(self.choice_slots(op.input, Access::Read, choices)? == rows)?;
        shape(self.choice_slots(op.out, Access::Write, choices)? == columns)
    }

    pub(super) fn expert_weight_gradient(
        &mut self,
        op: &ExpertWeightGradient,
    ) -> Result<(), OpError> {
        let choices = self.segments(op.segments)?;
        // An expert without rows gets zeros, so every page is used.
        let (ty, rows, columns) = self.matrices(op.stack, op.segments.experts)?;
        known(ty == WeightType::F32)?;
        self.scratch(GEMM_SCRATCH);
        shape(self.choice_slots(op.gradient, Access::Read, choices)? == rows)?;
        shape(self.choice_slots(op.input, Access::Read, choices)? == columns)
    }

    pub(super) fn gate_gradient(&mut self, op: &GateGradient) -> Result<(), OpError> {
        let choices = self.routes(op.routes, Access::Read)?;
        let width = self.choice_slots(op.gradient, Access::Write, choices)?;
        self.scratch(12 * width);
        shape(self.choice_slots(op.gate, Access::Write, choices)? == width)?;
        shape(self.choice_slots(op.up, Access::Write, choices)? == width)
    }

    pub(super) fn route_gradient(&mut self, op: &RouteGradient) -> Result<(), OpError> {
        let choices = self.routes(op.routes, Access::Read)?;
        let experts = self.read(op.logits)?;
        let width = self.read(op.gradient)?;
        known(op.routing.scoring.is_basic() && op.routing.renormalize <= 1)?;
        self.scratch(8 * (experts + width));
        shape(
            self.write(op.out)? == experts
                && self.choice_slots(op.parts, Access::Read, choices)? == width,
        )
    }

    pub(super) fn sgd_step(&mut self, op: &SgdStep) -> Result<(), OpError> {
        shape(self.read(op.rate)? == 1)?;
        let experts = self.tables.weight(op.stack).ok_or(OpError::UnknownOperand)?.matrices;
        let (ty, rows, columns) = self.matrices(op.stack, experts)?;
        let per_page = self.last_stack()?.rows_per_page;
        known(is_trainable(ty))?;
        self.scratch(12 * columns);
        shape(self.matrices(op.gradient, experts)? == (WeightType::F32, rows, columns))?;
        shape(self.last_stack()?.rows_per_page == per_page && op.stack != op.gradient)
    }

    fn last_stack(&self) -> Result<WeightRecord, OpError> {
        match self.demands.pages.last() {
            Some(&(PageUse::Weight(_, stack) | PageUse::Experts(_, stack))) => Ok(stack),
            _ => Err(OpError::UnknownOperand),
        }
    }
}

fn is_trainable(ty: WeightType) -> bool {
    matches!(ty, WeightType::F32 | WeightType::F16 | WeightType::Bf16)
}

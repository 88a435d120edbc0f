//! The checks of the MoE operations.

use super::{Access, Checker, OpError, PageUse, divides, known, shape};
use crate::program::*;
use crate::weight::{ActivationFormat, WeightType};

/// A core may hold one row's choices.
const CHOICE_BYTES: usize = size_of::<[Choice; MAX_CHOICES]>();

impl<T: Tables> Checker<'_, T> {
    pub(super) fn route(&mut self, op: &Route) -> Result<(), OpError> {
        let experts = self.read(op.logits)?;
        let choices = self.routes(op.out, Access::Write)?;
        let Routing { scoring, groups, groups_kept, renormalize, .. } = op.routing;
        known((scoring.is_basic() || scoring.is_sqrt_softplus()) && renormalize <= 1)?;
        divides(groups as usize, experts)?;
        let open = experts / groups as usize * groups_kept.min(groups) as usize;
        shape(experts <= MAX_EXPERTS && groups_kept <= groups && choices <= open)?;
        if let Some(bias) = op.choice_bias.get() {
            shape(self.vector(bias)? == experts)?;
        }
        self.scratch(12 * experts);
        Ok(())
    }

    pub(super) fn cache_aware_route(&mut self, op: &CacheAwareRoute) -> Result<(), OpError> {
        self.route(&op.route)?;
        shape(self.demands.operands[0].buffer.rows != Rows::OUTPUT)?;
        let state_bytes = op.route.logits.width as usize * size_of::<ModelledExpert>();
        self.scratch(state_bytes);
        self.page_set(op.state, state_bytes)
    }

    pub(super) fn hash_route(&mut self, op: &HashRoute) -> Result<(), OpError> {
        self.route(&op.route)?;
        shape(op.route.choice_bias == WeightId::NONE)?;
        let choices = (op.route.out.width / Choice::WORDS) as usize;
        self.scratch(8 * choices);
        self.page_set(op.experts, 4 * choices)
            .or_else(|_| self.page_set(op.experts, 8 * choices))?;
        self.step_rows()
    }

    pub(super) fn scale_routes(&mut self, op: &ScaleRoutes) -> Result<(), OpError> {
        self.routes(op.routes, Access::Write)?;
        shape(self.vector(op.scales)? <= MAX_EXPERTS)
    }

    pub(super) fn announce(&mut self, op: &Announce) -> Result<(), OpError> {
        self.segments(op.segments)?;
        let stack = self.tables.weight(op.stack).ok_or(OpError::UnknownOperand)?;
        shape(stack.matrices == op.segments.experts)
    }

    pub(super) fn dispatch(&mut self, op: &Dispatch) -> Result<(), OpError> {
        let choices = self.segments(op.segments)?;
        let width = self.read(op.input)?;
        self.packed_choice_slots(op.out, Access::Write, choices, op.format_code, width)?;
        if op.norm.weight != WeightId::NONE {
            self.norm(op.norm, width)?;
        }
        self.scratch(4 * width);
        Ok(())
    }

    pub(super) fn expert_mat_mul(&mut self, op: &ExpertMatMul) -> Result<(), OpError> {
        let choices = self.segments(op.segments)?;
        let (ty, rows, columns) = self.stack(op.stack, op.segments)?;
        shape(self.choice_slots(op.out, Access::Write, choices)? == rows)?;
        let format = ty.activation_format() as u32;
        self.packed_choice_slots(op.packed, Access::Read, choices, format, columns)?;
        self.scratch(2 * (ty.row_bytes(columns) + ty.row_scale_bytes(columns)) + 4 * rows);
        Ok(())
    }

    pub(super) fn expert_mat_mul_kn(&mut self, op: &ExpertMatMulKn) -> Result<(), OpError> {
        let choices = self.segments(op.segments)?;
        let (ty, rows, columns) = self.stack(op.stack, op.segments)?;
        known(ty.is_float() && matches!(op.function, Function::SILU | Function::GELU))?;
        shape(self.choice_slots(op.input, Access::Read, choices)? == rows)?;
        let width = self.choice_slots(op.out, Access::Write, choices)?;
        self.scratch(8 * width);
        if op.up == op.out {
            return shape(width == columns);
        }
        shape(self.choice_slots(op.up, Access::Write, choices)? == width && 2 * width == columns)
    }

    pub(super) fn expert_bias(&mut self, op: &ExpertBias) -> Result<(), OpError> {
        let choices = self.segments(op.segments)?;
        let (ty, rows, columns) = self.stack(op.stack, op.segments)?;
        known(ty.is_float())?;
        shape(rows == 1 && self.choice_slots(op.values, Access::Write, choices)? == columns)?;
        self.scratch(12 * columns);
        Ok(())
    }

    pub(super) fn expert_scale(&mut self, op: &ExpertScale) -> Result<(), OpError> {
        let choices = self.segments(op.segments)?;
        let width = self.choice_slots(op.values, Access::Write, choices)?;
        let last = op.scales.checked_add(op.segments.first + op.segments.experts - 1);
        last.and_then(|last| self.tables.constant(last)).ok_or(OpError::UnknownOperand)?;
        self.scratch(4 * width);
        Ok(())
    }

    pub(super) fn expert_gate(&mut self, op: &ExpertGate) -> Result<(), OpError> {
        let choices = self.segments(op.segments)?;
        known(op.gating.function.is_known() && op.gating.limit >= 0.0)?;
        let mut width = self.choice_slots(op.gate, Access::Read, choices)?;
        shape(self.choice_slots(op.up, Access::Read, choices)? == width)?;
        self.scratch(8 * width);
        if op.gate == op.up {
            divides(2, width)?;
            width /= 2;
        }
        self.packed_choice_slots(op.out, Access::Write, choices, op.format_code, width)
    }

    pub(super) fn mix(&mut self, op: &Mix) -> Result<(), OpError> {
        let choices = self.routes(op.routes, Access::Read)?;
        let width = self.write(op.out)?;
        known(op.merge.is_known())?;
        shape(self.choice_slots(op.parts, Access::Read, choices)? == width)?;
        self.scratch(8 * width);
        Ok(())
    }

    /// Returns the choices of each row.
    pub(super) fn routes(&mut self, view: View, access: Access) -> Result<usize, OpError> {
        self.view(view, access)?;
        divides(Choice::WORDS as usize, view.width as usize)?;
        let choices = (view.width / Choice::WORDS) as usize;
        self.scratch(CHOICE_BYTES);
        shape(choices <= MAX_CHOICES).map(|()| choices)
    }

    /// Returns the choices of each row.
    pub(super) fn segments(&mut self, segments: Segments) -> Result<usize, OpError> {
        let end = u64::from(segments.first) + u64::from(segments.experts);
        shape(segments.experts > 0 && end <= MAX_EXPERTS as u64)?;
        self.routes(segments.routes, Access::Read)
    }

    /// Returns the width of one choice slot.
    pub(super) fn choice_slots(
        &mut self,
        view: View,
        access: Access,
        choices: usize,
    ) -> Result<usize, OpError> {
        let row_bytes = self.view(view, access)?.row_bytes as usize;
        divides(64 * choices, row_bytes)?;
        let width = (view.width as usize).saturating_sub((choices - 1) * (row_bytes / choices / 4));
        shape(view.column == 0 && width > 0).map(|()| width)
    }

    /// Packed rows fill their choice slots, so that a segment of them is contiguous.
    fn packed_choice_slots(
        &mut self,
        view: View,
        access: Access,
        choices: usize,
        format_code: u32,
        columns: usize,
    ) -> Result<(), OpError> {
        let format = ActivationFormat::from_code(format_code).ok_or(OpError::UnknownCode)?;
        let bytes = format.packed_row_bytes(columns);
        self.scratch(bytes);
        let width = self.choice_slots(view, access, choices)?;
        shape(4 * width == bytes && view.width as usize == choices * width)
    }

    /// Returns the type, rows and columns of a weight with a matrix for each of `segments`.
    pub(super) fn stack(
        &mut self,
        id: WeightId,
        segments: Segments,
    ) -> Result<(WeightType, usize, usize), OpError> {
        let sizes = self.matrices(id, segments.experts)?;
        if let Some(used @ &mut PageUse::Weight(id, weight)) = self.demands.pages.last_mut() {
            *used = PageUse::Experts(id, weight);
        }
        Ok(sizes)
    }
}

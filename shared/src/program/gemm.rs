//! Which operations are GEMMs that a matrix engine can take, and which pack their activations.

use super::{Op, Tables, View, WeightId, WeightRecord};
use crate::device::GemmLayout;
use crate::weight::{ActivationFormat, WeightType};

/// What a matrix engine has to know of a GEMM in order to accept it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GemmOp {
    /// How its operands are stored.
    pub layout: GemmLayout,
    /// The weight that it reads or, for [`GemmLayout::Tn`], whose gradient it writes.
    pub weight: WeightRecord,
    /// That weight's type.
    pub weight_type: WeightType,
    /// Whether it is a grouped GEMM over experts.
    pub is_grouped: bool,
}

impl Op {
    /// The operation as a GEMM, if a matrix engine can be assigned its kind.
    pub fn as_gemm(&self, tables: &impl Tables) -> Option<GemmOp> {
        let (layout, id, is_grouped): (_, WeightId, _) = match self {
            Self::MatMul(op) => (GemmLayout::Nt, op.weight, false),
            Self::MatMulTransposed(op) => (GemmLayout::Nn, op.weight, false),
            Self::ExpertMatMul(op) => (GemmLayout::Nt, op.stack, true),
            Self::ExpertMatMulTransposed(op) => (GemmLayout::Nn, op.stack, true),
            Self::ExpertWeightGradient(op) => (GemmLayout::Tn, op.stack, true),
            _ => return None,
        };
        let weight = tables.weight(id)?;
        Some(GemmOp { layout, weight, weight_type: weight.weight_type()?, is_grouped })
    }

    /// The float activations that it packs for GEMMs, or multiplies after they were packed. The
    /// cores and a matrix engine lay those out differently, so all their users share one unit.
    pub fn packed_floats(&self, tables: &impl Tables) -> Option<View> {
        let read_by = |id| Some(tables.weight(id)?.weight_type()?.activation_format());
        let (view, format) = match self {
            Self::Pack(op) => (op.out, ActivationFormat::from_code(op.format_code)),
            Self::Dispatch(op) => (op.out, ActivationFormat::from_code(op.format_code)),
            Self::ExpertGate(op) => (op.out, ActivationFormat::from_code(op.format_code)),
            Self::MatMul(op) => (op.packed, read_by(op.weight)),
            Self::ExpertMatMul(op) => (op.packed, read_by(op.stack)),
            _ => return None,
        };
        (format? != ActivationFormat::Block32).then_some(view)
    }
}

//! What the operations of a mixture of experts (MoE) have in common: routing, gating and segments.
//!
//! A [`Route`](super::Route) gives each row of a step its top-k *choices* of an expert, and each
//! choice a *choice slot*. These are numbered by expert and then by row, so an expert's choice
//! slots are one *segment* of a grouped GEMM.
//!
//! A buffer of choice slots has as many in each of its rows as a row has choices, all the same
//! number of cache lines apart. Its view runs from the first value of a row's first choice slot to
//! the last value of its last.

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use super::{Function, OpKind, View};
use crate::image::OPERATIONS;

/// The most experts in a layer: the largest [`ExpertSet`] that fits a message.
pub const MAX_EXPERTS: usize = 896;

/// The most choices of one row.
pub const MAX_CHOICES: usize = 32;

/// A backward GEMM may sum this many terms apart, counted from the first. So it is part of every
/// result, and no page or block ends inside a group.
pub const TERM_GROUP: usize = 32;

code! {
    /// How a router's logits become scores.
    Scoring {
        /// A softmax over all experts.
        SOFTMAX = 0,
        /// A sigmoid of each.
        SIGMOID = 1,
        /// `sqrt(softplus(x))` of each.
        SQRT_SOFTPLUS = 2,
    }
}

impl Scoring {
    /// Whether it is [`SQRT_SOFTPLUS`](Self::SQRT_SOFTPLUS), in an image that has that. In any other
    /// the compiler drops all that this guards.
    #[doc(hidden)]
    #[inline(always)]
    pub fn is_sqrt_softplus(self) -> bool {
        OPERATIONS.contains(OpKind::SqrtSoftplus) && self == Self::SQRT_SOFTPLUS
    }

    /// Whether every image with a router has it. Only these have a gradient.
    pub(super) fn is_basic(self) -> bool {
        matches!(self, Self::SOFTMAX | Self::SIGMOID)
    }
}

code! {
    /// The kernels that multiply by experts' weights.
    ExpertKernel {
        /// One multiply-add at a time, summed in FP32.
        SCALAR = 0,
        /// Vector instructions, without the matrix unit.
        VECTOR = 1,
        /// The board's matrix instructions. A step fails if the board or a weight type has none.
        MATRIX = 2,
    }
}

/// Top-k routing: how a row picks its experts and weighs them. Ties go to the lower id.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Routing {
    /// How logits become scores.
    pub scoring: Scoring,
    /// Equal runs of experts, each ranked by the sum of its two best scores; 1 for no groups.
    pub groups: u32,
    /// The best groups, from which a row may choose.
    pub groups_kept: u32,
    /// 1 divides the chosen scores by their sum.
    pub renormalize: u32,
    /// Multiplies the weights.
    pub scale: f32,
}

impl Routing {
    /// The best of all experts, weighed by their scores.
    pub const fn new(scoring: Scoring, renormalize: bool) -> Self {
        Self { scoring, groups: 1, groups_kept: 1, renormalize: renormalize as u32, scale: 1.0 }
    }
}

/// One choice of one row. A row lists its choices in the order of their experts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Choice {
    /// The expert.
    pub expert: u32,
    /// The factor on its output.
    pub weight: f32,
    /// The choice slot of its input and its output.
    pub slot: u32,
}

impl Choice {
    /// Columns that one choice takes.
    pub const WORDS: u32 = size_of::<Self>() as u32 / 4;
}

/// One expert in a sequence's model of the expert cache. A sequence starts from zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct ModelledExpert {
    /// A fast moving average of whether a token has chosen it.
    pub recency: f32,
    /// A slow one.
    pub frequency: f32,
    /// 1 if the model holds it.
    pub is_cached: u32,
}

/// The segments that an operation works on: those of a run of a layer's experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Segments {
    /// Each row's [`Choice`]s.
    pub routes: View,
    /// The first expert. It has matrix 0 of the operation's stack.
    pub first: u32,
    /// The number of experts.
    pub experts: u32,
}

impl Segments {
    /// The choices of each row.
    pub const fn choices(&self) -> u32 {
        self.routes.width / Choice::WORDS
    }
}

/// The width of a view of `choices` choice slots, each `width` wide.
pub const fn choice_slots_width(choices: u32, width: u32) -> u32 {
    choices.saturating_sub(1).saturating_mul(width.next_multiple_of(16)).saturating_add(width)
}

/// A gated activation such as SwiGLU: `f(slope * g) / slope * (u + up_offset)`, where `g =
/// min(gate, limit)` and `u` is `up` clamped to within `limit` of zero.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Gating {
    /// The function `f`.
    pub function: Function,
    /// Infinite for no clamp.
    pub limit: f32,
    /// Steepens the function.
    pub slope: f32,
    /// Added to `up` after its clamp.
    pub up_offset: f32,
}

impl Gating {
    /// `f(gate) * up`.
    pub const fn plain(function: Function) -> Self {
        Self { function, limit: f32::INFINITY, slope: 1.0, up_offset: 0.0 }
    }
}

/// How one step treats its experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExpertMode {
    /// The kernels.
    pub kernel: ExpertKernel,
    /// Whether the device tells the host which experts each layer has chosen.
    pub announce: bool,
    /// Expert prefetch: whether the operations on [`Rows::PREFETCH`](super::Rows::PREFETCH) run.
    pub guess: bool,
}

impl ExpertMode {
    /// For a step whose experts, if it has any, are all in place.
    pub const fn silent(kernel: ExpertKernel) -> Self {
        Self { kernel, announce: false, guess: false }
    }
}

/// Some of a layer's experts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExpertSet([[u8; 16]; MAX_EXPERTS / 128]);

impl ExpertSet {
    /// Adds an expert, which is below [`MAX_EXPERTS`].
    pub fn insert(&mut self, expert: usize) {
        self.0.as_flattened_mut()[expert / 8] |= 1 << (expert % 8);
    }

    /// Takes an expert out, which is below [`MAX_EXPERTS`].
    pub fn remove(&mut self, expert: usize) {
        self.0.as_flattened_mut()[expert / 8] &= !(1 << (expert % 8));
    }

    /// Whether the set has this expert.
    pub fn contains(&self, expert: usize) -> bool {
        self.0.as_flattened().get(expert / 8).is_some_and(|byte| byte >> (expert % 8) & 1 == 1)
    }

    /// The experts, in rising order.
    pub fn iter(self) -> impl Iterator<Item = usize> + Clone {
        self.0.into_iter().enumerate().flat_map(|(index, bytes)| {
            let mut bits = u128::from_le_bytes(bytes);
            core::iter::from_fn(move || {
                let lowest = (bits != 0).then(|| bits.trailing_zeros() as usize)?;
                bits &= bits - 1;
                Some(128 * index + lowest)
            })
        })
    }
}

impl FromIterator<usize> for ExpertSet {
    fn from_iter<I: IntoIterator<Item = usize>>(experts: I) -> Self {
        let mut set = Self::default();
        experts.into_iter().for_each(|expert| set.insert(expert));
        set
    }
}

/// The experts that a layer is expected to choose, the likeliest first. Unused entries hold
/// `u16::MAX`.
pub type PrefetchList = [u16; 16];

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::{Consumer, Event, Producer, Ring};
    use crate::program::PageId;

    #[test]
    fn the_fullest_set_of_experts_crosses_the_ring() {
        let ring = Ring::default();
        let experts = (0..MAX_EXPERTS).collect::<ExpertSet>();
        assert!(experts.iter().eq(0..MAX_EXPERTS));
        let event = Event::ExpertsChosen { layer: PageId::NONE, experts };
        Producer::default().push(&ring, &event).unwrap();
        assert_eq!(Consumer::default().pop(&ring), Ok(Some(event)));
    }
}

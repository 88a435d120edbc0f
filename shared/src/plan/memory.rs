//! The static memory plan: where one program's activation buffers lie.

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use super::{NameId, Tier};

/// An offset for every buffer of one program, from their liveness.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MemoryPlan {
    /// The most buffers that are live during one operation.
    pub max_live_tensors: u32,
    /// The memory that the buffers take as they are laid out, in all tiers.
    pub peak_memory_bytes: u64,
    /// The most bytes that are live during one operation. No layout takes less.
    pub lower_bound_bytes: u64,
    /// Pairs of buffers of which the second starts in memory that the first has left.
    pub reuse_opportunities: Vec<(u32, u32)>,
    /// The buffers, in the program's order.
    pub buffers: Vec<PlannedBuffer>,
}

/// One intermediate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlannedBuffer {
    /// Its name.
    pub name: NameId,
    /// SRAM, or HBM if it is spilled.
    pub tier: Tier,
    /// Bytes from the start of the tier.
    pub offset: u64,
    /// Its size in the program's largest step.
    pub bytes: u64,
    /// The first operation that uses it.
    pub first_op: u32,
    /// The last.
    pub last_op: u32,
}

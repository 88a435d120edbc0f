//! The tensor-parallel manifest: how a model is sharded between chips, and its collectives.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::Range;

use serde::{Deserialize, Serialize};

use super::NameId;

/// Which chip holds each tensor, and how the chips' results meet.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TpManifest {
    /// The number of chips.
    pub chips: u32,
    /// The chip of each tensor. One that is not named belongs to the spine, which every chip holds.
    pub chip_of: BTreeMap<NameId, u32>,
    /// The tensors that are parts of a whole one.
    pub slices: Vec<Slice>,
    /// The points at which chips exchange results.
    pub collectives: Vec<Collective>,
}

/// A tensor that is a part of a checkpoint's or a state's tensor.
///
/// The slices of a tensor leave no gap, and two either have the same ranges, as repeated KV heads
/// do, or none in common.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slice {
    /// The part.
    pub tensor: NameId,
    /// The whole.
    pub source: NameId,
    /// The axis that is cut.
    pub axis: u32,
    /// The whole's size along it.
    pub length: u64,
    /// The indices along it. A fused tensor needs several runs.
    pub ranges: Vec<Range<u64>>,
}

/// How partial results become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum CollectiveKind {
    /// All-reduce: summed, in chip order.
    AllReduce,
    /// All-gather: concatenated, in chip order.
    AllGather,
    /// Copied from the one chip that has it.
    Broadcast,
}

/// One exchange between the chips.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Collective {
    /// What is done with the partials.
    pub kind: CollectiveKind,
    /// What every chip has afterwards.
    pub result: NameId,
    /// What each chip brings.
    pub partials: Vec<NameId>,
    /// The operations that run it, one on each chip. They are numbered through the first
    /// chip's models, then through the next one's.
    pub statements: Vec<u32>,
}

impl TpManifest {
    /// A manifest in which everything belongs to the spine.
    pub fn new(chips: u32) -> Self {
        Self { chips, chip_of: BTreeMap::new(), slices: Vec::new(), collectives: Vec::new() }
    }

    /// Gives a tensor to one chip.
    pub fn place(&mut self, tensor: NameId, chip: u32) {
        self.chip_of.insert(tensor, chip);
    }

    /// The collective that an operation (a `statement`) is a part of.
    pub fn collective_folding(&self, statement: u32) -> Option<&Collective> {
        self.collectives.iter().find(|collective| collective.statements.contains(&statement))
    }

    /// The chip that computes a tensor; chip 0 stands for the spine.
    pub fn chip_running(&self, tensor: NameId) -> u32 {
        self.chip_of.get(&tensor).copied().unwrap_or(0)
    }
}

//! What a model computes, with no word on where anything lies.
//!
//! A graph is a straight list of the firmware's own operations over numbered values. It knows
//! weights as runs of bytes in files, and nothing of file formats or model families.

mod builder;

use std::ops::Range;

pub use builder::{
    AttentionSpec, Builder, DeltaNetSpec, ExpertActivations, ExpertProjection, ExpertStacks, Input,
};
pub use forebay_shared::program::{Epilogue, Function, Norm, View, WeightId};
use forebay_shared::program::{Op, Rows};
use forebay_shared::weight::WeightType;

/// A model's computation for one step.
#[derive(Clone, Debug)]
pub struct Graph {
    pub ops: Vec<Op>,
    /// Indexed by `BufferId`, in the order of their first use.
    pub values: Vec<Value>,
    /// Indexed by `WeightId`.
    pub weights: Vec<Weight>,
    /// Indexed by `PageSetId`.
    pub page_sets: Vec<PageSet>,
    pub constants: Vec<f32>,
    /// What the host reads back: one row for each token that asked.
    pub result: View,
    /// The operations of each phase of a training graph. Empty for a model, whose every step runs
    /// all of its operations.
    pub phases: Vec<Range<u32>>,
}

impl Graph {
    /// Whether a step runs one phase, and not the whole graph.
    pub fn has_phases(&self) -> bool {
        !self.phases.is_empty()
    }
}

/// An intermediate.
#[derive(Clone, Debug)]
pub struct Value {
    pub name: String,
    pub rows: Rows,
    /// In 32-bit words.
    pub width: u32,
}

/// Where a run of bytes starts in the checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Location {
    pub file: usize,
    pub offset: u64,
}

/// The stored rows of one matrix, which may be a part of a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stored {
    pub data: Location,
    /// For a type whose scales are a tensor of their own.
    pub scales: Option<Location>,
}

impl Stored {
    /// A matrix of a mutable weight, which lies in no file.
    const NOWHERE: Self = Self { data: Location { file: usize::MAX, offset: 0 }, scales: None };
}

/// A matrix, or a stack of them, in the checkpoint's own layout. A vector is one row.
#[derive(Clone, Debug)]
pub struct Weight {
    pub name: String,
    pub ty: WeightType,
    pub rows: u32,
    pub columns: u32,
    pub matrices: Vec<Stored>,
}

impl Weight {
    /// One matrix whose rows start at `data`.
    pub fn new(name: &str, ty: WeightType, rows: u32, columns: u32, data: Location) -> Self {
        let matrices = vec![Stored { data, scales: None }];
        Self { name: name.to_owned(), ty, rows, columns, matrices }
    }

    /// A stack `[matrices, rows, columns]` that the host fills and operations may write: a trained
    /// weight, or its gradient.
    pub fn mutable(name: &str, ty: WeightType, [matrices, rows, columns]: [u32; 3]) -> Self {
        let matrices = vec![Stored::NOWHERE; matrices as usize];
        Self { name: name.to_owned(), ty, rows, columns, matrices }
    }

    /// Whether [`mutable`](Self::mutable) made it.
    pub fn is_mutable(&self) -> bool {
        self.matrices.first() == Some(&Stored::NOWHERE)
    }

    /// Bytes of all its matrices, without separate scales.
    pub fn bytes(&self) -> u64 {
        self.row_bytes() * u64::from(self.rows) * self.matrices.len() as u64
    }

    /// Bytes of one stored row, without separate scales.
    pub fn row_bytes(&self) -> u64 {
        self.ty.row_bytes(self.columns as usize) as u64
    }
}

/// The earlier versions of its recurrent state that a sequence keeps, to be cut back to.
pub const RECURRENT_SNAPSHOTS: usize = 2;

/// Pages of one size, of which each step picks some.
#[derive(Clone, Debug)]
pub struct PageSet {
    pub name: String,
    pub page_bytes: u32,
    pub kind: PageSetKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageSetKind {
    /// A page for each block of positions. With a `window`, only the last positions are read.
    KvCache { sliding_window: Option<u32> },
    /// A page for each sequence, then as many again for each of the [`RECURRENT_SNAPSHOTS`].
    Recurrent,
    /// A page for each row of a step: the row of `table` that it looks up.
    /// A chip that holds a slice of a table has its rows from `first_row` on.
    Lookup { table: WeightId, key: LookupKey, first_row: u32 },
}

/// What picks the row of an embedding table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LookupKey {
    Token,
    Position,
}

//! The parts of a graph: its operations, values, weights and page sets.

use std::ops::Range;

use forebay_shared::program::{Op, PageId, Rows, View, WeightId, WeightRecord};
use forebay_shared::weight::WeightType;

use super::ngram_table::NgramTable;

/// A model's forward pass, or the phases of training.
#[derive(Clone, Debug)]
pub struct Graph {
    /// In the order in which they run.
    pub ops: Vec<Op>,
    /// Indexed by `BufferId`, in the order of their first use.
    pub values: Vec<Value>,
    /// Indexed by `WeightId`.
    pub weights: Vec<Weight>,
    /// Indexed by `PageSetId`.
    pub page_sets: Vec<PageSet>,
    /// Indexed by the `table` of [`PageSetKind::Ngram`].
    pub ngram_tables: Vec<NgramTable>,
    /// RoPE frequencies, which operations index.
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

    /// The longest sliding window of its layers, if any has one.
    pub fn sliding_window(&self) -> Option<u32> {
        self.page_sets.iter().filter_map(|set| set.kind.sliding_window()).max()
    }
}

/// An intermediate.
#[derive(Clone, Debug)]
pub struct Value {
    /// What plans call it.
    pub name: String,
    /// Which rows of a step it has.
    pub rows: Rows,
    /// In 32-bit words.
    pub width: u32,
}

/// Where a run of bytes starts in the checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Location {
    /// The file's place among the checkpoint's.
    pub file: usize,
    /// Bytes from its start.
    pub offset: u64,
}

/// The stored rows of one matrix, which may be a part of a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stored {
    /// The weights.
    pub data: Location,
    /// For a type whose scales are a tensor of their own.
    pub scales: Option<Location>,
    /// The rows before it that share its first row of scales. Only a head's matrix may have any.
    pub scale_phase: u32,
}

impl Stored {
    /// A matrix that starts where a row of scales does.
    pub const fn new(data: Location, scales: Option<Location>) -> Self {
        Self { data, scales, scale_phase: 0 }
    }

    /// A matrix of a mutable weight, which lies in no file.
    const NOWHERE: Self = Self::new(Location { file: usize::MAX, offset: 0 }, None);
}

/// A matrix, or a stack of them, in the checkpoint's own layout. A vector is one row.
#[derive(Clone, Debug)]
pub struct Weight {
    /// What plans call it.
    pub name: String,
    /// The storage or quantization type.
    pub ty: WeightType,
    /// Stored rows of each matrix.
    pub rows: u32,
    /// Weights in a stored row.
    pub columns: u32,
    /// One, or one for each expert or head.
    pub matrices: Vec<Stored>,
}

impl Weight {
    /// One matrix whose rows start at `data`.
    pub fn new(name: &str, ty: WeightType, rows: u32, columns: u32, data: Location) -> Self {
        let matrices = vec![Stored::new(data, None)];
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

    /// What the firmware is told of it, once it is cut into pages.
    pub(crate) fn record(&self, rows_per_page: u32, first_page: PageId) -> WeightRecord {
        WeightRecord {
            type_code: self.ty as u32,
            matrices: self.matrices.len() as u32,
            rows: self.rows,
            columns: self.columns,
            rows_per_page,
            first_page,
        }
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

/// The snapshots of its recurrent state that a sequence keeps, to roll back to.
pub const RECURRENT_SNAPSHOTS: usize = 2;

/// Pages of one size, of which each step picks some.
#[derive(Clone, Debug)]
pub struct PageSet {
    /// What plans call it.
    pub name: String,
    /// The size of each page.
    pub page_bytes: u32,
    /// What the pages hold.
    pub kind: PageSetKind,
}

/// What a page set holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageSetKind {
    /// A page for each block of positions.
    KvCache {
        /// If there is one, only so many of the last positions are read, and pages are reused.
        sliding_window: Option<u32>,
    },
    /// A page for each sequence, then as many again for each of the [`RECURRENT_SNAPSHOTS`].
    Recurrent,
    /// A page for each row of a step, the F32 values that the caller gives for it.
    Input,
    /// A page for each row of a step: the row of `table` that it looks up.
    Lookup {
        /// The embedding table.
        table: WeightId,
        /// What picks the row.
        key: LookupKey,
        /// The first row that this chip holds.
        first_row: u32,
    },
    /// A page for each row of a step: the row that its n-gram picks in one head of a table.
    Ngram {
        /// Its place among the graph's n-gram tables.
        table: u32,
        /// The head.
        head: u32,
    },
}

impl PageSetKind {
    /// Whether it has a page for each row of a step, and so holds no state.
    pub fn is_by_row(self) -> bool {
        matches!(self, Self::Input | Self::Lookup { .. } | Self::Ngram { .. })
    }

    /// That of a KV cache, if it has one.
    pub fn sliding_window(self) -> Option<u32> {
        if let Self::KvCache { sliding_window } = self { sliding_window } else { None }
    }
}

/// What picks the row of an embedding table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LookupKey {
    /// The token id.
    Token,
    /// The position in the sequence.
    Position,
}

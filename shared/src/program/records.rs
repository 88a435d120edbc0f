//! The records that operations refer to.

use bytemuck::{Pod, Zeroable};

use crate::weight::WeightType;

id! {
    /// A buffer of one program.
    BufferId
}
id! {
    /// A weight of one program.
    WeightId
}
id! {
    /// A set of pages of one program.
    PageSetId
}
id! {
    /// An entry of the board's page table, which all its programs share.
    PageId
}

code! {
    /// A memory of the chip.
    Bank {
        /// Small, and next to the cores.
        SRAM = 0,
        /// Large. The cores of a staged board reach it only by DMA.
        HBM = 1,
    }
}

impl Bank {
    /// Both banks, the faster first.
    pub const ALL: [Self; 2] = [Self::SRAM, Self::HBM];

    /// The bank's place in [`ALL`](Self::ALL).
    pub const fn index(self) -> usize {
        self.0 as usize
    }
}

code! {
    /// Which rows of a step a buffer holds.
    Rows {
        /// One for each token.
        STEP = 0,
        /// One for each token that wants a result.
        OUTPUT = 1,
        /// As many as `OUTPUT` in a step that prefetches experts, and otherwise none.
        PREFETCH = 2,
    }
}

/// Where an intermediate lies, and for which operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct BufferRecord {
    /// Bytes from the start of the bank.
    pub offset: u64,
    /// The bank that holds it.
    pub bank: Bank,
    /// The rows that it has.
    pub rows: Rows,
    /// Bytes from one row to the next.
    pub row_bytes: u32,
    /// The first operation that may use it. Buffers are listed in this order.
    pub first_op: u32,
    /// The last operation that may use it, or [`OUTLIVES_STEP`](Self::OUTLIVES_STEP).
    pub last_op: u32,
    /// Zero.
    pub reserved: u32,
}

impl BufferRecord {
    /// The `last_op` of a buffer that the next program takes over, such as an activation that a
    /// forward pass saves for the backward pass.
    pub const OUTLIVES_STEP: u32 = u32::MAX;

    /// Whether the next program takes the buffer over.
    pub const fn outlives_step(&self) -> bool {
        self.last_op == Self::OUTLIVES_STEP
    }
}

/// A run of columns of a buffer, counted in 32-bit words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct View {
    /// The buffer.
    pub buffer: BufferId,
    /// The first column.
    pub column: u32,
    /// The number of columns.
    pub width: u32,
}

impl View {
    /// `width` of this view's columns, from its column `first`.
    pub const fn columns(self, first: u32, width: u32) -> Self {
        Self { buffer: self.buffer, column: self.column + first, width }
    }
}

/// A stack of matrices as the checkpoint stores them, cut into pages of whole rows.
///
/// A type with separate scales has two planes, and each page of weights is followed by the page of
/// its scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct WeightRecord {
    /// The code of a [`WeightType`].
    pub type_code: u32,
    /// Matrices in the stack. Which one is used may be computed on the device.
    pub matrices: u32,
    /// Stored rows of each matrix.
    pub rows: u32,
    /// Weights in a stored row.
    pub columns: u32,
    /// Rows in each page but the last of a matrix.
    pub rows_per_page: u32,
    /// The first page of the first matrix.
    pub first_page: PageId,
}

impl WeightRecord {
    /// The type, if its code is known.
    pub const fn weight_type(&self) -> Option<WeightType> {
        WeightType::from_code(self.type_code)
    }

    /// Pages that hold one run of rows: 2 where scales lie apart, else 1.
    pub fn planes(&self) -> u32 {
        1 + u32::from(self.weight_type().is_some_and(|ty| ty.block_scale_bytes() > 0))
    }

    /// Runs of rows in each matrix.
    pub const fn runs(&self) -> u32 {
        self.rows.div_ceil(self.rows_per_page)
    }

    /// Whether every page holds whole groups of the rows that share scales, or lies within one.
    pub fn pages_suit_scales(&self) -> bool {
        let shared = self.weight_type().map_or(1, WeightType::rows_per_scale) as u32;
        self.rows_per_page >= self.rows
            || self.rows_per_page.is_multiple_of(shared)
            || shared.is_multiple_of(self.rows_per_page)
    }

    /// Bytes in the page of weights and in the page of scales of one run of rows.
    pub fn run_bytes(&self, run: u32) -> Option<[u64; 2]> {
        let ty = self.weight_type()?;
        let columns = self.columns as usize;
        let first = run.checked_mul(self.rows_per_page)?;
        let rows = self.rows.checked_sub(first)?.min(self.rows_per_page);
        let scales = ty.scale_span(first as usize..(first + rows) as usize, columns);
        Some([u64::from(rows) * ty.row_bytes(columns) as u64, scales.end - scales.start])
    }

    /// The page with the weights of one run of rows.
    pub fn page(&self, matrix: u32, run: u32) -> PageId {
        PageId(self.first_page.0 + (matrix * self.runs() + run) * self.planes())
    }
}

/// Pages of one size, of which a step picks some: the blocks of a KV cache, the recurrent state of
/// each sequence, or the row of a table that each token looks up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct PageSetRecord {
    /// The first page.
    pub first_page: PageId,
    /// The number of pages.
    pub pages: u32,
    /// Bytes in each.
    pub page_bytes: u32,
}

const _: () = {
    assert!(size_of::<BufferRecord>() == 32);
    assert!(size_of::<WeightRecord>() == 24);
    assert!(size_of::<PageSetRecord>() == 12);
};

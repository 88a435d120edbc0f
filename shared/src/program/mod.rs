//! A program: a straight list of operations, and the tables that their operands index.
//!
//! Everything here is a fixed-size record, so that the firmware can read a program of any length in
//! place. Copy a record out, then [`check`](Op::check) it.

mod access;
mod check;
mod deprecated;
mod experts;
mod gemm;
mod kinds;
mod op;
mod records;
mod sparse;
mod unit;

pub use access::PageAccess;
pub use check::{Access, Demands, OpError, Operand, PageUse};
pub use deprecated::*;
pub use experts::*;
pub use gemm::GemmOp;
pub use kinds::OpKinds;
pub use op::*;
pub use records::*;
pub use sparse::{BlockSet, Ratio};

/// The tables of one program, wherever they lie. Every look-up copies its record out.
pub trait Tables {
    /// An intermediate buffer.
    fn buffer(&self, id: BufferId) -> Option<BufferRecord>;
    /// A weight.
    fn weight(&self, id: WeightId) -> Option<WeightRecord>;
    /// A set of pages.
    fn page_set(&self, id: PageSetId) -> Option<PageSetRecord>;
    /// A constant.
    fn constant(&self, index: u32) -> Option<f32>;
}
pub use unit::Unit;

//! Allocators over a core's scratch in SRAM. They refuse what does not fit, and keep a high-water
//! mark.

mod pool;
mod stack;

pub use pool::Pool;
pub use stack::Stack;

/// Every allocation starts on a cache line, which is also the widest vector.
pub const ALIGN: usize = 64;

/// An allocation that did not fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OutOfSram {
    /// Bytes asked for.
    pub wanted: usize,
    /// Bytes that were left.
    pub free: usize,
}

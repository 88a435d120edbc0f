//! Software prefetch of weights, in the order of their addresses, at the pace at which a kernel
//! uses them.
//!
//! A kernel reads several rows side by side, but memory is fastest for one stream that never
//! pauses. Prefetches in bursts would stall the core, and leave memory idle in between.

use super::simd::{LINE_BYTES, Simd};

/// Bytes by which prefetches lead the rows in use: what memory delivers to a core within its
/// latency. A longer lead would push rows out of the first-level cache before their turn.
const LEAD: usize = 2 << 10;

#[derive(Clone, Copy)]
pub struct Lookahead {
    next: *const u8,
    end: *const u8,
}

impl Lookahead {
    /// Starts on `bytes`, of which the kernel uses `in_use` side by side.
    #[inline(always)]
    pub fn start<S: Simd>(s: S, bytes: &[u8], in_use: usize) -> Self {
        let (first, rest) = bytes.split_at(bytes.len().min(in_use + LEAD));
        s.stream(first.as_ptr(), first.len().div_ceil(LINE_BYTES));
        Self { next: rest.as_ptr(), end: rest.as_ptr_range().end }
    }

    /// Where a copy is after it has advanced by `bytes` in all.
    pub fn skip(self, bytes: usize) -> Self {
        Self { next: self.next.wrapping_add(bytes), ..self }
    }

    /// Moves on by `bytes`, which are no more than the constant `max`.
    #[inline(always)]
    pub fn advance<S: Simd>(&mut self, s: S, bytes: usize, max: usize) {
        if self.next < self.end {
            s.stream(self.next, max.div_ceil(LINE_BYTES));
            self.next = self.next.wrapping_add(bytes);
        }
    }
}

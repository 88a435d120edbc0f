//! Released names, as aliases of the current ones. Those of trait methods are in their traits.

use bytemuck::Pod;

// A type alias could not construct the tuple.
#[deprecated(note = "renamed to `DmaTicket`")]
pub use crate::DmaTicket as Ticket;
use crate::kernels::{Destination, Factor, Kernels, Orientation, Shape};
use crate::sram::{OutOfSram, Pool, Stack};
use crate::{DmaTransfer, WorkerPool};

/// Renamed to [`WorkerPool`].
#[deprecated(note = "renamed to `WorkerPool`")]
pub type Crew = WorkerPool;

/// Renamed to [`DmaTransfer`].
#[deprecated(note = "renamed to `DmaTransfer`")]
pub type Transfer<'a> = DmaTransfer<'a>;

impl<'a> Stack<'a> {
    /// Renamed to [`alloc`](Self::alloc).
    #[deprecated(note = "renamed to `alloc`")]
    pub fn take<T: Pod>(&mut self, count: usize) -> Result<&'a mut [T], OutOfSram> {
        self.alloc(count)
    }
}

impl<'a, const N: usize> Pool<'a, N> {
    /// Renamed to [`alloc`](Self::alloc).
    #[deprecated(note = "renamed to `alloc`")]
    pub fn take(&mut self) -> Result<&'a mut [u8], OutOfSram> {
        self.alloc()
    }

    /// Renamed to [`free`](Self::free).
    #[deprecated(note = "renamed to `free`")]
    pub fn give(&mut self, block: &'a mut [u8]) {
        self.free(block);
    }
}

impl Kernels {
    /// Renamed to [`gemm_scratch_bytes`](Self::gemm_scratch_bytes).
    #[deprecated(note = "renamed to `gemm_scratch_bytes`")]
    pub fn product_scratch(&self, shape: Shape) -> usize {
        self.gemm_scratch_bytes(shape)
    }

    /// Renamed to [`gemm_accumulate`](Self::gemm_accumulate).
    #[deprecated(note = "renamed to `gemm_accumulate`")]
    pub fn add_product(
        &self,
        a: (Factor, Orientation),
        b: Factor,
        shape: Shape,
        sums: (&mut [f32], Destination),
        scratch: &mut Stack,
    ) -> Result<(), OutOfSram> {
        self.gemm_accumulate(a, b, shape, sums, scratch)
    }
}

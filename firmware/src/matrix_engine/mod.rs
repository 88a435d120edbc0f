//! The seam for a board's matrix engine: a systolic array, a GPU, or matrix instructions.
//!
//! The executor cuts each GEMM that the plan assigns to the engine into tiles, and pipelines them:
//! DMA fetches tile `n + 1`, the engine multiplies tile `n`, and the core runs the epilogue of tile
//! `n - 1`. `docs/porting.md` says how to add an engine.

mod descriptor;

use core::ptr::NonNull;
use core::task::Poll;

pub use descriptor::{GemmDescriptor, Operand, WeightKey};
pub use forebay_shared::device::{EngineCapabilities, GemmLayout, HardwareFault, WeightTypes};
pub use forebay_shared::weight::WeightType;

pub use crate::kernels::quant::{ActivationRun, RUN, RunForm, WeightRun};

/// The most GEMMs that one queue has in flight.
pub const QUEUE_DEPTH: usize = 2;

/// Names a GEMM that an engine has started. Its meaning is the engine's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GemmTicket(pub u32);

/// A unit that multiplies matrices for the cores.
///
/// Only core number `queue` uses that queue. It has at most [`QUEUE_DEPTH`] GEMMs in flight there,
/// and polls each until it is ready. They never share a result, so they may finish in any order. The
/// firmware starts only what the [`capabilities`](Self::capabilities) allow.
///
/// # Safety
/// The engine works behind the compiler's back, so it must keep to this:
///
/// - For a GEMM it reads only the rows of the descriptor's operands, and writes only its result and
///   its workspace. A read may run on to the next multiple of its `alignment`, to no effect.
/// - It has stopped using all of those once `start` has failed, `poll` has returned `Ready`, or
///   `reset` has returned. After `Ready(Ok(()))` the calling core sees the result.
/// - The buffers of [`result_buffers`](Self::result_buffers) are as that method says.
pub unsafe trait MatrixEngine: Sync {
    /// What it takes: the same on every call.
    fn capabilities(&self) -> EngineCapabilities;

    /// Starts a GEMM. An engine that is synchronous does all of it here.
    ///
    /// # Safety
    /// The descriptor's memory stays borrowed, as it says, until this has failed, `poll` has returned
    /// `Ready` for the ticket, or `reset` has returned.
    unsafe fn start(
        &self,
        queue: usize,
        gemm: GemmDescriptor<'_>,
    ) -> Result<GemmTicket, HardwareFault>;

    /// Whether a GEMM has ended, and how. It may sleep for some milliseconds first, and no longer:
    /// between calls the firmware beats its heartbeat, and times out a GEMM that hangs.
    fn poll(&self, queue: usize, ticket: GemmTicket) -> Poll<Result<(), HardwareFault>>;

    /// Abandons all that a queue has in flight, after a fault or a timeout. An engine that cannot be
    /// stopped must not return.
    fn reset(&self, queue: usize);

    /// Memory of the engine's own for a queue's results, if the core's scratch is too small or too
    /// slow for it. Each buffer holds `max_m * max_n` floats, is aligned to 64 bytes, lives as long as
    /// the engine, and is used by nothing else but a GEMM that names it.
    fn result_buffers(&self, _queue: usize) -> Option<[NonNull<[f32]>; QUEUE_DEPTH]> {
        None
    }

    /// Drops the weights that it keeps, because another plan is loaded. Nothing is in flight.
    fn unpin_all(&self) {}
}

//! The hardware abstraction layer: clock, DMA, cache maintenance, core parking and the doorbell.
//! Nothing above this asks which board it is on.

use core::fmt;
use core::ops::Range;
use core::sync::atomic::AtomicU32;
use core::task::Poll;

use embedded_hal::delay::DelayNs;
use embedded_hal::digital::OutputPin;
use forebay_shared::device::{AdminCommand, Failure, HardwareFault};

use crate::kernels::Kernels;
use crate::matrix_engine::MatrixEngine;
use crate::memory::{DmaAlignment, DmaTransfer, Memory};
use crate::work_counter::WorkCounter;

/// On bare metal, about the most work between two heartbeats. A GEMM is cut to it, and one call of
/// the attention kernel reaches it with heads of 256.
pub const MAX_TILE_MULTIPLY_ADDS: usize = 1 << 25;

/// The facts that a board puts in its descriptor.
#[derive(Clone, Copy, Debug)]
pub struct BoardInfo {
    /// Its name, as in `--board`.
    pub name: &'static str,
    /// The cores that it has started, the first included.
    pub cores: usize,
    /// Whether its cores reach HBM only through the DMA engine.
    pub staged: bool,
    /// The rate of [`Board::ticks`].
    pub ticks_per_second: u64,
    /// The kernels that its cores can run.
    pub kernels: Kernels,
}

/// Names a transfer that the DMA engine has started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DmaTicket(pub u32);

/// The parts of a board that all its cores use. The defaults suit a cache-coherent board with no
/// DMA engine and no way to put a core to sleep.
pub trait Board: Sync {
    /// What the board is.
    fn info(&self) -> BoardInfo;

    /// The memory that it shares with the host.
    fn memory(&self) -> Memory<'_>;

    /// A counter that never goes back.
    fn ticks(&self) -> u64;

    /// How long a core may take for [`MAX_TILE_MULTIPLY_ADDS`] in `f32`. No timeout of the host or of
    /// the firmware is shorter than this. The default suits a core that needs less than 4 s.
    fn timeout_seconds(&self) -> u32 {
        0
    }

    /// Panics if a stack without a guard has overflowed. The first core calls it before it answers a
    /// command, so that no spoilt result is reported.
    fn check_stack(&self) {}

    /// Writes a line to the log port. `Location::caller` gives its place in the source.
    #[track_caller]
    fn log(&self, line: fmt::Arguments<'_>);

    /// Its matrix engine: the same on every call. Without one, the cores' kernels do every GEMM.
    fn matrix_engine(&self) -> Option<&dyn MatrixEngine> {
        None
    }

    /// With one, the first core runs all tiles and counts them. Bare metal ignores it.
    #[doc(hidden)]
    fn work_counter(&self) -> Option<&WorkCounter> {
        None
    }

    /// Starts a DMA transfer for `core`, which has four outstanding at most.
    #[expect(deprecated, reason = "a port may override the released name")]
    fn start_dma(&self, core: usize, transfer: DmaTransfer<'_>) -> DmaTicket {
        self.start_copy(core, transfer)
    }

    /// Returns once a transfer has finished, and `core` can see what it wrote.
    #[expect(deprecated, reason = "a port may override the released name")]
    fn wait_dma(&self, core: usize, ticket: DmaTicket) {
        self.wait_copy(core, ticket);
    }

    /// Whether a transfer has ended, and how. After `Ready` the DMA engine has let go of both its
    /// ends. The firmware polls until then, and times out a transfer that hangs. The default blocks
    /// in [`wait_dma`](Self::wait_dma), which suits an engine that can neither fail nor hang.
    fn poll_dma(&self, core: usize, ticket: DmaTicket) -> Poll<Result<(), HardwareFault>> {
        self.wait_dma(core, ticket);
        Poll::Ready(Ok(()))
    }

    /// Abandons a transfer that is not yet `Ready`, and returns once the DMA engine has let go of
    /// both its ends. A board that implements [`poll_dma`](Self::poll_dma) implements this too.
    fn abort_dma(&self, core: usize, ticket: DmaTicket) {
        self.wait_dma(core, ticket);
    }

    /// The alignment that its DMA engine needs, if any: the same on every call.
    fn dma_alignment(&self) -> Option<&DmaAlignment> {
        None
    }

    /// The released name of [`start_dma`](Self::start_dma), whose default calls this.
    #[deprecated(note = "implement `start_dma`")]
    fn start_copy(&self, _core: usize, transfer: DmaTransfer<'_>) -> DmaTicket {
        transfer.copy_now();
        DmaTicket::default()
    }

    /// The released name of [`wait_dma`](Self::wait_dma), whose default calls this.
    #[deprecated(note = "implement `wait_dma`")]
    fn wait_copy(&self, _core: usize, _ticket: DmaTicket) {}

    /// Writes cached bytes back, so that the host sees them.
    fn clean(&self, _addresses: Range<usize>) {}

    /// Drops cached bytes, so that the cores see what the host wrote.
    fn invalidate(&self, _addresses: Range<usize>) {}

    /// Lets something else use the processor for a moment, where anything else can.
    fn relax(&self) {
        core::hint::spin_loop();
    }

    /// Sleeps while `word` holds `value`. It may return early.
    fn park(&self, _word: &AtomicU32, _value: u32) {
        self.relax();
    }

    /// Wakes every core that is parked on `word`.
    fn unpark(&self, _word: &AtomicU32) {}
}

/// How a wait for the host ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wake {
    /// The host may have rung.
    Rung,
    /// The board cannot hear the host, so the firmware polls.
    NoInterrupt,
    /// The host is gone for good.
    HungUp,
}

/// The first core's signals to and from the host.
pub trait HostLink {
    /// The interrupt line to the host. A rising edge rings.
    fn line(&mut self) -> &mut impl OutputPin;

    /// Paces the polling of a board without an interrupt.
    fn delay(&mut self) -> &mut impl DelayNs;

    /// Sleeps until the host rings. A ring since the last call ends it at once.
    fn sleep(&mut self) -> Wake {
        Wake::NoInterrupt
    }

    /// Serves an admin command that needs the hardware: measures the stacks, updates the flash, or
    /// injects a fault.
    #[expect(deprecated, reason = "a port may override the released name")]
    fn admin_command(&mut self, request: AdminCommand) -> Result<u32, Failure> {
        self.upkeep(request)
    }

    /// The released name of [`admin_command`](Self::admin_command), whose default calls this.
    #[deprecated(note = "implement `admin_command`")]
    fn upkeep(&mut self, _request: AdminCommand) -> Result<u32, Failure> {
        Err(Failure::Unsupported)
    }
}

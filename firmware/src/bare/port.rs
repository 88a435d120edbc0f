//! The board support trait: all that the bare-metal runtime asks of a board.

use core::ops::Range;
use core::task::Poll;

use embedded_hal::digital::OutputPin;
use embedded_storage::nor_flash::NorFlash;
use forebay_shared::device::{Control, HardwareFault, Layout};
use forebay_shared::flash::{FlashMap, Target};

use super::drivers::Cfi;
use crate::matrix_engine::MatrixEngine;
use crate::{DmaAlignment, DmaTicket, DmaTransfer, Memory, Wake};

/// A board's description, as xtask hands it to the firmware.
#[derive(Clone, Debug)]
pub struct Map {
    /// Its name, and where its firmware and control block lie.
    pub target: Target<'static>,
    /// The most cores that it has.
    pub cores: usize,
    /// The rate of [`Port::ticks`].
    pub ticks_per_second: u64,
    /// The most memory that it shares.
    pub shared_bytes: usize,
    /// Its tiers, unless the host sizes them.
    pub layout: Option<Layout>,
    /// Whether its cores reach HBM only through the DMA engine.
    pub staged: bool,
    /// Its flash slots, if it has a flash.
    pub flash: Option<FlashMap>,
}

impl Map {
    pub(super) fn shared(&self) -> *mut u8 {
        core::ptr::with_exposed_provenance_mut(self.target.shared_address as usize)
    }

    /// The control block.
    ///
    /// # Safety
    /// The map is that of the board that this runs on.
    pub unsafe fn control(&self) -> &'static Control {
        // SAFETY: a description's shared memory starts on a page, and is there for good.
        unsafe { Memory::control_at(self.shared()) }
    }
}

/// A bare-metal board. The defaults suit one coherent core that polls, with no flash.
///
/// # Safety
/// [`MAP`](Self::MAP) is true of the board, and nothing else on it uses the memory that it names.
pub unsafe trait Port: 'static {
    /// The constant of that name that xtask derives from the description.
    const MAP: Map;

    /// A counter that never goes back.
    fn ticks() -> u64;

    /// The interrupt line to the host. A rising edge rings.
    fn line() -> impl OutputPin;

    /// Sets up a core's devices. It runs on that core, before all else.
    fn init(_core: usize) {}

    /// Sleeps until the host rings. A ring since the last call ends it at once.
    fn wait_for_host() -> Wake {
        Wake::NoInterrupt
    }

    /// Lets a core other than the first run the start-up code.
    fn start_core(core: usize) {
        panic!("the description has several cores, and the port cannot start core {core}");
    }

    /// Sleeps until [`wake_core`](Self::wake_core). A wake since the last call ends it at once.
    fn sleep_core() {
        core::hint::spin_loop();
    }

    /// Ends the sleep of a core other than the first.
    fn wake_core(_core: usize) {}

    /// The flash, so that the host can update the firmware.
    fn flash() -> Option<impl NorFlash> {
        None::<Cfi<0>>
    }

    /// As [`Board::matrix_engine`](crate::Board::matrix_engine).
    fn matrix_engine() -> Option<&'static dyn MatrixEngine> {
        None
    }

    /// As [`Board::start_dma`](crate::Board::start_dma).
    #[expect(deprecated, reason = "a port may override the released name")]
    fn start_dma(core: usize, transfer: DmaTransfer<'_>) -> DmaTicket {
        Self::start_copy(core, transfer)
    }

    /// As [`Board::wait_dma`](crate::Board::wait_dma).
    #[expect(deprecated, reason = "a port may override the released name")]
    fn wait_dma(core: usize, ticket: DmaTicket) {
        Self::wait_copy(core, ticket);
    }

    /// As [`Board::poll_dma`](crate::Board::poll_dma).
    fn poll_dma(core: usize, ticket: DmaTicket) -> Poll<Result<(), HardwareFault>> {
        Self::wait_dma(core, ticket);
        Poll::Ready(Ok(()))
    }

    /// As [`Board::abort_dma`](crate::Board::abort_dma).
    fn abort_dma(core: usize, ticket: DmaTicket) {
        Self::wait_dma(core, ticket);
    }

    /// As [`Board::dma_alignment`](crate::Board::dma_alignment).
    fn dma_alignment() -> Option<&'static DmaAlignment> {
        None
    }

    /// The released name of [`start_dma`](Self::start_dma), whose default calls this.
    #[deprecated(note = "implement `start_dma`")]
    fn start_copy(_core: usize, transfer: DmaTransfer<'_>) -> DmaTicket {
        transfer.copy_now();
        DmaTicket::default()
    }

    /// The released name of [`wait_dma`](Self::wait_dma), whose default calls this.
    #[deprecated(note = "implement `wait_dma`")]
    fn wait_copy(_core: usize, _ticket: DmaTicket) {}

    /// As [`Board::clean`](crate::Board::clean).
    fn clean(_addresses: Range<usize>) {}

    /// As [`Board::invalidate`](crate::Board::invalidate).
    fn invalidate(_addresses: Range<usize>) {}
}

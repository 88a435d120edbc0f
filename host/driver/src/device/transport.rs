//! The transport: all that the driver asks of the way to a board.

use std::time::Duration;

use forebay_os::Span;
use forebay_os::doorbell::Doorbell;
use forebay_shared::device::{Layout, Region};

use super::memory::DeviceMemory;

/// How long a board may go without a heartbeat, unless its transport says otherwise.
pub(super) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// What is said of a board that is gone, when nothing tells why.
pub(super) const GONE: &str = "it was reset, or has left the bus";

/// The way to one board that runs the Forebay firmware: shared memory and a doorbell.
///
/// Implement it for a new bus or simulator, and pass it to [`Device::open`](super::Device::open).
/// The driver checks all that it reads through it, and every wait has a timeout. Dropping a transport
/// should stop a board that it started.
pub trait Transport: Send {
    /// The board's memory, from its control block on: mapped, coherent with the board, the same on
    /// every call, and at least as long as a [`Control`](forebay_shared::device::Control).
    fn memory(&self) -> &Span;

    /// The host's end of a [`Doorbell::pair`].
    ///
    /// The driver rings it when the board has work, and sleeps on it. The transport rings the other
    /// end for each interrupt of the board, and hangs that end up when the board is gone. A ring that
    /// is lost delays the driver by 100 ms.
    fn doorbell(&self) -> &Doorbell;

    /// The tables and banks of the `layout` that the board has announced, or `None` if it does not
    /// fit the board's memory. The board wrote it, so check it.
    ///
    /// By default all of them lie in [`memory`](Self::memory), and the kernel reads weights straight
    /// into the banks. Give a bank that is behind a BAR or a DMA engine as a [`Span::unmapped`].
    fn regions(&self, layout: &Layout) -> Option<DeviceMemory> {
        let part = |region: Region| self.memory().part(region.offset, region.bytes);
        let fits = layout.fits(self.memory().len());
        fits.then(|| DeviceMemory::new(part(layout.tables), layout.banks.map(part)))
    }

    /// How long the board may go without a heartbeat, unless it states that it needs longer.
    /// [`Duration::MAX`] turns the watchdog off.
    fn timeout(&self) -> Duration {
        DEFAULT_TIMEOUT
    }

    /// Why the board is gone, once its doorbell has closed. It ends an error message.
    fn exit_reason(&mut self) -> String {
        GONE.to_owned()
    }

    /// What the board takes of the host's RAM, beside its memory and this process.
    fn private_bytes(&self) -> u64 {
        0
    }
}

//! The seam between the driver and a kind of board.

use std::time::Duration;

use forebay_os::Span;
use forebay_os::doorbell::Doorbell;
use forebay_shared::device::{Layout, Region};

use super::DeviceMemory;

/// The way to one running board. Dropping it stops a board that it started.
pub(super) trait Transport: Send {
    /// The board's memory, from its control block on.
    fn memory(&self) -> &Span;

    /// The parts of its memory, unless `layout` does not fit it.
    fn regions(&self, layout: &Layout) -> Option<DeviceMemory> {
        let part = |region: Region| self.memory().part(region.offset, region.bytes);
        (layout.fits(self.memory().len()))
            .then(|| DeviceMemory { tables: part(layout.tables), banks: layout.banks.map(part) })
    }

    fn doorbell(&self) -> &Doorbell;

    /// How long the board may go without a heartbeat.
    fn timeout(&self) -> Duration;

    /// Why the board is gone, once its doorbell has closed.
    fn exit_reason(&mut self) -> String;

    /// What the board takes of the host's RAM, beside its memory and this process.
    fn private_bytes(&self) -> u64;
}

//! A bank of an attached board. The host copies to the part that the BAR maps, and the board's DMA
//! moves the rest through a bounce buffer.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{io, thread};

use forebay_os::{Span, UnmappedMemory, Watchdog};
use forebay_shared::device::BounceDescriptor;

use crate::device::transport::DEFAULT_TIMEOUT;

const PAUSE: Duration = Duration::from_micros(20);

#[derive(Debug)]
pub(super) struct BarBank {
    /// The start of the bank, as far as the BAR reaches.
    pub mapped: Span,
    pub bounce: Option<Mutex<BounceBuffer>>,
}

/// The spare end of the tables, through which the bytes beyond the BAR pass.
#[derive(Debug)]
pub(super) struct BounceBuffer {
    /// The board's BAR, from its control block on.
    pub bar: Span,
    pub bytes: Span,
    pub table_offset: u64,
    pub has_failed: bool,
}

impl BarBank {
    /// The mapped part of a range of the bank.
    fn mapped_part(&self, offset: u64, bytes: usize) -> Span {
        let rest = self.mapped.rest(offset.min(self.mapped.len()));
        rest.part(0, rest.len().min(bytes as u64))
    }

    /// Has `transfer` move each piece of `range`, which is a part of a copy that starts at `offset`.
    fn bounce(
        &self,
        offset: u64,
        range: std::ops::Range<usize>,
        mut transfer: impl FnMut(&mut BounceBuffer, u64, std::ops::Range<usize>) -> io::Result<()>,
    ) -> io::Result<()> {
        let Some(buffer) = self.bounce.as_ref().filter(|_| !range.is_empty()) else {
            return Ok(());
        };
        let mut buffer = buffer.lock().unwrap_or_else(PoisonError::into_inner);
        let max = buffer.bytes.len() as usize;
        (range.clone().step_by(max)).try_for_each(|at| {
            transfer(&mut buffer, offset + at as u64, at..range.end.min(at + max))
        })
    }
}

impl UnmappedMemory for BarBank {
    fn read(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        let mapped = self.mapped_part(offset, out.len());
        mapped.read_aligned(&mut out[..mapped.len() as usize]);
        self.bounce(offset, mapped.len() as usize..out.len(), |buffer, offset, piece| {
            buffer.transfer(offset, piece.len(), false)?;
            buffer.bytes.part(0, piece.len() as u64).read_aligned(&mut out[piece]);
            Ok(())
        })
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mapped = self.mapped_part(offset, bytes.len());
        mapped.write_aligned(&bytes[..mapped.len() as usize]);
        self.bounce(offset, mapped.len() as usize..bytes.len(), |buffer, offset, piece| {
            buffer.bytes.part(0, piece.len() as u64).write_aligned(&bytes[piece.clone()]);
            buffer.transfer(offset, piece.len(), true)
        })
    }
}

impl BounceBuffer {
    /// Posts a descriptor, and waits until the board has copied to HBM (`is_inbound`) or from it.
    fn transfer(&mut self, hbm_offset: u64, bytes: usize, is_inbound: bool) -> io::Result<()> {
        let control = self.bar.control();
        if !self.has_failed {
            let descriptor = BounceDescriptor {
                hbm_offset,
                table_offset: self.table_offset,
                bytes: bytes as u32,
                is_inbound: is_inbound.into(),
            };
            let number = control.bounce.post(&descriptor);
            let mut watchdog = Watchdog::new(DEFAULT_TIMEOUT.max(control.stated_timeout()));
            let is_up = || control.descriptor().is_some() && control.crash().is_none();
            while control.bounce.outcome(number).is_none()
                && is_up()
                && !watchdog.has_expired(control.heartbeat())
            {
                thread::sleep(PAUSE);
            }
            if control.bounce.outcome(number) == Some(true) {
                return Ok(());
            }
            // The board drops its step, so it never reports one that lacked these bytes.
            control.open_session(control.session().wrapping_add(1));
            self.has_failed = true;
        }
        Err(io::Error::other("the board did not copy to or from the HBM beyond its BAR"))
    }
}

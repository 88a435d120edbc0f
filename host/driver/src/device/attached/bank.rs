//! A bank of an attached board: the part inside the window is copied to, and the rest is ferried.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{io, thread};

use forebay_os::{Span, UnmappedMemory, Watchdog};
use forebay_shared::device::BounceDescriptor;

use crate::device::transport::DEFAULT_TIMEOUT;

const PAUSE: Duration = Duration::from_micros(20);

#[derive(Debug)]
pub(super) struct BarBank {
    /// The start of the bank, as far as the window reaches.
    pub mapped: Span,
    pub bounce: Option<Mutex<BounceBuffer>>,
}

/// The spare end of the tables, through which the ferry's bytes pass.
#[derive(Debug)]
pub(super) struct BounceBuffer {
    /// The board's window, from its control block on.
    pub bar: Span,
    pub bytes: Span,
    pub table_offset: u64,
    pub has_failed: bool,
}

impl BarBank {
    /// The mapped part of a run of the bank.
    fn near(&self, offset: u64, bytes: usize) -> Span {
        let rest = self.mapped.rest(offset.min(self.mapped.len()));
        rest.part(0, rest.len().min(bytes as u64))
    }

    /// Has `trip` move each piece of a run that starts at `offset`, given its place in the run.
    fn bounce(
        &self,
        offset: u64,
        run: std::ops::Range<usize>,
        mut trip: impl FnMut(&mut BounceBuffer, u64, std::ops::Range<usize>) -> io::Result<()>,
    ) -> io::Result<()> {
        let Some(buffer) = self.bounce.as_ref().filter(|_| !run.is_empty()) else { return Ok(()) };
        let mut buffer = buffer.lock().unwrap_or_else(PoisonError::into_inner);
        let max = buffer.bytes.len() as usize;
        (run.clone().step_by(max))
            .try_for_each(|at| trip(&mut buffer, offset + at as u64, at..run.end.min(at + max)))
    }
}

impl UnmappedMemory for BarBank {
    fn read(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        let near = self.near(offset, out.len());
        near.read_aligned(&mut out[..near.len() as usize]);
        self.bounce(offset, near.len() as usize..out.len(), |buffer, offset, piece| {
            buffer.run(offset, piece.len(), false)?;
            buffer.bytes.part(0, piece.len() as u64).read_aligned(&mut out[piece]);
            Ok(())
        })
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let near = self.near(offset, bytes.len());
        near.write_aligned(&bytes[..near.len() as usize]);
        self.bounce(offset, near.len() as usize..bytes.len(), |buffer, offset, piece| {
            buffer.bytes.part(0, piece.len() as u64).write_aligned(&bytes[piece.clone()]);
            buffer.run(offset, piece.len(), true)
        })
    }
}

impl BounceBuffer {
    fn run(&mut self, hbm_offset: u64, bytes: usize, is_inbound: bool) -> io::Result<()> {
        let (control, table_offset) = (self.bar.control(), self.table_offset);
        if !self.has_failed {
            let descriptor = BounceDescriptor {
                hbm_offset,
                table_offset,
                bytes: bytes as u32,
                is_inbound: is_inbound.into(),
            };
            let (number, mut watchdog) =
                (control.bounce.post(&descriptor), Watchdog::new(DEFAULT_TIMEOUT));
            let is_up = || control.descriptor().is_some() && control.crash().is_none();
            while control.bounce.outcome(number).is_none() && is_up() && !watchdog.has_expired(0) {
                thread::sleep(PAUSE);
            }
            if control.bounce.outcome(number) == Some(true) {
                return Ok(());
            }
            // The board drops its step, so it never reports one that lacked these bytes.
            control.open_session(control.session().wrapping_add(1));
            self.has_failed = true;
        }
        Err(io::Error::other("the board did not copy to or from the HBM beyond its window"))
    }
}

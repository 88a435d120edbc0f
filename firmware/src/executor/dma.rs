//! Starts DMA transfers and waits for them, and times out any hardware that hangs.

use core::marker::PhantomData;
use core::task::Poll;

use forebay_shared::device::{Control, HardwareFault};

use crate::board::{Board, DmaTicket};
use crate::memory::DmaTransfer;

const TIMEOUT_SECONDS: u64 = 10;

/// Polls until the hardware is done, or has been busy for `seconds`, or on a slow board for its own
/// timeout. Any core that waits here beats the heartbeat, since the first may be waiting for it.
pub(super) fn poll_until_done(
    board: &dyn Board,
    control: &Control,
    seconds: u64,
    mut poll: impl FnMut() -> Poll<Result<(), HardwareFault>>,
) -> Poll<Result<(), HardwareFault>> {
    let mut deadline = None;
    let mut is_late = false;
    loop {
        // The clock was read before this poll, so a core that was descheduled takes one more look.
        let state = poll();
        if state.is_ready() || is_late {
            return state;
        }
        let now = board.ticks();
        let deadline = deadline.get_or_insert_with(|| {
            let seconds = seconds.max(board.timeout_seconds().into());
            now.saturating_add(seconds.saturating_mul(board.info().ticks_per_second))
        });
        is_late = now > *deadline;
        control.beat(now as u32);
        board.relax();
    }
}

/// Which end of a transfer only the DMA engine may reach.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    FromBank,
    ToBank,
}

/// One core's use of the DMA engine.
#[derive(Clone, Copy)]
pub(super) struct Dma<'a> {
    pub board: &'a dyn Board,
    pub control: &'a Control,
    pub core: usize,
}

impl<'a> Dma<'a> {
    /// Does a transfer, and waits for it.
    pub fn run(self, transfer: DmaTransfer<'_>, direction: Direction) -> Result<(), HardwareFault> {
        self.start(transfer, direction)?.wait()
    }

    /// Starts a transfer. One that the engine cannot take as it is has ended when this returns.
    pub fn start<'t>(
        self,
        transfer: DmaTransfer<'t>,
        direction: Direction,
    ) -> Result<InFlight<'t>, HardwareFault>
    where
        'a: 't,
    {
        let writes_bank = direction == Direction::ToBank;
        match self.board.dma_alignment() {
            Some(alignment) if !alignment.allows(&transfer, writes_bank) => {
                alignment.realign(transfer, writes_bank, &|it| self.start_aligned(it).wait())?;
                Ok(InFlight { dma: self, ticket: None, borrowed: PhantomData })
            }
            _ => Ok(self.start_aligned(transfer)),
        }
    }

    fn start_aligned<'t>(self, transfer: DmaTransfer<'t>) -> InFlight<'t>
    where
        'a: 't,
    {
        let ticket = Some(self.board.start_dma(self.core, transfer));
        InFlight { dma: self, ticket, borrowed: PhantomData }
    }
}

/// A transfer, which keeps both its ends borrowed. Dropping it aborts the transfer, so it must not
/// be leaked.
pub(super) struct InFlight<'t> {
    dma: Dma<'t>,
    ticket: Option<DmaTicket>,
    borrowed: PhantomData<DmaTransfer<'t>>,
}

impl InFlight<'_> {
    pub fn wait(mut self) -> Result<(), HardwareFault> {
        self.wait_unless(&mut || false)
    }

    /// Waits until the transfer ends, or `is_needed_elsewhere`.
    pub fn wait_unless(
        &mut self,
        is_needed_elsewhere: &mut dyn FnMut() -> bool,
    ) -> Result<(), HardwareFault> {
        let Dma { board, control, core } = self.dma;
        let Some(ticket) = self.ticket else { return Ok(()) };
        let poll = || match board.poll_dma(core, ticket) {
            Poll::Pending if is_needed_elsewhere() => Poll::Ready(Ok(())),
            Poll::Pending => Poll::Pending,
            ended => {
                self.ticket = None;
                ended
            }
        };
        match poll_until_done(board, control, TIMEOUT_SECONDS, poll) {
            Poll::Ready(outcome) => outcome,
            Poll::Pending => Err(HardwareFault::Timeout),
        }
    }

    pub fn has_ended(&self) -> bool {
        self.ticket.is_none()
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            self.dma.board.abort_dma(self.dma.core, ticket);
        }
    }
}

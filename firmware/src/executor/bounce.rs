//! Bounce-buffer transfers: DMA between the tables and the HBM that lies beyond the host's BAR.

use forebay_shared::device::{BounceChannel, BounceDescriptor};
use forebay_shared::program::Bank;

use super::dma::{Direction, Dma};
use crate::board::Board;
use crate::memory::DmaTransfer;

/// Runs the host's descriptor, and says whether one was posted. The first core calls this between
/// tiles and while it waits.
#[inline]
pub(super) fn serve(board: &dyn Board, bounce: &BounceChannel) -> bool {
    bounce.serve(|descriptor| run(board, descriptor).is_some())
}

#[cold]
fn run(board: &dyn Board, descriptor: BounceDescriptor) -> Option<()> {
    let memory = board.memory();
    let bytes_from = |offset: u64| Some(offset..offset.checked_add(descriptor.bytes.into())?);
    let hbm = memory.span(Bank::HBM, bytes_from(descriptor.hbm_offset)?)?;
    let tables = memory.table_span(0..memory.tables().len() as u64)?;
    let bounce_buffer = tables.checked(bytes_from(descriptor.table_offset)?)?;
    let is_inbound = descriptor.is_inbound != 0;
    let [from, to] = if is_inbound { [bounce_buffer, hbm] } else { [hbm, bounce_buffer] };
    // SAFETY: the tables and HBM are apart. This is the host's own access, made on its behalf, and
    // `Memory::new` binds the host to bytes that no core is using.
    let transfer = unsafe { DmaTransfer::between(from, to) };
    let direction = if is_inbound { Direction::ToBank } else { Direction::FromBank };
    if let Err(fault) = (Dma { board, control: memory.control(), core: 0 }).run(transfer, direction)
    {
        board.log(format_args!("the DMA engine failed in a bounce-buffer transfer: {fault}"));
        return None;
    }
    if is_inbound {
        board.clean(hbm.addresses());
    }
    Some(())
}

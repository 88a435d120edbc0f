//! Carries bytes between the tables and the HBM that lies beyond the host's window.

use forebay_shared::device::{BounceChannel, BounceDescriptor};
use forebay_shared::program::Bank;

use crate::board::Board;

/// Runs the host's errand, and says whether it had one. The first core calls this between tiles
/// and while it waits.
#[inline]
pub(super) fn serve(board: &dyn Board, bounce: &BounceChannel) -> bool {
    bounce.serve(|descriptor| run(board, descriptor).is_some())
}

#[cold]
fn run(board: &dyn Board, descriptor: BounceDescriptor) -> Option<()> {
    let (memory, bytes) = (board.memory(), u64::from(descriptor.bytes));
    let hbm =
        memory.area(Bank::HBM, descriptor.hbm_offset..descriptor.hbm_offset.checked_add(bytes)?)?;
    let tables = memory.table_area(0..memory.tables().len() as u64)?;
    tables.checked(descriptor.table_offset..descriptor.table_offset.checked_add(bytes)?)?.edit(
        |dock| {
            let is_inbound = descriptor.is_inbound != 0;
            let transfer = if is_inbound { hbm.transfer_from(dock) } else { hbm.transfer_to(dock) };
            board.wait_dma(0, board.start_dma(0, transfer));
            if is_inbound {
                board.clean(hbm.addresses());
            }
        },
    );
    Some(())
}

//! Carries bytes between the tables and the HBM that lies beyond the host's window.

use forebay_shared::device::{Errand, Ferry};
use forebay_shared::program::Bank;

use crate::board::Board;

/// Runs the host's errand, and says whether it had one. The first core calls this between tiles
/// and while it waits.
#[inline]
pub(super) fn serve(board: &dyn Board, ferry: &Ferry) -> bool {
    ferry.serve(|errand| run(board, errand).is_some())
}

#[cold]
fn run(board: &dyn Board, errand: Errand) -> Option<()> {
    let (memory, bytes) = (board.memory(), u64::from(errand.bytes));
    let hbm = memory.area(Bank::HBM, errand.hbm_offset..errand.hbm_offset.checked_add(bytes)?)?;
    let tables = memory.table_area(0..memory.tables().len() as u64)?;
    tables.checked(errand.table_offset..errand.table_offset.checked_add(bytes)?)?.edit(|dock| {
        let is_inbound = errand.is_inbound != 0;
        let transfer = if is_inbound { hbm.transfer_from(dock) } else { hbm.transfer_to(dock) };
        board.wait_copy(0, board.start_copy(0, transfer));
        if is_inbound {
            board.clean(hbm.addresses());
        }
    });
    Some(())
}

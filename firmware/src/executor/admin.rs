//! Serves the requests for upkeep that any board can, and hands the others to the board.

use forebay_shared::device::{AdminCommand, Event, Failure, KernelTest};
use forebay_shared::program::Bank;

use super::mailbox::Mailbox;
use crate::board::Board;
use crate::selftest::{self, OperandLayout};

pub(super) fn serve(
    board: &dyn Board,
    mailbox: &mut Mailbox<'_>,
    request: AdminCommand,
) -> Result<Event, Failure> {
    match request {
        AdminCommand::Echo(number) => Ok(Event::Done(number)),
        AdminCommand::Exercise(test) => run(board, test).map(Event::Done),
        _ => mailbox.admin_command(request),
    }
}

/// Returns the ticks that it took. It overwrites the cores' scratch and the buffers in SRAM.
fn run(board: &dyn Board, test: KernelTest) -> Result<u32, Failure> {
    let (memory, kernels) = (board.memory(), board.info().kernels);
    let layout = OperandLayout::of(test).ok_or(Failure::BadCommand)?;
    let sram = memory.area(Bank::SRAM, 0..memory.layout().banks[Bank::SRAM.index()].bytes);
    let sram = sram.ok_or(Failure::BadCommand)?;
    board.invalidate(sram.addresses());
    let start = board.ticks();
    let outcome = sram.edit(|sram| selftest::run(kernels, test, &layout, sram));
    let ticks = board.ticks() - start;
    board.clean(sram.addresses());
    Ok(outcome.map(|()| ticks as u32)?)
}

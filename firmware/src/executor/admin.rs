//! Admin commands: answers those that any board can, and hands the others to the port.

use forebay_shared::device::{AdminCommand, Event, Failure, KernelTest};
use forebay_shared::program::Bank;

use super::engine;
use super::mailbox::Mailbox;
use crate::board::Board;
use crate::kernels::Shape;
use crate::selftest::{self, OperandLayout};

/// # Safety
/// No step is running: a kernel test takes all of SRAM.
pub(super) unsafe fn serve(
    board: &dyn Board,
    mailbox: &mut Mailbox<'_>,
    request: AdminCommand,
) -> Result<Event, Failure> {
    match request {
        AdminCommand::Echo(number) => Ok(Event::Done(number)),
        AdminCommand::Exercise(test) if !selftest::is_in_image(test) => Err(Failure::Unsupported),
        // SAFETY: the caller vouches that no step is running.
        AdminCommand::Exercise(test) => unsafe { test_kernels(board, test) }.map(Event::Done),
        _ => mailbox.admin_command(request),
    }
}

/// Returns the ticks that it took. It overwrites the cores' scratch and the buffers in SRAM.
///
/// # Safety
/// No step is running.
unsafe fn test_kernels(board: &dyn Board, test: KernelTest) -> Result<u32, Failure> {
    let memory = board.memory();
    let kernels = board.info().kernels;
    let layout = OperandLayout::of(test).ok_or(Failure::BadCommand)?;
    let sram = memory.span(Bank::SRAM, 0..memory.layout().banks[Bank::SRAM.index()].bytes);
    let sram = sram.ok_or(Failure::BadCommand)?;
    board.invalidate(sram.addresses());
    // SAFETY: only a step holds areas, and the host waits for the answer.
    let bytes = unsafe { sram.assume_exclusive() };
    let start = board.ticks();
    let outcome = match test {
        KernelTest::Gemm { layout: order, shape, on_engine: true, pinned, .. } => {
            let [m, n, k] = shape.map(usize::from);
            engine::selftest(board, order, Shape { m, n, k }, pinned, &layout, bytes)
        }
        _ => selftest::run(kernels, test, &layout, bytes.into_slice()).map_err(Failure::from),
    };
    let ticks = board.ticks() - start;
    board.clean(sram.addresses());
    outcome.map(|()| ticks.try_into().unwrap_or(u32::MAX))
}

//! The first core's doorbell to the host, and the admin commands that need the hardware.

use core::hint::black_box;
use core::marker::PhantomData;

use embedded_hal::delay::DelayNs;
use embedded_hal::digital::OutputPin;
use embedded_storage::nor_flash::NorFlash;
use forebay_shared::device::{AdminCommand, Failure, ImagePage, InjectedFault, Table};
use forebay_shared::flash::{FlashError, FlashSlots, PAGE};

use super::{Port, arch, stacks};
use crate::{Board, HostLink, Wake};

struct Link<'a, P, L, F> {
    board: &'a dyn Board,
    line: L,
    slots: Option<FlashSlots<'static, F>>,
    port: PhantomData<P>,
}

pub(super) fn link<P: Port>(board: &dyn Board) -> impl HostLink {
    let slots =
        P::flash().zip(P::MAP.flash).map(|(flash, map)| FlashSlots::new(flash, map, P::MAP.target));
    Link { board, line: P::line(), slots, port: PhantomData::<P> }
}

impl<P: Port, L: OutputPin, F: NorFlash> HostLink for Link<'_, P, L, F> {
    fn line(&mut self) -> &mut impl OutputPin {
        &mut self.line
    }

    fn delay(&mut self) -> &mut impl DelayNs {
        self
    }

    fn sleep(&mut self) -> Wake {
        P::wait_for_host()
    }

    fn admin_command(&mut self, request: AdminCommand) -> Result<u32, Failure> {
        let board = self.board;
        // The constant leaves the code for updates out of an image that has no flash slots.
        let slots =
            self.slots.as_mut().filter(|_| P::MAP.flash.is_some()).ok_or(Failure::Unsupported);
        let page = |table: Table<ImagePage>, index| {
            let page = table.get(board.memory().tables(), index).ok_or(FlashError::OutOfTurn);
            page.map(bytemuck::cast::<ImagePage, [u8; PAGE]>)
        };
        let updated = match request {
            AdminCommand::MeasureStack => {
                return Ok((0..board.info().cores).map(stacks::used).max().unwrap_or(0) as u32);
            }
            AdminCommand::Echo(_) | AdminCommand::Exercise(_) => return Err(Failure::Unsupported),
            AdminCommand::Provoke(InjectedFault::StackOverflow) if !stacks::have_guards() => {
                return Err(Failure::NoStackGuard);
            }
            AdminCommand::Provoke(fault) => return Err(inject(fault)),
            AdminCommand::BeginImage(table) => {
                slots?.begin(&page(table, 0).map_err(Failure::Flash)?)
            }
            AdminCommand::AppendImage(table) => {
                let slots = slots?;
                (0..table.capacity()).try_for_each(|index| slots.append(&page(table, index)?))
            }
            AdminCommand::SealImage => slots?.seal(),
            AdminCommand::ConfirmImage(checksum) => slots?.confirm(checksum),
        };
        updated.map(|()| 0).map_err(Failure::Flash)
    }
}

impl<P: Port, L, F> DelayNs for Link<'_, P, L, F> {
    fn delay_ns(&mut self, nanoseconds: u32) {
        let ticks = P::MAP.ticks_per_second.saturating_mul(nanoseconds.into()) / 1_000_000_000;
        let start = P::ticks();
        while P::ticks() - start <= ticks {
            core::hint::spin_loop();
        }
    }
}

/// Returns only if the core has nothing that would catch the fault.
fn inject(fault: InjectedFault) -> Failure {
    fn recurse(above: &[usize; 64]) -> usize {
        if black_box(true) { black_box(recurse(black_box(&[above[0]; 64]))) } else { 0 }
    }
    match fault {
        InjectedFault::Panic => {}
        InjectedFault::Trap => arch::illegal_instruction(),
        InjectedFault::StackOverflow => _ = recurse(&[0; 64]),
        #[cfg(target_arch = "aarch64")]
        _ => arch::violate_map(fault),
        #[cfg(not(target_arch = "aarch64"))]
        _ => return Failure::Unsupported,
    }
    panic!("the host asked for it");
}

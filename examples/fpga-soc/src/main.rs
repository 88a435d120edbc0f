//! Forebay on the SoC of `rtl/soc.v`: one RV32IM core, a DMA engine and a matrix unit.

#![no_std]
#![no_main]

mod float_unit;
mod matrix_unit;
mod queue;

use core::arch::asm;
use core::convert::Infallible;
use core::ptr::with_exposed_provenance_mut;
use core::task::Poll;

use embedded_hal::digital::{ErrorType, OutputPin};
use forebay_firmware::bare::{Map, Port};
use forebay_firmware::matrix_engine::{HardwareFault, MatrixEngine};
use forebay_firmware::{DmaTicket, DmaTransfer, Wake};

use self::matrix_unit::MatrixUnit;
use self::queue::CommandQueue;

include!(env!("FOREBAY_BOARD"));

// SAFETY: the description gives the address.
static TRANSFERS: CommandQueue = unsafe { CommandQueue::new(DMA) };
// SAFETY: as above.
static ENGINE: MatrixUnit = MatrixUnit(unsafe { CommandQueue::new(MATRIX_UNIT) });

const _: () =
    assert!(MAP.layout.unwrap().banks[1].offset == 0x8_0000, "HBM starts where SRAM ends");

struct Soc;

// SAFETY: `MAP` comes from the description, as the linker script does.
unsafe impl Port for Soc {
    const MAP: Map = MAP;

    fn init(_core: usize) {
        float_unit::enable();
    }

    fn ticks() -> u64 {
        loop {
            let [high, low, again]: [u32; 3];
            // SAFETY: machine mode may read these registers.
            unsafe {
                asm!(
                    "csrr {}, mcycleh", "csrr {}, mcycle", "csrr {}, mcycleh",
                    out(reg) high, out(reg) low, out(reg) again, options(nomem, nostack),
                );
            }
            if high == again {
                return u64::from(high) << 32 | u64::from(low);
            }
        }
    }

    fn line() -> impl OutputPin {
        Doorbell
    }

    fn wait_for_host() -> Wake {
        // SAFETY: the description gives the address. The read stalls until the host has rung.
        unsafe { with_exposed_provenance_mut::<u32>(DOORBELL).read_volatile() };
        Wake::Rung
    }

    fn start_dma(_core: usize, transfer: DmaTransfer<'_>) -> DmaTicket {
        let (from, from_stride) = transfer.source();
        let (to, to_stride) = transfer.destination();
        let (rows, row_bytes) = transfer.shape();
        let [from, to] = [from.expose_provenance(), to.expose_provenance()];
        // SAFETY: the firmware has at most four transfers in flight, and lends both their ends.
        DmaTicket(unsafe { TRANSFERS.push([from, from_stride, to, to_stride, rows, row_bytes]) })
    }

    fn poll_dma(_core: usize, ticket: DmaTicket) -> Poll<Result<(), HardwareFault>> {
        TRANSFERS.poll(ticket.0).map(Ok)
    }

    // The engine cannot be stopped, and always finishes.
    fn abort_dma(_core: usize, ticket: DmaTicket) {
        while TRANSFERS.poll(ticket.0).is_pending() {}
    }

    fn matrix_engine() -> Option<&'static dyn MatrixEngine> {
        Some(&ENGINE)
    }
}

struct Doorbell;

impl ErrorType for Doorbell {
    type Error = Infallible;
}

impl OutputPin for Doorbell {
    fn set_high(&mut self) -> Result<(), Infallible> {
        // SAFETY: the description gives the address.
        unsafe { with_exposed_provenance_mut::<u32>(DOORBELL).write_volatile(1) };
        Ok(())
    }

    fn set_low(&mut self) -> Result<(), Infallible> {
        Ok(())
    }
}

forebay_firmware::entry!(Soc);

//! QEMU's Arm `virt` machine. Its UART is the doorbell, in both directions.

#![no_std]
#![no_main]

use embedded_hal::digital::OutputPin;
use embedded_storage::nor_flash::NorFlash;
use forebay_firmware::Wake;
use forebay_firmware::bare::drivers::{Cfi, Gic, Pl011, Sme};
use forebay_firmware::bare::{Map, Port, arch};
use forebay_firmware::matrix_engine::MatrixEngine;

include!(env!("FOREBAY_BOARD"));

// SAFETY: the description gives the addresses.
const GIC: Gic = unsafe { Gic::new(GIC_DISTRIBUTOR, GIC_CPU) };
// SAFETY: as above.
const DOORBELL: Pl011 = unsafe { Pl011::new(UART) };

struct Virt;

// SAFETY: `MAP` comes from the description, as the linker script does.
unsafe impl Port for Virt {
    const MAP: Map = MAP;

    fn init(core: usize) {
        Sme::enable();
        GIC.join();
        if core == 0 {
            DOORBELL.listen();
            GIC.enable(UART_INTERRUPT);
        }
    }

    fn ticks() -> u64 {
        arch::counter()
    }

    fn line() -> impl OutputPin {
        DOORBELL
    }

    fn wait_for_host() -> Wake {
        arch::wait_for_interrupt();
        GIC.serve(|| DOORBELL.drain());
        Wake::Rung
    }

    fn start_core(core: usize) {
        arch::power_on(core);
    }

    fn wake_core(core: usize) {
        GIC.interrupt(core);
    }

    fn sleep_core() {
        arch::wait_for_interrupt();
        GIC.serve(|| ());
    }

    fn matrix_engine() -> Option<&'static dyn MatrixEngine> {
        Sme::engine()
    }

    fn flash() -> Option<impl NorFlash> {
        // SAFETY: the description gives the address, and the firmware runs from RAM.
        Some(unsafe { Cfi::<FLASH_SECTOR_BYTES>::new(FLASH, FLASH_BYTES) })
    }
}

forebay_firmware::entry!(Virt);

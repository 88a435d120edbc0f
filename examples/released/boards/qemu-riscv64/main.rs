//! QEMU's RISC-V `virt` machine. Its UART is the doorbell, in both directions.

#![no_std]
#![no_main]

use embedded_hal::digital::OutputPin;
use embedded_storage::nor_flash::NorFlash;
use forebay_firmware::Wake;
use forebay_firmware::bare::drivers::{Cfi, Clint, Ns16550, Plic};
use forebay_firmware::bare::{Map, Port, arch};

include!(env!("FOREBAY_BOARD"));

// SAFETY: the description gives the addresses.
const DEVICES: (Clint, Plic, Ns16550) =
    unsafe { (Clint::new(CLINT), Plic::new(PLIC), Ns16550::new(UART)) };

struct Virt;

// SAFETY: `MAP` comes from the description, as the linker script does.
unsafe impl Port for Virt {
    const MAP: Map = MAP;

    fn init(core: usize) {
        let (_, plic, uart) = DEVICES;
        if core == 0 {
            uart.listen();
            plic.enable(UART_INTERRUPT);
        }
    }

    fn ticks() -> u64 {
        DEVICES.0.time()
    }

    fn line() -> impl OutputPin {
        DEVICES.2
    }

    fn wait_for_host() -> Wake {
        let (_, plic, uart) = DEVICES;
        arch::wait_for_interrupt();
        plic.serve(|| uart.drain());
        Wake::Rung
    }

    fn start_core(core: usize) {
        Self::wake_core(core);
    }

    fn wake_core(core: usize) {
        DEVICES.0.interrupt(core, true);
    }

    fn sleep_core() {
        arch::wait_for_interrupt();
        DEVICES.0.interrupt(arch::core(), false);
    }

    fn flash() -> Option<impl NorFlash> {
        // SAFETY: the description gives the address, and the firmware runs from RAM.
        Some(unsafe { Cfi::<FLASH_SECTOR_BYTES>::new(FLASH, FLASH_BYTES) })
    }
}

forebay_firmware::entry!(Virt);

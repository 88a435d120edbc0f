//! The bootloader of the boards that have a CFI flash.

#![no_std]
#![no_main]

use forebay_firmware::bare::{self, drivers::Cfi};

include!(env!("FOREBAY_BOARD"));

#[cfg(any(target_arch = "riscv32", target_arch = "riscv64"))]
fn gather_cores() {
    // SAFETY: the description gives the address.
    bare::boot::gather_harts(unsafe { bare::drivers::Clint::new(CLINT) }, MAP.cores);
}

/// PSCI keeps the other cores off until the firmware starts them.
#[cfg(target_arch = "aarch64")]
fn gather_cores() {}

#[unsafe(no_mangle)]
extern "C" fn forebay_main(core: usize) -> ! {
    if core != 0 {
        bare::boot::follow();
    }
    gather_cores();
    // SAFETY: the description gives the addresses, and no core runs from the flash any more.
    unsafe { bare::boot::lead(&MAP, Cfi::<FLASH_SECTOR_BYTES>::new(FLASH, FLASH_BYTES)) }
}

#[unsafe(no_mangle)]
fn forebay_crash(cause: core::fmt::Arguments<'_>) -> ! {
    // SAFETY: the description gives the address.
    unsafe { MAP.control() }.report_crash(format_args!("its bootloader: {cause}"));
    bare::arch::halt()
}

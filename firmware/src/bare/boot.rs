//! The bootloader: copies the image that [`FlashSlots`] chooses into RAM, and enters it.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Acquire, Release};

use embedded_storage::nor_flash::NorFlash;
use forebay_shared::flash::FlashSlots;

use super::{Map, arch};

/// The last core that has left the flash for RAM.
static ARRIVED: AtomicUsize = AtomicUsize::new(0);

/// The firmware's entry, plus 1, once it is loaded.
static ENTRY: AtomicUsize = AtomicUsize::new(0);

/// Brings every other hart into [`park_secondary`]. They all start in the flash, which answers with
/// its status in place of their code while it is written.
#[cfg(any(target_arch = "riscv32", target_arch = "riscv64"))]
pub fn park_secondary_harts(clint: super::drivers::Clint, max: usize) {
    for hart in 1..max {
        clint.interrupt(hart, true);
        // The bit of an absent hart stays 0.
        while clint.is_interrupted(hart) && ARRIVED.load(Acquire) != hart {
            core::hint::spin_loop();
        }
        clint.interrupt(hart, false);
    }
}

/// Boots, on the first core.
///
/// # Safety
/// The map is that of this board, and no core runs from `flash` or from the firmware's RAM.
pub unsafe fn boot_primary(map: &Map, flash: impl NorFlash) -> ! {
    // SAFETY: the caller vouches for the map.
    let control = unsafe { map.control() };
    control.reset();
    let start = map.target.firmware.start as usize;
    let end = map.target.firmware.end as usize;
    // SAFETY: the caller vouches that this RAM is there and unused.
    let ram = unsafe {
        core::slice::from_raw_parts_mut(core::ptr::with_exposed_provenance_mut(start), end - start)
    };
    let slots = map.flash.expect("a board with a bootloader has a flash");
    let booted = FlashSlots::new(flash, slots, map.target.clone()).boot(ram);
    control.announce_image(&booted.unwrap_or_else(|error| panic!("{error}")).header);
    ENTRY.store(start + 1, Release);
    // SAFETY: a whole image for this board lies there.
    unsafe { arch::enter(start..end) }
}

/// Keeps another core asleep until the firmware wakes it, then enters the firmware.
pub fn park_secondary() -> ! {
    ARRIVED.store(arch::core(), Release);
    loop {
        arch::wait_for_interrupt();
        if let Some(entry) = ENTRY.load(Acquire).checked_sub(1) {
            // SAFETY: the first core has put a whole image there.
            unsafe { arch::enter(entry..entry) }
        }
    }
}

/// Renamed to [`park_secondary_harts`].
#[deprecated(note = "renamed to `park_secondary_harts`")]
#[cfg(any(target_arch = "riscv32", target_arch = "riscv64"))]
pub fn gather_harts(clint: super::drivers::Clint, max: usize) {
    park_secondary_harts(clint, max);
}

/// Renamed to [`boot_primary`].
///
/// # Safety
/// As for that.
#[deprecated(note = "renamed to `boot_primary`")]
pub unsafe fn lead(map: &Map, flash: impl NorFlash) -> ! {
    // SAFETY: the contract is the same.
    unsafe { boot_primary(map, flash) }
}

/// Renamed to [`park_secondary`].
#[deprecated(note = "renamed to `park_secondary`")]
pub fn follow() -> ! {
    park_secondary()
}

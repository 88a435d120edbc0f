//! The panic handler and the trap report, which format a message for `forebay_crash`.

use core::fmt;
use core::panic::PanicInfo;

use super::{arch, stacks};

unsafe extern "Rust" {
    safe fn forebay_crash(cause: fmt::Arguments<'_>) -> !;
}

#[panic_handler]
fn panic(info: &PanicInfo<'_>) -> ! {
    let core = arch::core();
    let message = info.message();
    match info.location() {
        Some(place) => forebay_crash(format_args!("core {core} panicked at {place}: {message}")),
        None => forebay_crash(format_args!("core {core} panicked: {message}")),
    }
}

/// The host looks the `pc` up in the image's line table.
pub(super) fn trapped(kind: &str, code: usize, pc: usize, address: usize) -> ! {
    let core = arch::core();
    let kind = if stacks::is_overflow(address) { "a stack overflow" } else { kind };
    forebay_crash(format_args!(
        "core {core} trapped on {kind} (cause {code:#x}, address {address:#x}) at pc {pc:#x}"
    ))
}

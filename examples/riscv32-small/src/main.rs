//! A microcontroller that polls for its host, and rings it with a byte on the UART. All that makes
//! it small is in its description.

#![no_std]
#![no_main]

use embedded_hal::digital::OutputPin;
use forebay_firmware::bare::drivers::{Clint, Ns16550};
use forebay_firmware::bare::{Map, Port};

include!(env!("FOREBAY_BOARD"));

struct Microcontroller;

// SAFETY: `MAP` comes from the description, as the linker script does.
unsafe impl Port for Microcontroller {
    const MAP: Map = MAP;

    fn ticks() -> u64 {
        // SAFETY: the description gives the address.
        let time = unsafe { Clint::new(CLINT) }.time();
        // QEMU counts at 10 MHz. This is what a watch crystal of 32,768 Hz would count.
        time * 256 / 78_125
    }

    fn line() -> impl OutputPin {
        // SAFETY: the description gives the address.
        unsafe { Ns16550::new(UART) }
    }
}

forebay_firmware::entry!(Microcontroller);

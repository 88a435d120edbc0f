//! A board with one core that polls for its host, and rings it with a byte on the UART.

#![no_std]
#![no_main]

use embedded_hal::digital::OutputPin;
use forebay_firmware::bare::drivers::{Clint, Ns16550};
use forebay_firmware::bare::{Map, Port};

include!(env!("FOREBAY_BOARD"));

struct Small;

// SAFETY: `MAP` comes from the description, as the linker script does.
unsafe impl Port for Small {
    const MAP: Map = MAP;

    fn ticks() -> u64 {
        // SAFETY: the description gives the address.
        unsafe { Clint::new(CLINT) }.time()
    }

    fn line() -> impl OutputPin {
        // SAFETY: the description gives the address.
        unsafe { Ns16550::new(UART) }
    }
}

forebay_firmware::entry!(Small);

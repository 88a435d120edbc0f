//! QEMU's `mps3-an547`, a Cortex-M55. Its first UART is the doorbell, in both directions.

#![no_std]
#![no_main]

use embedded_hal::digital::OutputPin;
use forebay_firmware::Wake;
use forebay_firmware::bare::drivers::{CmsdkUart, Nvic, SystemCounter};
use forebay_firmware::bare::{Map, Port, arch};

include!(env!("FOREBAY_BOARD"));

// SAFETY: the description gives the address.
const CLOCK: SystemCounter = unsafe { SystemCounter::new(COUNTER) };
// SAFETY: as above.
const DOORBELL: CmsdkUart = unsafe { CmsdkUart::new(UART) };

/// The UART runs on the machine's 25 MHz peripheral clock, at 115,200 baud.
const BAUD_DIVISOR: u32 = 25_000_000 / 115_200;

struct Mps3;

// SAFETY: `MAP` comes from the description, as the linker script does.
unsafe impl Port for Mps3 {
    const MAP: Map = MAP;

    fn init(_core: usize) {
        CLOCK.start();
        DOORBELL.listen(BAUD_DIVISOR);
        Nvic::enable(UART_INTERRUPT);
    }

    fn ticks() -> u64 {
        CLOCK.time()
    }

    fn line() -> impl OutputPin {
        DOORBELL
    }

    fn wait_for_host() -> Wake {
        arch::wait_for_interrupt();
        Nvic::serve(UART_INTERRUPT, || DOORBELL.drain());
        Wake::Rung
    }
}

forebay_firmware::entry!(Mps3);

//! UARTs as doorbells: a byte in either direction is a ring, whatever its value.
//!
//! The baud rate and the frame stay as an earlier stage, or the port, has set them.

use core::convert::Infallible;

use embedded_hal::digital::{ErrorType, OutputPin};

use super::Registers;

/// Declares a UART whose data register, of this type, is its first. If reading that leaves its
/// interrupt raised, a method lowers it.
macro_rules! doorbell {
    ($(#[$doc:meta])* $name:ident, $word:ty $(, $acknowledge:ident)?) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub struct $name(Registers);

        impl $name {
            /// # Safety
            /// Such a UART lies at `address`.
            pub const unsafe fn new(address: usize) -> Self {
                Self(Registers(address))
            }

            /// Forgets the rings so far, which lowers the interrupt.
            pub fn drain(self) {
                $(self.$acknowledge();)?
                while self.has_byte() {
                    self.0.read::<$word>(0);
                }
            }
        }

        impl ErrorType for $name {
            type Error = Infallible;
        }

        impl OutputPin for $name {
            // It does not wait for room: a full transmitter is about to ring anyway.
            fn set_high(&mut self) -> Result<(), Infallible> {
                self.0.write::<$word>(0, 1);
                Ok(())
            }

            fn set_low(&mut self) -> Result<(), Infallible> {
                Ok(())
            }
        }
    };
}

doorbell!(
    /// A 16550 with its registers a byte apart.
    Ns16550,
    u8
);

doorbell!(
    /// Arm's PL011.
    Pl011,
    u32
);

doorbell!(
    /// The APB UART of Arm's Cortex-M System Design Kit.
    CmsdkUart,
    u32,
    acknowledge
);

impl Ns16550 {
    const INTERRUPT_ENABLE: usize = 1;
    const LINE_STATUS: usize = 5;

    /// Raises its interrupt while a ring waits (`IER`, bit 0, which covers a FIFO's timeout too).
    pub fn listen(self) {
        self.0.write(Self::INTERRUPT_ENABLE, 1u8);
    }

    fn has_byte(self) -> bool {
        self.0.read::<u8>(Self::LINE_STATUS) & 1 != 0
    }
}

impl Pl011 {
    const FLAGS: usize = 0x18;
    const CONTROL: usize = 0x30;
    const INTERRUPT_MASK: usize = 0x38;
    const NOTHING_RECEIVED: u32 = 1 << 4;
    const RECEIVE: u32 = 1 << 4;
    /// With the FIFO on, this is all that a lone byte raises.
    const RECEIVE_TIMEOUT: u32 = 1 << 6;
    const BOTH_WAYS_ON: u32 = 0x301;

    /// Turns it on (`UARTCR`), and raises its interrupt while a ring waits (`UARTIMSC`).
    pub fn listen(self) {
        self.0.write(Self::CONTROL, Self::BOTH_WAYS_ON);
        self.0.write(Self::INTERRUPT_MASK, Self::RECEIVE | Self::RECEIVE_TIMEOUT);
    }

    fn has_byte(self) -> bool {
        self.0.read::<u32>(Self::FLAGS) & Self::NOTHING_RECEIVED == 0
    }
}

impl CmsdkUart {
    const STATE: usize = 0x4;
    const CONTROL: usize = 0x8;
    const INTERRUPT_CLEAR: usize = 0xc;
    const BAUD_DIVISOR: usize = 0x10;
    /// In `STATE` and in `INTCLEAR`.
    const RECEIVED: u32 = 1 << 1;
    const BOTH_WAYS_ON: u32 = 0b11;
    const RECEIVE_INTERRUPT: u32 = 1 << 3;

    /// Turns it on, and raises its receive interrupt at each ring (`CTRL`). It has no baud rate after
    /// a reset, so this takes the cycles of its clock in a bit, at least 16.
    pub fn listen(self, baud_divisor: u32) {
        self.0.write(Self::BAUD_DIVISOR, baud_divisor);
        self.0.write(Self::CONTROL, Self::BOTH_WAYS_ON | Self::RECEIVE_INTERRUPT);
        // QEMU holds back a ring that came before, until the data register is read.
        self.0.read::<u32>(0);
    }

    fn acknowledge(self) {
        self.0.write(Self::INTERRUPT_CLEAR, Self::RECEIVED);
    }

    fn has_byte(self) -> bool {
        self.0.read::<u32>(Self::STATE) & Self::RECEIVED != 0
    }
}

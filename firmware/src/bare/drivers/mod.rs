//! Common devices, with as much of each as a doorbell, a sleeping core and an update need, and Arm's
//! matrix engine.

mod cfi;
mod counter;
#[cfg(target_arch = "aarch64")]
mod gic;
#[cfg(target_arch = "arm")]
mod nvic;
#[cfg(any(target_arch = "riscv32", target_arch = "riscv64"))]
mod plic;
#[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
mod sme;
mod uart;

pub use cfi::Cfi;
pub use counter::SystemCounter;
#[cfg(target_arch = "aarch64")]
pub use gic::Gic;
#[cfg(target_arch = "arm")]
pub use nvic::Nvic;
#[cfg(any(target_arch = "riscv32", target_arch = "riscv64"))]
pub use plic::{Clint, Plic};
#[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
pub use sme::Sme;
pub use uart::{CmsdkUart, Ns16550, Pl011};

use super::arch::device_fence;

/// A device's registers. A write comes after all earlier accesses, so that a ring never overtakes
/// the message that it announces. Any access comes before all later ones, so that a read never
/// overtakes the command that it depends on, which RISC-V allows in a relaxed I/O region.
#[derive(Clone, Copy, Debug)]
struct Registers(usize);

impl Registers {
    fn read<T>(self, offset: usize) -> T {
        // SAFETY: the driver's constructor was promised its device at this address.
        let value =
            unsafe { core::ptr::with_exposed_provenance::<T>(self.0 + offset).read_volatile() };
        device_fence();
        value
    }

    fn write<T>(self, offset: usize, value: T) {
        device_fence();
        // SAFETY: as for `read`.
        unsafe {
            core::ptr::with_exposed_provenance_mut::<T>(self.0 + offset).write_volatile(value);
        }
        device_fence();
    }
}

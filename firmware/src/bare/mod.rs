//! The runtime of a board with no operating system: start-up, stacks, traps, logs and updates.
//!
//! A board implements [`Port`] and names it in [`entry!`](crate::entry). The start-up code in
//! [`arch`] calls the two symbols which that defines: `forebay_main` on each core, and
//! `forebay_crash` after a panic or a trap.

#[cfg_attr(target_arch = "aarch64", path = "arch/aarch64.rs")]
#[cfg_attr(target_arch = "arm", path = "arch/cortex_m.rs")]
#[cfg_attr(any(target_arch = "riscv32", target_arch = "riscv64"), path = "arch/riscv.rs")]
pub mod arch;
pub mod boot;
mod chip;
mod crash;
pub mod drivers;
mod host;
mod port;
mod speed;
mod stacks;

pub use chip::{crash, main};
pub use port::{Map, Port};

/// The types that the constants from a description are made of.
pub mod map {
    pub use forebay_shared::device::{Layout, Region};
    pub use forebay_shared::flash::{FlashMap, Target};
}

/// Makes a [`Port`](crate::bare::Port) the program.
#[macro_export]
macro_rules! entry {
    ($port:ty) => {
        #[unsafe(no_mangle)]
        extern "C" fn forebay_main(core: usize) -> ! {
            // SAFETY: the start-up code calls this once on each core, with the core's number.
            unsafe { $crate::bare::main::<$port>(core) }
        }

        #[unsafe(no_mangle)]
        fn forebay_crash(cause: core::fmt::Arguments<'_>) -> ! {
            $crate::bare::crash::<$port>(cause)
        }
    };
}

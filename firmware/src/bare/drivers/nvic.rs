//! The interrupt controller of a Cortex-M, which lies at the same address in every core.

use super::Registers;

/// The nested vectored interrupt controller.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Nvic;

impl Nvic {
    const SET_ENABLE: Registers = Registers(0xe000_e100);
    const CLEAR_PENDING: Registers = Registers(0xe000_e280);

    /// Lets a source wake the core (`NVIC_ISER`).
    pub fn enable(source: usize) {
        Self::set(Self::SET_ENABLE, source);
    }

    /// Has `quiet` lower an interrupt, and forgets that it was pending (`NVIC_ICPR`). One that has
    /// risen again stays pending.
    pub fn serve(source: usize, quiet: impl FnOnce()) {
        quiet();
        Self::set(Self::CLEAR_PENDING, source);
    }

    fn set(bits: Registers, source: usize) {
        assert!(source < 480);
        bits.write(source / 32 * 4, 1u32 << (source % 32));
    }
}

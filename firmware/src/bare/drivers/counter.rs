//! Arm's memory-mapped system counter. SysTick and the cycle counter of a Cortex-M are too short to
//! do without an interrupt, and this has 64 bits.

use super::Registers;

/// The control frame of a system counter, such as that of a Corstone-300.
#[derive(Clone, Copy, Debug)]
pub struct SystemCounter(Registers);

impl SystemCounter {
    const CONTROL: usize = 0;
    const COUNT: usize = 8;

    /// # Safety
    /// Such a frame lies at `address`.
    pub const unsafe fn new(address: usize) -> Self {
        Self(Registers(address))
    }

    /// Lets it count (`CNTCR.EN`).
    pub fn start(self) {
        self.0.write(Self::CONTROL, self.0.read::<u32>(Self::CONTROL) | 1);
    }

    /// Its count (`CNTCV`), read in halves.
    pub fn time(self) -> u64 {
        loop {
            let high = self.0.read::<u32>(Self::COUNT + 4);
            let low = self.0.read::<u32>(Self::COUNT);
            if high == self.0.read::<u32>(Self::COUNT + 4) {
                return u64::from(high) << 32 | u64::from(low);
            }
        }
    }
}

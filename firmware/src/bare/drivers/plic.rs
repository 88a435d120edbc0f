//! RISC-V's interrupt controllers, in SiFive's layout.
//!
//! Quoted titles are those of the ACLINT and PLIC specifications.

use super::Registers;

/// The core-local interruptor: the timer, and each hart's software interrupt.
#[derive(Clone, Copy, Debug)]
pub struct Clint(Registers);

impl Clint {
    const TIME: usize = 0xbff8;

    /// # Safety
    /// A CLINT lies at `address`.
    pub const unsafe fn new(address: usize) -> Self {
        Self(Registers(address))
    }

    /// The timer's count, read in halves so that a 32-bit hart can ("MTIME Register").
    pub fn time(self) -> u64 {
        loop {
            let [high, low, again] = [4, 0, 4].map(|half| self.0.read::<u32>(Self::TIME + half));
            if high == again {
                return u64::from(high) << 32 | u64::from(low);
            }
        }
    }

    /// Raises or lowers a hart's software interrupt ("MSIP Registers").
    pub fn interrupt(self, hart: usize, raised: bool) {
        assert!(hart < 4095);
        self.0.write(4 * hart, u32::from(raised));
    }

    pub(in crate::bare) fn is_interrupted(self, hart: usize) -> bool {
        self.0.read::<u32>(4 * hart) != 0
    }
}

/// The platform-level interrupt controller, through context 0, taken for hart 0's machine mode.
#[derive(Clone, Copy, Debug)]
pub struct Plic(Registers);

impl Plic {
    const ENABLE: usize = 0x2000;
    const THRESHOLD: usize = 0x20_0000;
    const CLAIM: usize = 0x20_0004;

    /// # Safety
    /// A PLIC lies at `address`.
    pub const unsafe fn new(address: usize) -> Self {
        Self(Registers(address))
    }

    /// Lets a source wake hart 0 ("Interrupt Priorities", "Interrupt Enables", "Priority
    /// Thresholds").
    pub fn enable(self, source: usize) {
        assert!(source < 1024);
        let word = Self::ENABLE + source / 32 * 4;
        self.0.write(4 * source, 1u32);
        self.0.write(word, self.0.read::<u32>(word) | 1 << (source % 32));
        self.0.write(Self::THRESHOLD, 0u32);
    }

    /// Claims the pending interrupt, has `quiet` lower it, and completes it ("Interrupt Claim
    /// Process", "Interrupt Completion"). With none pending it claims 0, whose completion is
    /// ignored.
    pub fn serve(self, quiet: impl FnOnce()) {
        let source: u32 = self.0.read(Self::CLAIM);
        quiet();
        self.0.write(Self::CLAIM, source);
    }
}

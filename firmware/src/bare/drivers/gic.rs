//! Arm's generic interrupt controller, version 2.
//!
//! A core's number is taken for that of its CPU interface.

use super::Registers;

/// The distributor, and the calling core's interface.
#[derive(Clone, Copy, Debug)]
pub struct Gic {
    distributor: Registers,
    cpu: Registers,
}

impl Gic {
    const CONTROL: usize = 0;
    const SET_ENABLE: usize = 0x100;
    const TARGETS: usize = 0x800;
    const SOFTWARE_INTERRUPT: usize = 0xf00;
    const PRIORITY_MASK: usize = 0x4;
    const ACKNOWLEDGE: usize = 0xc;
    const END_OF_INTERRUPT: usize = 0x10;

    /// # Safety
    /// A GICv2 has its distributor and its CPU interface at these addresses.
    pub const unsafe fn new(distributor: usize, cpu: usize) -> Self {
        Self { distributor: Registers(distributor), cpu: Registers(cpu) }
    }

    /// Lets interrupts, and software interrupt 0 among them, wake the calling core (`GICD_CTLR`,
    /// `GICD_ISENABLER0`, `GICC_PMR`, `GICC_CTLR`).
    pub fn join(self) {
        self.distributor.write(Self::CONTROL, 1u32);
        self.distributor.write(Self::SET_ENABLE, 1u32);
        self.cpu.write(Self::PRIORITY_MASK, 0xffu32);
        self.cpu.write(Self::CONTROL, 1u32);
    }

    /// Lets a shared interrupt wake core 0 (`GICD_ITARGETSRn`, `GICD_ISENABLERn`).
    pub fn enable(self, interrupt: usize) {
        assert!(interrupt < 1020);
        self.distributor.write(Self::TARGETS + interrupt, 1u8);
        self.distributor.write(Self::SET_ENABLE + interrupt / 32 * 4, 1u32 << (interrupt % 32));
    }

    /// Sends software interrupt 0 to a core (`GICD_SGIR`).
    pub fn interrupt(self, core: usize) {
        assert!(core < 8);
        self.distributor.write(Self::SOFTWARE_INTERRUPT, 1u32 << (16 + core));
    }

    /// Acknowledges the pending interrupt, has `quiet` lower it, and ends it (`GICC_IAR`,
    /// `GICC_EOIR`).
    pub fn serve(self, quiet: impl FnOnce()) {
        let interrupt: u32 = self.cpu.read(Self::ACKNOWLEDGE);
        quiet();
        self.cpu.write(Self::END_OF_INTERRUPT, interrupt);
    }
}

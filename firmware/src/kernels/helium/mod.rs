//! GEMM and GEMV on Helium, the M-profile vector extension (MVE) of Armv8.1-M.
//!
//! Stable Rust has no intrinsics for it, so each loop is one block of assembly, a low-overhead loop
//! over a whole row. There are eight vectors of 16 bytes, `q0` to `q7`, and they overlay the scalar
//! registers: `q1` is `s4` to `s7`.
//!
//! A vector load faults unless its elements are aligned, so weights are always loaded as bytes.

/// `asm!` with the extension on, and all its registers at the block's disposal. The compiler knows
/// them only by their scalar names, and takes no operand in them.
macro_rules! helium_asm {
    ([$($line:expr),* $(,)?] $($operands:tt)*) => {
        core::arch::asm!(
            ".arch armv8.1-m.main", ".fpu fpv5-sp-d16", ".arch_extension mve.fp",
            $($line,)* $($operands)*
            out("s0") _, out("s1") _, out("s2") _, out("s3") _, out("s4") _, out("s5") _,
            out("s6") _, out("s7") _, out("s8") _, out("s9") _, out("s10") _, out("s11") _,
            out("s12") _, out("s13") _, out("s14") _, out("s15") _, out("s16") _, out("s17") _,
            out("s18") _, out("s19") _, out("s20") _, out("s21") _, out("s22") _, out("s23") _,
            out("s24") _, out("s25") _, out("s26") _, out("s27") _, out("s28") _, out("s29") _,
            out("s30") _, out("s31") _,
            options(nostack),
        )
    };
}

mod float;
mod quantized;

/// Proof that the core has the extension, with its floating-point half.
#[derive(Clone, Copy, Debug)]
pub struct Helium(());

impl Helium {
    /// The token, if `MVFR1.MVE` says so. The start-up code has turned the extension on.
    pub fn detect() -> Option<Self> {
        const MVFR1: usize = 0xe000_ef44;
        const INTEGERS_AND_FLOATS: u32 = 2;
        // SAFETY: the bare-metal runtime is privileged, and so may read this register of the core.
        let features = unsafe { core::ptr::with_exposed_provenance::<u32>(MVFR1).read_volatile() };
        (features >> 8 & 0xf == INTEGERS_AND_FLOATS).then_some(Self(()))
    }
}

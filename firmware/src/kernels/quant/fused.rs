//! The scalar fused multiply-add, which `core` lacks.

/// `a * b + c`, rounded once.
#[inline(always)]
#[allow(unreachable_code)]
pub fn fused(a: f32, b: f32, c: f32) -> f32 {
    #[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
    {
        let sum;
        // SAFETY: the target has the instruction, which touches only these registers.
        unsafe {
            core::arch::asm!(
                "fmadd {:s}, {:s}, {:s}, {:s}",
                lateout(vreg) sum, in(vreg) a, in(vreg) b, in(vreg) c,
                options(pure, nomem, nostack),
            );
        }
        return sum;
    }
    // Stable Rust does not show the F extension to `cfg`, but the runtime requires it.
    #[cfg(all(target_arch = "riscv64", any(feature = "bare", target_os = "linux")))]
    {
        let sum;
        // SAFETY: the target has the instruction, which touches only these registers.
        unsafe {
            core::arch::asm!(
                "fmadd.s {}, {}, {}, {}",
                lateout(freg) sum, in(freg) a, in(freg) b, in(freg) c,
                options(pure, nomem, nostack),
            );
        }
        return sum;
    }
    // The runtime requires the floating-point unit. Stable Rust passes no operand in the registers of
    // one that has only single precision.
    #[cfg(all(target_arch = "arm", feature = "bare"))]
    {
        let mut sum = c;
        // SAFETY: the target has the instructions, which touch only these registers.
        unsafe {
            core::arch::asm!(
                "vmov s0, s1, {a}, {b}", "vmov s2, {sum}", "vfma.f32 s2, s0, s1", "vmov {sum}, s2",
                sum = inout(reg) sum, a = in(reg) a, b = in(reg) b,
                out("s0") _, out("s1") _, out("s2") _,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        return sum;
    }
    libm::fmaf(a, b, c)
}

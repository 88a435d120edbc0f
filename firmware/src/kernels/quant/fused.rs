//! The scalar steps of a quantized sum: the conversion of a dot product, and the fused multiply-add,
//! which `core` lacks.

/// `dot as f32`, for a sum of a run's products of bytes. On a core without floats, one subtraction is
/// much faster than that.
#[inline(always)]
pub fn to_float(dot: i32) -> f32 {
    // The last place of this number is 1, up to 2^22 either way.
    const OFFSET: f32 = 12_582_912.0;
    if cfg!(target_arch = "riscv32") {
        return f32::from_bits(OFFSET.to_bits().wrapping_add_signed(dot)) - OFFSET;
    }
    dot as f32
}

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
    #[cfg(target_arch = "riscv32")]
    if let Some(sum) = in_integers(a, b, c) {
        return sum;
    }
    libm::fmaf(a, b, c)
}

/// The common case, for a core without floats, on which `libm` emulates double precision. It is `None`
/// unless the factors and the result are normal, and `c` is normal or zero.
#[cfg(any(target_arch = "riscv32", test))]
fn in_integers(a: f32, b: f32, c: f32) -> Option<f32> {
    let [a, b, c] = [a, b, c].map(f32::to_bits);
    let exponent = |x: u32| Some((x >> 23 & 0xff) as i32).filter(|it| (1..255).contains(it));
    let significand = |x: u32| u64::from(x & 0x7f_ffff | 0x80_0000);
    // Each term is an integer below 2^62, its power of two, and its sign.
    let product =
        ((significand(a) * significand(b)) << 14, exponent(a)? + exponent(b)? - 314, a ^ b);
    let addend = match exponent(c) {
        Some(exponent) => (significand(c) << 38, exponent - 188, c),
        None if c >> 23 & 1 == 0 && significand(c) == 0x80_0000 => (0, product.1, product.2),
        None => return None,
    };
    let (high, low) = if product.1 >= addend.1 { (product, addend) } else { (addend, product) };
    let shift = (high.1 - low.1).min(63);
    let aligned = low.0 >> shift | u64::from(low.0 & ((1 << shift) - 1) != 0);
    let (sum, sign) = match high.0.checked_sub(aligned) {
        _ if (high.2 ^ low.2) >> 31 == 0 => (high.0 + aligned, high.2),
        Some(difference) => (difference, high.2),
        None => (aligned - high.0, low.2),
    };
    // The core may have no instruction to count them, and few sums cancel.
    let zeros = match sum >> 60 {
        0 => core::num::NonZero::new(sum)?.leading_zeros(),
        top => 1 + u32::from(top < 4) + u32::from(top < 2),
    };
    let biased = Some(high.1 + 190 - zeros as i32).filter(|it| (1..255).contains(it))?;
    let sum = sum << zeros;
    let kept = (sum >> 40) as u32;
    let rounds_up = (sum << 24 | u64::from(kept & 1)) > 1 << 63;
    // The leading one adds to the exponent, and so does a carry of the rounding.
    let magnitude = ((biased as u32 - 1) << 23) + kept + u32::from(rounds_up);
    Some(f32::from_bits(sign & 1 << 31 | magnitude))
}

#[cfg(test)]
mod tests {
    use super::in_integers;

    #[test]
    fn integers_give_the_bits_of_the_c_librarys_fused_multiply_add() {
        let mut state = 1_u64;
        let mut random = || {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 32) as u32
        };
        let mut answered = 0;
        for case in 0..2_000_000 {
            // Short fractions make ties.
            let mut operand = || f32::from_bits(random() & u32::MAX << (random() % 24));
            let [a, b, any] = [operand(), operand(), operand()];
            let product = (a * b).to_bits();
            let c = match case % 4 {
                0 => f32::from_bits((product ^ 1 << 31).wrapping_add(random() % 5).wrapping_sub(2)),
                1 => {
                    let exponent = product.wrapping_add((random() % 101).wrapping_sub(50) << 23);
                    f32::from_bits(any.to_bits() & 0x807f_ffff | exponent & 0x7f80_0000)
                }
                2 => 0.0_f32.copysign(any),
                _ => any,
            };
            if let Some(sum) = in_integers(a, b, c) {
                assert_eq!(sum.to_bits(), a.mul_add(b, c).to_bits(), "{a:e} * {b:e} + {c:e}");
                answered += 1;
            }
        }
        assert!(answered > 1_000_000);
    }
}

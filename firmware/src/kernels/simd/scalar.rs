//! Vectors of one lane, for any CPU.

use half::f16;

use super::Simd;

/// The token that asks nothing of the CPU.
#[derive(Clone, Copy, Debug)]
pub struct Scalar;

/// # Safety
/// As for [`read_unaligned`](core::ptr::read_unaligned).
#[inline(always)]
unsafe fn read_any<T>(from: *const T) -> T {
    // RV32 takes an unaligned value byte by byte. Volatile keeps the compiler from merging the arms.
    let is_worth_testing = cfg!(target_arch = "riscv32");
    // SAFETY: the caller vouches for one value.
    unsafe {
        if is_worth_testing && from.is_aligned() {
            from.read_volatile()
        } else {
            from.read_unaligned()
        }
    }
}

#[cold]
fn widen_rare_f16(bits: u16) -> f32 {
    f16::from_bits(bits).to_f32_const()
}

impl Simd for Scalar {
    const LANES: usize = 1;
    const REGISTERS: usize = 16;
    type F = f32;

    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    unsafe fn read(self, from: *const f32) -> f32 {
        // SAFETY: the caller vouches for one value.
        unsafe { read_any(from) }
    }

    unsafe fn read_f16(self, from: *const u16) -> f32 {
        // SAFETY: the caller vouches for one value.
        let bits = u32::from(unsafe { read_any(from) });
        let magnitude = bits & 0x7fff;
        if (0x400..0x7c00).contains(&magnitude) {
            // A normal number only changes its exponent's bias.
            return f32::from_bits((bits ^ magnitude) << 16 | ((magnitude << 13) + (112 << 23)));
        }
        widen_rare_f16(bits as u16)
    }

    unsafe fn read_bf16(self, from: *const u16) -> f32 {
        // SAFETY: the caller vouches for one value.
        f32::from_bits(u32::from(unsafe { read_any(from) }) << 16)
    }

    unsafe fn read_i8(self, from: *const i8) -> f32 {
        // SAFETY: the caller vouches for one value.
        f32::from(unsafe { *from })
    }

    unsafe fn write(self, to: *mut f32, v: f32) {
        // SAFETY: the caller vouches for one value.
        unsafe { to.write(v) }
    }

    fn load_some(self, from: &[f32]) -> f32 {
        from.first().copied().unwrap_or(0.0)
    }

    fn store_some(self, to: &mut [f32], v: f32) {
        if let Some(first) = to.first_mut() {
            *first = v;
        }
    }

    fn splat(self, x: f32) -> f32 {
        x
    }

    fn add(self, a: f32, b: f32) -> f32 {
        a + b
    }

    fn mul(self, a: f32, b: f32) -> f32 {
        a * b
    }

    fn div(self, a: f32, b: f32) -> f32 {
        a / b
    }

    fn mul_add(self, a: f32, b: f32, c: f32) -> f32 {
        a * b + c
    }

    fn max(self, a: f32, b: f32) -> f32 {
        if a > b { a } else { b }
    }

    fn min(self, a: f32, b: f32) -> f32 {
        if a < b { a } else { b }
    }

    // Magnitudes order as their bits do, which spares a core without floats two calls.
    #[inline(always)]
    fn clamp(self, x: f32, limit: f32) -> f32 {
        let outside = limit.to_bits() + 1..=f32::INFINITY.to_bits();
        if outside.contains(&x.abs().to_bits()) { limit.copysign(x) } else { x }
    }

    #[inline(always)]
    fn if_finite(self, input: f32, result: f32) -> f32 {
        if input.abs().to_bits() < f32::INFINITY.to_bits() { result } else { f32::NAN }
    }

    fn shift_into_exponent(self, v: f32) -> f32 {
        f32::from_bits(v.to_bits() << 23)
    }

    fn sum(self, v: f32) -> f32 {
        v
    }

    fn largest(self, v: f32) -> f32 {
        v
    }

    fn prefetch(self, _: *const u8) {}
}

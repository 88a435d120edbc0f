//! Vectors of one lane, for any CPU.

use half::f16;

use super::Simd;

/// The token that asks nothing of the CPU.
#[derive(Clone, Copy, Debug)]
pub struct Scalar;

impl Simd for Scalar {
    const LANES: usize = 1;
    const REGISTERS: usize = 16;
    type F = f32;

    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    unsafe fn read(self, from: *const f32) -> f32 {
        // SAFETY: the caller vouches for one value.
        unsafe { from.read_unaligned() }
    }

    unsafe fn read_f16(self, from: *const u16) -> f32 {
        // SAFETY: the caller vouches for one value.
        f16::from_bits(unsafe { from.read_unaligned() }).to_f32_const()
    }

    unsafe fn read_bf16(self, from: *const u16) -> f32 {
        // SAFETY: the caller vouches for one value.
        f32::from_bits(u32::from(unsafe { from.read_unaligned() }) << 16)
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

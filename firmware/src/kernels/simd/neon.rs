//! NEON: 4 lanes, with the integer dot product as an extra.

use core::arch::aarch64::*;
use core::arch::asm;

use super::{ByteDot, Simd, Words, intrinsics};

/// NEON, which the target promises, and proof of the dot product if the parameter says so.
#[derive(Clone, Copy, Debug)]
pub struct Neon<const DOT: bool>(());

impl<const DOT: bool> Neon<DOT> {
    /// The token, if this CPU has the instructions.
    pub fn detect() -> Option<Self> {
        (!DOT || has_dot_product()).then_some(Self(()))
    }
}

fn has_dot_product() -> bool {
    if cfg!(target_feature = "dotprod") || !cfg!(any(target_os = "linux", target_os = "none")) {
        return cfg!(target_feature = "dotprod");
    }
    let features: u64;
    // SAFETY: bare metal may read this register, and Linux emulates the read since version 4.11.
    unsafe { asm!("mrs {}, ID_AA64ISAR0_EL1", out(reg) features, options(nomem, nostack)) };
    features >> 44 & 0xf != 0
}

impl<const DOT: bool> Simd for Neon<DOT> {
    const LANES: usize = 4;
    const REGISTERS: usize = 32;
    type F = float32x4_t;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        fn with_dot<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: the token proves that the CPU has the instructions.
        if DOT { unsafe { with_dot(body) } } else { body() }
    }

    #[inline(always)]
    unsafe fn read(self, from: *const f32) -> float32x4_t {
        // SAFETY: the token proves the instructions, and the caller vouches for the memory.
        unsafe { from.cast::<float32x4_t>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn read_f16(self, from: *const u16) -> float32x4_t {
        // SAFETY: the token proves the instructions, and the caller vouches for the memory.
        unsafe { widen_f16(from.cast::<uint16x4_t>().read_unaligned()) }
    }

    #[inline(always)]
    unsafe fn read_bf16(self, from: *const u16) -> float32x4_t {
        // SAFETY: the token proves the instructions, and the caller vouches for the memory.
        unsafe { self.as_floats(vshll_n_u16::<16>(from.cast::<uint16x4_t>().read_unaligned())) }
    }

    #[inline(always)]
    unsafe fn read_i8(self, from: *const i8) -> float32x4_t {
        // SAFETY: the token proves the instructions, and the caller vouches for the memory.
        unsafe {
            let bytes = vreinterpret_s8_u32(vdup_n_u32(from.cast::<u32>().read_unaligned()));
            vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(bytes))))
        }
    }

    #[inline(always)]
    unsafe fn write(self, to: *mut f32, v: float32x4_t) {
        // SAFETY: the token proves the instructions, and the caller vouches for the memory.
        unsafe { vst1q_f32(to, v) }
    }

    intrinsics! {
        fn splat(x: f32) -> Self::F { vdupq_n_f32(x) }
        fn add(a: Self::F, b: Self::F) -> Self::F { vaddq_f32(a, b) }
        fn mul(a: Self::F, b: Self::F) -> Self::F { vmulq_f32(a, b) }
        fn div(a: Self::F, b: Self::F) -> Self::F { vdivq_f32(a, b) }
        fn mul_add(a: Self::F, b: Self::F, c: Self::F) -> Self::F { vfmaq_f32(c, a, b) }
        fn max(a: Self::F, b: Self::F) -> Self::F { vmaxq_f32(a, b) }
        fn min(a: Self::F, b: Self::F) -> Self::F { vminq_f32(a, b) }
        fn shift_into_exponent(v: Self::F) -> Self::F {
            vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(v)))
        }
        fn sum(v: Self::F) -> f32 { vaddvq_f32(v) }
        fn largest(v: Self::F) -> f32 { vmaxvq_f32(v) }
        fn prefetch(at: *const u8) -> () {
            asm!("prfm pldl2keep, [{}]", in(reg) at, options(readonly, nostack, preserves_flags))
        }
    }
}

impl<const DOT: bool> Words for Neon<DOT> {
    type I = uint32x4_t;

    #[inline(always)]
    unsafe fn read_across(self, from: *const u8, stride: usize) -> [uint32x4_t; 4] {
        // SAFETY: the target has NEON, and the caller vouches for the memory.
        unsafe {
            let row = |r: usize| vreinterpretq_u32_u8(vld1q_u8(from.add(r * stride)));
            let even = vzipq_u32(row(0), row(2));
            let odd = vzipq_u32(row(1), row(3));
            let early = vzipq_u32(even.0, odd.0);
            let late = vzipq_u32(even.1, odd.1);
            [early.0, early.1, late.0, late.1]
        }
    }

    intrinsics! {
        fn word(x: u32) -> Self::I { vdupq_n_u32(x) }
        fn add_words(a: Self::I, b: Self::I) -> Self::I { vaddq_u32(a, b) }
        fn and(a: Self::I, b: Self::I) -> Self::I { vandq_u32(a, b) }
        fn or(a: Self::I, b: Self::I) -> Self::I { vorrq_u32(a, b) }
        fn xor(a: Self::I, b: Self::I) -> Self::I { veorq_u32(a, b) }
        fn shift_left(v: Self::I, by: usize) -> Self::I { vshlq_u32(v, vdupq_n_s32(by as i32)) }
        fn shift_right(v: Self::I, by: usize) -> Self::I { vshlq_u32(v, vdupq_n_s32(-(by as i32))) }
        fn repeat(bytes: [u8; 16]) -> Self::I { vreinterpretq_u32_u8(vld1q_u8(bytes.as_ptr())) }
        fn look_up(table: Self::I, indices: Self::I) -> Self::I {
            let table = vreinterpretq_u8_u32(table);
            let indices = vreinterpretq_u8_u32(indices);
            vreinterpretq_u32_u8(vqtbl1q_u8(table, indices))
        }
        fn add_sixteen_where(v: Self::I, bits: Self::I, nibble: usize) -> Self::I {
            let mask = vdupq_n_u32(0x0804_0201 << (4 * nibble));
            let set = vtstq_u8(vreinterpretq_u8_u32(bits), vreinterpretq_u8_u32(mask));
            vbslq_u32(vdupq_n_u32(0x1010_1010), vreinterpretq_u32_u8(set), v)
        }
        fn select_bytes(bits: Self::I, mask: Self::I, set: Self::I, clear: Self::I) -> Self::I {
            let chosen = vtstq_u8(vreinterpretq_u8_u32(bits), vreinterpretq_u8_u32(mask));
            vbslq_u32(vreinterpretq_u32_u8(chosen), set, clear)
        }
        fn interleave_bytes(a: Self::I, b: Self::I) -> [Self::I; 2] {
            let both = vzipq_u8(vreinterpretq_u8_u32(a), vreinterpretq_u8_u32(b));
            [vreinterpretq_u32_u8(both.0), vreinterpretq_u32_u8(both.1)]
        }
        fn as_floats(v: Self::I) -> Self::F { vreinterpretq_f32_u32(v) }
        fn to_floats(v: Self::I) -> Self::F { vcvtq_f32_s32(vreinterpretq_s32_u32(v)) }
        fn low_f16(v: Self::I) -> Self::F { widen_f16(vmovn_u32(v)) }
        fn as_words(v: Self::F) -> Self::I { vreinterpretq_u32_f32(v) }
    }
}

impl<const DOT: bool> ByteDot for Neon<DOT> {
    const WIDE_OFFSET: u8 = 0;

    #[inline(always)]
    fn dot_narrow(self, sum: Self::I, w: [Self::I; 2], x: [Self::I; 2]) -> Self::I {
        self.dot_wide(sum, w, x)
    }

    intrinsics! {
        fn dot_wide(sum: Self::I, w: [Self::I; 2], x: [Self::I; 2]) -> Self::I {
            if DOT {
                return sdot(sdot(sum, w[0], x[0]), w[1], x[1]);
            }
            // Two products of at most 128 * 127 fit in 16 bits.
            let [w, x]: [[int8x16_t; 2]; 2] = bytemuck::cast([w, x]);
            let low = vmull_s8(vget_low_s8(w[0]), vget_low_s8(x[0]));
            let low = vmlal_s8(low, vget_low_s8(w[1]), vget_low_s8(x[1]));
            let high = vmlal_high_s8(vmull_high_s8(w[0], x[0]), w[1], x[1]);
            vaddq_u32(sum, vreinterpretq_u32_s32(vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high))))
        }
    }
}

/// The exact dot product of 16 bytes.
#[inline(always)]
pub fn dot_bytes(a: &[i8; 16], b: &[i8; 16]) -> i32 {
    // SAFETY: the target has NEON, and each array is one vector.
    unsafe {
        let a = vld1q_s8(a.as_ptr());
        let b = vld1q_s8(b.as_ptr());
        let low = vpaddlq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)));
        vaddvq_s32(vpadalq_s16(low, vmull_high_s8(a, b)))
    }
}

#[inline(always)]
fn widen_f16(halves: uint16x4_t) -> float32x4_t {
    let floats;
    // SAFETY: the instruction is part of NEON, and touches only these registers.
    unsafe {
        asm!(
            "fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves,
            options(pure, nomem, nostack),
        );
    }
    floats
}

/// The intrinsic for this instruction is not stable.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sum: uint32x4_t, a: uint32x4_t, b: uint32x4_t) -> uint32x4_t {
    // SAFETY: the feature is enabled, and the instruction touches only these registers.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sum, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

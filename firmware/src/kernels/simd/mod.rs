//! The SIMD traits that every loop is written over, and one file for each instruction set.
//!
//! A value of a type that implements [`Simd`] is a token: it exists only if the CPU has the
//! instructions, which makes the methods safe. They become single instructions only when inlined
//! into [`enter!`], so generic code is `#[inline(always)]` and passes no vector to a closure.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "x86_64")]
mod cpuid;
mod gather;
#[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
mod neon;
mod scalar;
mod words;

pub use gather::{IndexPairs, lane_words};
#[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
pub use neon::{Neon, dot_bytes as neon_dot_bytes};
pub use scalar::Scalar;
#[cfg(target_arch = "x86_64")]
pub use words::PairDot;
pub use words::{ByteDot, LaneRows, Words};
#[cfg(target_arch = "x86_64")]
pub use {
    avx2::Avx2,
    avx512::{Avx512, Avx512Bf16},
};

/// The most lanes that any instruction set has.
pub const MAX_LANES: usize = 16;

/// Bytes of a cache line.
pub const LINE_BYTES: usize = 64;

/// A value that starts on a cache line.
#[repr(align(64))]
pub struct Aligned<T>(pub T);

/// Aligns the caller's frame. On x86 the compiler otherwise spills vectors wherever the stack is,
/// and those that straddle cache lines or pages can cost a kernel a quarter of its speed.
#[inline(always)]
pub fn align_spills() {
    if cfg!(target_arch = "x86_64") {
        core::hint::black_box(&mut Aligned(0_u8));
    }
}

/// Evaluates `$body` in a function of its own that is compiled for the token `$s`.
macro_rules! enter {
    ($s:expr, $body:expr) => {
        $crate::kernels::simd::Simd::enter(
            $s,
            #[inline(always)]
            || $body,
        )
    };
}
pub(super) use enter;

/// Defines methods of a token whose bodies are intrinsics that touch no memory but their arguments.
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $ty:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $ty),*) -> $result {
            // SAFETY: the token proves that the CPU has the instructions.
            unsafe { $body }
        }
    )*};
}
use intrinsics;

/// Vectors of `f32`.
pub trait Simd: Copy {
    /// Floats in a vector.
    const LANES: usize;
    /// Vector registers, which decide the size of register blocks.
    const REGISTERS: usize;
    /// A vector.
    type F: Copy;

    /// Calls `body` with the instructions enabled.
    fn enter<R>(self, body: impl FnOnce() -> R) -> R;

    /// # Safety
    /// `LANES` values must be readable at `from`, which need not be aligned.
    unsafe fn read(self, from: *const f32) -> Self::F;
    /// # Safety
    /// As for [`read`](Self::read).
    unsafe fn read_f16(self, from: *const u16) -> Self::F;
    /// # Safety
    /// As for [`read`](Self::read).
    unsafe fn read_bf16(self, from: *const u16) -> Self::F;
    /// # Safety
    /// As for [`read`](Self::read).
    unsafe fn read_i8(self, from: *const i8) -> Self::F;
    /// # Safety
    /// `LANES` values must be writable at `to`.
    unsafe fn write(self, to: *mut f32, v: Self::F);

    fn splat(self, x: f32) -> Self::F;
    fn add(self, a: Self::F, b: Self::F) -> Self::F;
    fn mul(self, a: Self::F, b: Self::F) -> Self::F;
    fn div(self, a: Self::F, b: Self::F) -> Self::F;
    /// `a * b + c`, rounded once on every instruction set but the scalar one.
    fn mul_add(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// The larger; NaN if `b` is.
    fn max(self, a: Self::F, b: Self::F) -> Self::F;
    /// The smaller; NaN if `b` is.
    fn min(self, a: Self::F, b: Self::F) -> Self::F;
    /// Moves the low bits of each lane into its exponent field.
    fn shift_into_exponent(self, v: Self::F) -> Self::F;
    /// The sum of the lanes, by a fixed tree.
    fn sum(self, v: Self::F) -> f32;
    /// The largest lane.
    fn largest(self, v: Self::F) -> f32;
    /// Starts to bring `at`, which may be any address, into the second-level cache.
    fn prefetch(self, at: *const u8);

    /// The same for each cache line of `bytes`.
    #[inline(always)]
    fn prefetch_all(self, bytes: &[u8]) {
        for at in (0..bytes.len()).step_by(LINE_BYTES) {
            self.prefetch(bytes.as_ptr().wrapping_add(at));
        }
    }

    /// Starts to bring `at` into the first-level cache.
    #[inline(always)]
    fn prefetch_close(self, at: *const u8) {
        self.prefetch(at);
    }

    /// Whether the first-level cache can await enough lines at once to use all of memory's speed.
    /// AMD's can. Intel's has 10 to 16 buffers, far fewer than its second level.
    #[inline(always)]
    fn streams_into_first_level(self) -> bool {
        false
    }

    /// Prefetches `lines` cache lines of a stream from memory.
    #[inline(always)]
    fn stream(self, at: *const u8, lines: usize) {
        if self.streams_into_first_level() {
            for line in 0..lines {
                self.prefetch_close(at.wrapping_add(line * LINE_BYTES));
            }
        } else {
            for line in 0..lines {
                self.prefetch(at.wrapping_add(line * LINE_BYTES));
            }
        }
    }

    /// Returns `v`, which the compiler must compute before it moves on to any later load. Left to
    /// itself it starts a whole register block's loads first, and spills sums to make room.
    #[inline(always)]
    fn settle(self, v: Self::F) -> Self::F {
        v
    }

    /// `x`, brought within `-limit..=limit`. A NaN stays.
    #[inline(always)]
    fn clamp(self, x: Self::F, limit: f32) -> Self::F {
        self.min(self.splat(limit), self.max(self.splat(-limit), x))
    }

    /// `result` where `input` is finite, and NaN elsewhere: for a function that saturates, which
    /// would hide an infinity. A zero `result` must have the sign of `input`.
    #[inline(always)]
    fn if_finite(self, input: Self::F, result: Self::F) -> Self::F {
        self.mul_add(input, self.splat(0.0), result)
    }

    /// The nearest F16 to each lane, and then zeros.
    #[inline(always)]
    fn to_f16(self, v: Self::F) -> [u16; MAX_LANES] {
        let mut lanes = [0.0; MAX_LANES];
        self.store(&mut lanes, v);
        let mut halves = [0; MAX_LANES];
        for lane in 0..Self::LANES {
            halves[lane] = half::f16::from_f32(lanes[lane]).to_bits();
        }
        halves
    }

    /// The first `LANES` values of `from`.
    #[inline(always)]
    fn load(self, from: &[f32]) -> Self::F {
        // SAFETY: the slice has `LANES` values.
        unsafe { self.read(from[..Self::LANES].as_ptr()) }
    }

    /// Overwrites the first `LANES` values of `to`.
    #[inline(always)]
    fn store(self, to: &mut [f32], v: Self::F) {
        // SAFETY: the slice has `LANES` values.
        unsafe { self.write(to[..Self::LANES].as_mut_ptr(), v) }
    }

    /// Up to `LANES` values of `from`, then zeros.
    #[inline(always)]
    fn load_some(self, from: &[f32]) -> Self::F {
        if from.len() >= Self::LANES {
            return self.load(from);
        }
        self.load_ragged(from)
    }

    /// The rare half of [`load_some`](Self::load_some), of which a compact build has one copy.
    #[cfg_attr(feature = "compact", inline(never))]
    #[cfg_attr(not(feature = "compact"), inline(always))]
    fn load_ragged(self, from: &[f32]) -> Self::F {
        let mut lanes = [0.0; MAX_LANES];
        lanes[..from.len()].copy_from_slice(from);
        self.load(&lanes)
    }

    /// Stores as many lanes as `to` has room for.
    #[inline(always)]
    fn store_some(self, to: &mut [f32], v: Self::F) {
        if to.len() >= Self::LANES {
            return self.store(to, v);
        }
        self.store_ragged(to, v);
    }

    /// The same for [`store_some`](Self::store_some).
    #[cfg_attr(feature = "compact", inline(never))]
    #[cfg_attr(not(feature = "compact"), inline(always))]
    fn store_ragged(self, to: &mut [f32], v: Self::F) {
        let mut lanes = [0.0; MAX_LANES];
        self.store(&mut lanes, v);
        to.copy_from_slice(&lanes[..to.len()]);
    }

    /// `e` to the power `x`, within 2 ulp; exactly 0 from -88 down, and no more than `exp(88)`.
    #[inline(always)]
    fn exp(self, x: Self::F) -> Self::F {
        // Adding this rounds to an integer, and leaves its biased exponent in the low bits.
        const ROUND: f32 = 12_582_912.0 + 127.0;
        // ln 2 in two parts; the first is short enough for its multiples to be exact.
        const LN_2: [f32; 2] = [355.0 / 512.0, (core::f64::consts::LN_2 - 355.0 / 512.0) as f32];
        const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

        let x = self.clamp(x, 88.0);
        let rounded = self.mul_add(x, self.splat(core::f32::consts::LOG2_E), self.splat(ROUND));
        let n = self.add(rounded, self.splat(-ROUND));
        let rest = self.mul_add(n, self.splat(-LN_2[0]), x);
        let rest = self.mul_add(n, self.splat(-LN_2[1]), rest);
        let mut series = self.splat(1.0 / 5040.0);
        for coefficient in TAYLOR {
            series = self.mul_add(series, rest, self.splat(coefficient));
        }
        self.mul(series, self.shift_into_exponent(rounded))
    }
}

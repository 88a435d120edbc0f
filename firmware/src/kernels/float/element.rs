//! The floating-point weight types, as type parameters.

use forebay_shared::weight::WeightType;

use crate::kernels::WeightTile;
use crate::kernels::simd::{MAX_LANES, Simd};

/// A weight that widens exactly to `f32`.
pub trait Element: Copy + Default {
    /// Bytes of one weight.
    const BYTES: usize;
    /// Whether what is read has yet to be multiplied by its [`Scales`].
    const SCALED: bool = false;

    /// # Safety
    /// `S::LANES` weights must be readable at `from`, which need not be aligned.
    unsafe fn read<S: Simd>(s: S, from: *const u8) -> S::F;

    /// Up to `S::LANES` weights of `from`, then zeros.
    #[inline(always)]
    fn load_some<S: Simd>(s: S, from: &[u8]) -> S::F {
        let mut padded;
        let from = if from.len() < S::LANES * Self::BYTES {
            padded = [0; MAX_LANES * 4];
            padded[..from.len()].copy_from_slice(from);
            &padded[..]
        } else {
            from
        };
        // SAFETY: `from` is now at least a vector long.
        unsafe { Self::read(s, from.as_ptr()) }
    }
}

macro_rules! elements {
    ($($name:ident: $bytes:literal, $read:ident;)*) => {$(
        #[doc = concat!("`WeightType::", stringify!($name), "`.")]
        #[derive(Clone, Copy, Default)]
        pub struct $name;

        impl Element for $name {
            const BYTES: usize = $bytes;

            #[inline(always)]
            unsafe fn read<S: Simd>(s: S, from: *const u8) -> S::F {
                // SAFETY: the caller vouches for a vector of weights.
                unsafe { s.$read(from.cast()) }
            }
        }
    )*};
}

elements! {
    F32: 4, read;
    F16: 2, read_f16;
    Bf16: 2, read_bf16;
}

/// The levels of a Q8_0 KV cache, without their scales.
#[derive(Clone, Copy, Default)]
pub struct I8;

impl Element for I8 {
    const BYTES: usize = 1;

    #[inline(always)]
    unsafe fn read<S: Simd>(s: S, from: *const u8) -> S::F {
        // SAFETY: the caller vouches for a vector of levels.
        unsafe { s.read_i8(from.cast()) }
    }
}

/// `WeightType::Fp8`, and the same with other scales.
///
/// An E4M3 whose bits move into an F16 is 256 times too small, subnormals included, and [`Scales`]
/// makes up for that. The two codes for NaN, which no checkpoint holds, read as 480 and -480.
#[derive(Clone, Copy, Default)]
pub struct Fp8;

impl Fp8 {
    /// The F16 with the bits of `weight`.
    #[inline(always)]
    pub fn to_f16(weight: u8) -> u16 {
        (i16::from(weight as i8) << 7) as u16 & 0xbfff
    }
}

impl Element for Fp8 {
    const BYTES: usize = 1;
    const SCALED: bool = true;

    #[inline(always)]
    unsafe fn read<S: Simd>(s: S, from: *const u8) -> S::F {
        // The compiler vectorises this loop.
        let mut halves = [0; MAX_LANES];
        for lane in 0..S::LANES {
            // SAFETY: the caller vouches for a vector of weights.
            halves[lane] = Self::to_f16(unsafe { *from.add(lane) });
        }
        // SAFETY: `halves` has a value for each lane.
        unsafe { s.read_f16(halves.as_ptr()) }
    }
}

/// The row of scales that all FP8 weights of a tile share.
#[derive(Clone, Copy)]
pub struct Scales<'a> {
    bytes: &'a [u8],
    /// Bytes of one: 4 for F32, 2 for BF16, 1 for E8M0, 0 if there are none.
    size: usize,
}

impl<'a> Scales<'a> {
    /// Weights of a row that share a scale.
    pub const COLUMNS: usize = 128;

    pub fn of(w: WeightTile<'a>) -> Self {
        Self { bytes: w.scales, size: w.ty.block_scale_bytes() }
    }

    /// Those from `column` on.
    pub fn skip(self, column: usize) -> Self {
        Self { bytes: &self.bytes[column / Self::COLUMNS * self.size..], ..self }
    }

    /// The weights that `values`, read at `column`, stand for.
    #[inline(always)]
    pub fn apply<S: Simd, E: Element>(self, s: S, column: usize, values: S::F) -> S::F {
        if E::SCALED { s.mul(values, self.factor(s, column)) } else { values }
    }

    /// What scaled values that are read at `column` must be multiplied by.
    #[inline(always)]
    pub fn factor<S: Simd>(self, s: S, column: usize) -> S::F {
        let at = column / Self::COLUMNS;
        let bits = match self.size {
            0 if const { WeightType::Fp8PerTensor.is_in_image() } => 1.0_f32.to_bits(),
            1 if const { WeightType::Fp8E8m0.is_in_image() } => u32::from(self.bytes[at]) << 23,
            2 => u32::from(u16::from_le_bytes(self.bytes.as_chunks().0[at])) << 16,
            _ => u32::from_le_bytes(self.bytes.as_chunks().0[at]),
        };
        s.splat(256.0 * f32::from_bits(bits))
    }
}

/// Evaluates `$body` with `$E` as the [`Element`] of the weight type `$ty`.
macro_rules! with_element {
    ($ty:expr, |$E:ident| $body:expr) => {
        with_element!($ty, $E, $body, F32 => F32, F16 => F16, Bf16 => Bf16, Fp8 | Fp8Bf16 | Fp8PerTensor | Fp8E8m0 => Fp8)
    };
    ($ty:expr, $E:ident, $body:expr, $($($variant:ident)|* => $name:ident),*) => {
        match $ty {
            $($(forebay_shared::weight::WeightType::$variant)|*
                if const { $($crate::image::has_float_kernels(forebay_shared::weight::WeightType::$variant))||* } =>
            {
                type $E = $crate::kernels::float::$name;
                $body
            })*
            _ => $crate::image::not_in_image(),
        }
    };
}
pub(in crate::kernels) use with_element;

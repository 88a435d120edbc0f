//! The floating-point weight types, as type parameters.

use crate::kernels::simd::{MAX_LANES, Simd};

/// A weight that widens exactly to `f32`.
pub trait Element: Copy + Default {
    /// Bytes of one weight.
    const BYTES: usize;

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

/// Evaluates `$body` with `$E` as the [`Element`] of the weight type `$ty`.
macro_rules! with_element {
    ($ty:expr, |$E:ident| $body:expr) => {
        with_element!($ty, $E, $body, F32 F16 Bf16)
    };
    ($ty:expr, $E:ident, $body:expr, $($name:ident)*) => {
        match $ty {
            $(forebay_shared::weight::WeightType::$name => {
                type $E = $crate::kernels::float::$name;
                $body
            })*
            other => panic!("{other} is not a floating-point type"),
        }
    };
}
pub(in crate::kernels) use with_element;

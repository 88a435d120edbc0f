//! Manual loop unrolling, so that accumulators stay in registers in a build for size.

/// Whether the kernels trade speed for size.
pub const COMPACT: bool = cfg!(feature = "compact");

/// `for $i in 0..$count`, along one side of a register block.
macro_rules! across {
    ($i:ident in $count:ident $body:block) => {
        #[cfg(not(feature = "compact"))]
        for $i in 0..$count $body
        #[cfg(feature = "compact")]
        $crate::kernels::compact::across!($i, $count, $body, 0 1 2 3 4 5);
    };
    ($i:ident, $count:ident, $body:block, $($index:literal)*) => {{
        const { assert!($count <= [$($index),*].len()) };
        $(if const { $index < $count } {
            let $i: usize = $index;
            $body
        })*
    }};
}
pub(super) use across;

/// A block of zeros, made without a loop.
#[inline(always)]
pub fn zeros<S: super::simd::Simd, const M: usize, const N: usize>(_: S) -> [[S::F; N]; M] {
    // SAFETY: a vector is floats, and all zeros is a float.
    unsafe { core::mem::zeroed() }
}

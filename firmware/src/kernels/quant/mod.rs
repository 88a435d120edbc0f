//! GEMM and GEMV with block-quantized weights, by integer dot products.
//!
//! Every type is read as runs of [`RUN`] small integers, with a scale and perhaps a minimum for
//! each run or half run. Activations are rounded to 8 bits in runs of the same length.
//!
//! The vector kernels keep one weight row in each lane, whatever the number of activation rows.
//! [`formats`] and [`low_bit`] unpack blocks into a [`panel`], [`micro`] multiplies panels, and
//! [`tiles`] holds the loops around the two.
//!
//! **Order of summation.** The integer sums are exact. An output starts from zero and takes in each
//! group of weights that share a scale in turn: first its scaled sum, then its minimum's term.
//! [`WeightRun::accumulate`] defines the rounding, which is the same on every instruction set.

mod activations;
mod codebooks;
mod decoder;
mod formats;
mod fused;
mod low_bit;
mod micro;
mod panel;
mod reference;
mod routines;
mod tiles;

pub use activations::ActivationRun;
pub(super) use activations::pack;
pub use reference::{RunForm, WeightRun};
pub(crate) use reference::{decode, dot_bytes, reference};
#[cfg(all(feature = "bare", target_arch = "aarch64", target_feature = "neon"))]
pub(crate) use routines::wide_panel::WideUnpacker;
pub(super) use tiles::multiply;

/// Weights in a run.
pub const RUN: usize = 32;

/// The levels of IQ4_NL and IQ4_XS (`IQ4_NL.kvalues` in the `gguf` Python package).
pub(super) const IQ4_LEVELS: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Twice the values of E2M1, the element of MXFP4 and NVFP4 (OCP Microscaling Formats 1.0).
pub(super) const E2M1_DOUBLED: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

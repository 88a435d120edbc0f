//! Products with quantized weights, by integer dot products.
//!
//! Every type is read as runs of [`RUN`] small integers, with a scale and perhaps a minimum for
//! each run or half run. Activations are rounded to 8 bits in runs of the same length.

mod activations;
mod reference;

pub(super) use activations::pack;
pub(super) use reference::{decode, reference};

/// Weights in a run.
const RUN: usize = 32;

/// The levels of IQ4_NL and IQ4_XS (`IQ4_NL.kvalues` in the `gguf` Python package).
const IQ4_LEVELS: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Twice the values of E2M1, the element of MXFP4 (OCP Microscaling Formats 1.0).
const E2M1_DOUBLED: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

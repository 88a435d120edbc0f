//! Segmented products and layers of experts, forward and backward, on any board.
//!
//! Weights and their gradients stay with the board between calls. Those that its HBM cannot hold
//! pass through it page by page, from the host's RAM or from a scratch file. [`Options`] chooses the
//! board, the caps and the two strategies; no cap changes a bit of any result.
//!
//! All arrays are dense and row-major. Sums are FP32.
//!
//! ```
//! use forebay::Options;
//! use forebay::training::{SegmentedGemm, Stack, Wanted};
//!
//! // Two experts, each with one output and two inputs. The first gets no row.
//! let weights = Stack::new([2, 1, 2], &[1.0f32, 2.0, 3.0, 4.0]);
//! let mut gemm = SegmentedGemm::new(&Options::default(), weights, 8)?;
//! let (x, offsets) = ([1.0, 0.0, 1.0, 1.0], [0, 0, 2]);
//! assert_eq!(gemm.forward(&x, &offsets)?, [3.0, 7.0]);
//!
//! let gradients = gemm.backward(&x, &offsets, &[1.0, 2.0], Wanted::ALL)?;
//! assert_eq!(gradients.input.unwrap(), [3.0, 4.0, 6.0, 8.0]);
//! assert_eq!(gemm.weight_gradient()?, [0.0, 0.0, 3.0, 2.0]);
//! # Ok::<(), forebay::Error>(())
//! ```
//!
//! [`Options`]: crate::Options

mod blueprint;
mod board;
mod element;
mod gemm;
mod layer;
#[cfg(test)]
mod tests;

pub use half::{bf16, f16};

pub use self::element::Element;
pub use self::gemm::SegmentedGemm;
pub use self::layer::{ExpertLayer, Router};
use crate::Error;

/// A matrix for each expert.
#[derive(Clone, Copy, Debug)]
pub struct Stack<'a, T> {
    shape: [usize; 3],
    values: &'a [T],
}

impl<'a, T> Stack<'a, T> {
    /// `shape` is `[E, N, K]`: the experts, then the outputs and the inputs of each.
    pub fn new(shape: [usize; 3], values: &'a [T]) -> Self {
        Self { shape, values }
    }
}

/// The gradients that a backward pass computes. It spends nothing on the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wanted {
    input: bool,
    weights: bool,
}

impl Wanted {
    /// The gradients of the input and, for a layer, of the router's logits.
    pub const INPUT: Self = Self { input: true, weights: false };
    /// The gradients of the weights, which stay with the board.
    pub const WEIGHTS: Self = Self { input: false, weights: true };
    /// Both [`INPUT`](Self::INPUT) and [`WEIGHTS`](Self::WEIGHTS).
    pub const ALL: Self = Self { input: true, weights: true };
}

/// What a backward pass hands to the step before it. Each is there only if it was [`Wanted`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Gradients<T> {
    /// In the shape of the input.
    pub input: Option<Vec<T>>,
    /// Of a layer, in the shape of its router's logits.
    pub router_logits: Option<Vec<f32>>,
}

fn check_length<T>(name: &str, values: &[T], shape: &[usize]) -> Result<(), Error> {
    let length = shape.iter().try_fold(1usize, |length, &size| length.checked_mul(size));
    if length == Some(values.len()) {
        return Ok(());
    }
    Err(Error::usage(format!(
        "{name} has {} values, and should have the shape {shape:?}",
        values.len()
    )))
}

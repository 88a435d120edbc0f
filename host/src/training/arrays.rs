//! The arrays that callers pass and get back, and the checks of their shapes.

use forebay_shared::program::MAX_EXPERTS;

use crate::Error;

/// The most outputs or inputs of an expert.
const MAX_SIZE: usize = 1 << 18;

/// A matrix for each expert.
#[derive(Clone, Copy, Debug)]
pub struct Stack<'a, T> {
    pub(super) shape: [usize; 3],
    pub(super) values: &'a [T],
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
    pub(super) input: bool,
    pub(super) weights: bool,
}

impl Wanted {
    /// The gradients of the input and, for a layer, of the router's logits.
    pub const INPUT: Self = Self { input: true, weights: false };
    /// The gradients of the weights, which stay with the board.
    pub const WEIGHTS: Self = Self { input: false, weights: true };
    /// Both [`INPUT`](Self::INPUT) and [`WEIGHTS`](Self::WEIGHTS).
    pub const ALL: Self = Self { input: true, weights: true };
}

/// What a backward pass hands to the layer before it. Each is there only if it was [`Wanted`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Gradients<T> {
    /// In the shape of the input.
    pub input: Option<Vec<T>>,
    /// Of a layer, in the shape of its router's logits.
    pub router_logits: Option<Vec<f32>>,
}

pub(super) fn check_length<T>(name: &str, values: &[T], shape: &[usize]) -> Result<(), Error> {
    let length = shape.iter().try_fold(1usize, |length, &size| length.checked_mul(size));
    if length == Some(values.len()) {
        return Ok(());
    }
    Err(Error::usage(format!(
        "{name} has {} values, and should have the shape {shape:?}",
        values.len()
    )))
}

/// Checks the shape of a stack: the experts, then the outputs and the inputs of each.
pub(super) fn check_shape(
    shape @ [experts, outputs, inputs]: [usize; 3],
) -> Result<[u32; 3], Error> {
    if shape.contains(&0) || experts > MAX_EXPERTS || outputs.max(inputs) > MAX_SIZE {
        return Err(Error::usage(format!(
            "weights cannot have the shape {shape:?}\ngive 1 to {MAX_EXPERTS} experts, of 1 to {MAX_SIZE} outputs and inputs"
        )));
    }
    Ok(shape.map(|size| size as u32))
}

//! Training of MoE experts on any board: a segmented (grouped) GEMM and a whole expert layer, each
//! with a forward pass, a backward pass and an SGD step. Each is a graph, which is planned,
//! verified and run like a model's.
//!
//! Weights and their gradients stay with the board between calls. Those that its HBM cannot hold
//! pass through it page by page, from the host's RAM or from a spill file. [`Options`] chooses the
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

mod arrays;
mod element;
mod gemm;
mod layer;
mod parameters;
#[cfg(test)]
mod tests;
mod trainer;

pub use half::{bf16, f16};

pub use self::arrays::{Gradients, Stack, Wanted};
pub use self::element::Element;
pub use self::gemm::SegmentedGemm;
pub use self::layer::{ExpertLayer, Router};

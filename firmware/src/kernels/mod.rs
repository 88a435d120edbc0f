//! The compute kernels (GEMM, GEMV, dequantization, attention, norms): single-core, safe to call,
//! and unaware of pages, cores and boards.
//!
//! Weights may start at any byte address; packed activations are aligned to 4 bytes at least. A
//! kernel panics if the lengths of its slices disagree with its shapes.
//!
//! **The same bits.** On one instruction set an output never depends on the number of rows, the
//! tile, the scratch, the alignment or the [`Packing`]. `docs/kernels.md` gives each order of
//! summation.

// Register blocks are arrays indexed by constant ranges, which the compiler unrolls.
#![allow(clippy::needless_range_loop)]
// Only the scalar kernels are reached where no vector instruction set is implemented.
#![cfg_attr(
    not(any(target_arch = "x86_64", all(target_arch = "aarch64", target_feature = "neon"))),
    allow(unused)
)]

mod attention;
mod attention_phases;
#[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
mod bfmmla;
mod compact;
mod elementwise;
mod float;
mod gradient;
#[cfg(all(target_arch = "arm", feature = "bare"))]
mod helium;
mod isa;
mod kv_q8;
mod lookahead;
mod matmul;
mod mla;
mod pool;
pub(crate) mod quant;
mod recurrent;
#[cfg(all(target_arch = "riscv64", target_os = "none"))]
mod rvv;
mod simd;
mod sparse;
mod strided;
mod weight_tile;

pub(crate) use attention::BlockScores;
pub use attention::{KvBlock, Softmax};
pub(crate) use attention_phases::SeenBlocks;
pub(crate) use compact::COMPACT;
pub use elementwise::Activation;
pub(crate) use elementwise::nan_unless_finite;
pub use float::Shape;
pub use gradient::{Destination, Factor, Orientation, round_to_bf16};
pub(crate) use gradient::{GradientGemm, StridedFactor};
pub use isa::{Isa, Kernels};
pub use matmul::{Packing, TileRows};
pub use mla::LatentQueries;
pub use recurrent::Delta;
pub use sparse::Candidate;
pub(crate) use strided::Strided;
pub use weight_tile::WeightTile;

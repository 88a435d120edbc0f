//! Admin commands: self-tests, firmware updates and fault injection.

use serde::{Deserialize, Serialize};

use super::{GemmLayout, Table};
use crate::program::{OpKind, OpKinds};
use crate::weight::WeightType;

/// One page of an image, as it lies in the tables.
pub type ImagePage = [u32; crate::flash::PAGE / 4];

/// A command that is answered by [`Event::Done`](super::Event::Done).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AdminCommand {
    /// Answer with this number.
    Echo(u32),
    /// Run a kernel test on the operands at the start of SRAM, and answer with the ticks that they
    /// took.
    Exercise(KernelTest),
    /// Answer with the most stack that any core has used, in bytes.
    MeasureStack,
    /// Start an update with the image header that is this table's one page.
    BeginImage(Table<ImagePage>),
    /// Write the next pages of the payload.
    AppendImage(Table<ImagePage>),
    /// Read the image back, and have the next boot try it.
    SealImage,
    /// Keep the image that is on trial, if its payload has this checksum.
    ConfirmImage(u32),
    /// Inject a fault, to prove that the cause reaches the host.
    Provoke(InjectedFault),
}

/// A family of kernels to try. The firmware's `selftest` module gives each its shapes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum KernelTest {
    /// The SRAM allocators.
    Allocators,
    /// RMSNorm and LayerNorm.
    Norms,
    /// Both pairings of RoPE.
    Rope,
    /// The pointwise functions.
    Activations,
    /// The KV cache, and attention over it.
    Attention,
    /// Multi-head latent attention (MLA).
    LatentAttention,
    /// The short convolution and Gated DeltaNet.
    Recurrences,
    /// The GEMM and the gate of a backward pass.
    Gradients,
    /// Dequantizes weights.
    Decode {
        /// Their `WeightType`.
        type_code: u32,
    },
    /// GEMM or GEMV with weights stored `[N, K]`.
    Product {
        /// Their `WeightType`.
        type_code: u32,
        /// Rows of activations.
        rows: u8,
    },
    /// GEMM or GEMV with weights stored `[K, N]`.
    Transposed {
        /// Their `WeightType`.
        type_code: u32,
    },
    /// A GEMM of any shape, with the packing of its activations, on the cores or the matrix engine.
    Gemm {
        /// The weights' `WeightType`.
        type_code: u32,
        /// How the operands are stored.
        layout: GemmLayout,
        /// `M`, `N` and `K`.
        shape: [u16; 3],
        /// Whether the matrix engine multiplies.
        on_engine: bool,
        /// Whether that keeps the weights in its own memory.
        pinned: bool,
    },
    /// A Q8_0 KV cache, and attention over it.
    KvQ8_0,
}

impl KernelTest {
    /// The operations whose kernels it tries. An image with none of them lacks the test.
    pub const fn operations(self) -> OpKinds {
        match self {
            Self::Allocators | Self::Norms | Self::Activations | Self::Decode { .. } => {
                OpKinds::ALL
            }
            Self::Rope => const { OpKinds::of(&[OpKind::Rope]) },
            Self::Attention => const { OpKinds::of(&[OpKind::Attention]) },
            Self::KvQ8_0 => const { OpKinds::of(&[OpKind::KvQ8_0]) },
            Self::LatentAttention => const { OpKinds::of(&[OpKind::LatentAttention]) },
            Self::Recurrences => const { OpKinds::of(&[OpKind::Convolve, OpKind::DeltaRule]) },
            Self::Gradients => OpKinds::TRAINING,
            Self::Product { .. } | Self::Gemm { layout: GemmLayout::Nt, .. } => {
                const { OpKinds::of(&[OpKind::MatMul, OpKind::MatMulHeads, OpKind::ExpertMatMul]) }
            }
            Self::Transposed { .. } | Self::Gemm { .. } => {
                const {
                    OpKinds::of(&[
                        OpKind::MatMulTransposed,
                        OpKind::MatMulHeads,
                        OpKind::ExpertMatMulKn,
                        OpKind::ExpertMatMulTransposed,
                        OpKind::ExpertWeightGradient,
                    ])
                }
            }
        }
    }

    /// The type of its weights, if it has any and the code is known.
    pub const fn weight_type(self) -> Option<WeightType> {
        match self {
            Self::Decode { type_code }
            | Self::Product { type_code, .. }
            | Self::Transposed { type_code }
            | Self::Gemm { type_code, .. } => WeightType::from_code(type_code),
            _ => None,
        }
    }
}

/// A way to fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum InjectedFault {
    /// Panic.
    Panic,
    /// Execute an illegal instruction.
    Trap,
    /// Recurse without end.
    StackOverflow,
    /// Read an address that the description does not name. This and the next two need an MMU.
    StrayRead,
    /// Write to the firmware's code.
    WriteToCode,
    /// Execute a word of the stack.
    JumpToData,
}

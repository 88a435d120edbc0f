//! Weight types (floats and block quantization), packed activation formats, and KV block sizes.
//!
//! Block sizes are those of the GGUF format (`GGML_QUANT_SIZES` in the `gguf` Python package).

use core::fmt;
use core::ops::Range;

use crate::image;

/// Declares the types with their one table of facts.
macro_rules! weight_types {
    ($($(#[$doc:meta])* $variant:ident = $code:literal, $name:literal,
       $weights:literal in $bytes:literal + $scale_bytes:literal, $format:ident;)*) => {
        /// The encoding of a weight tensor. The codes are stored in programs, so they never change.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[repr(u32)]
        pub enum WeightType {
            $($(#[$doc])* $variant = $code,)*
        }

        const _: () = { $(assert!(usize::is_power_of_two($weights));)* };

        impl WeightType {
            /// Every type.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The type that a program's code stands for.
            pub const fn from_code(code: u32) -> Option<Self> {
                match code {
                    $($code => Some(Self::$variant),)*
                    _ => None,
                }
            }

            /// The name that file formats and people use.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// Weights in one block. A row is a whole number of blocks.
            #[inline]
            pub const fn block_weights(self) -> usize {
                match self {
                    $(Self::$variant => $weights,)*
                }
            }

            /// Bytes of one block, without scales that lie in a tensor of their own.
            #[inline]
            pub const fn block_bytes(self) -> usize {
                match self {
                    $(Self::$variant => $bytes,)*
                }
            }

            /// Bytes that one block has in a second tensor of scales; 0 for most types.
            #[inline]
            pub const fn block_scale_bytes(self) -> usize {
                match self {
                    $(Self::$variant => $scale_bytes,)*
                }
            }

            /// The form in which activations are multiplied with this type.
            #[inline]
            pub const fn activation_format(self) -> ActivationFormat {
                match self {
                    $(Self::$variant => ActivationFormat::$format,)*
                }
            }
        }
    };
}

weight_types! {
    /// IEEE single precision.
    F32 = 0, "F32", 1 in 4 + 0, F32;
    /// IEEE half precision.
    F16 = 1, "F16", 1 in 2 + 0, F32;
    /// The upper half of an `f32`.
    Bf16 = 2, "BF16", 1 in 2 + 0, Bf16;
    /// 8 bits and a scale.
    Q8_0 = 3, "Q8_0", 32 in 34 + 0, Block32;
    /// 4 bits and a scale.
    Q4_0 = 4, "Q4_0", 32 in 18 + 0, Block32;
    /// 4 bits, a scale and a minimum.
    Q4_1 = 5, "Q4_1", 32 in 20 + 0, Block32;
    /// 5 bits and a scale.
    Q5_0 = 6, "Q5_0", 32 in 22 + 0, Block32;
    /// 5 bits, a scale and a minimum.
    Q5_1 = 7, "Q5_1", 32 in 24 + 0, Block32;
    /// 2 bits, in 16 groups with a scale and a minimum each.
    Q2K = 8, "Q2_K", 256 in 84 + 0, Block32;
    /// 3 bits, in 16 groups with a scale each.
    Q3K = 9, "Q3_K", 256 in 110 + 0, Block32;
    /// 4 bits, in 8 groups with a scale and a minimum each.
    Q4K = 10, "Q4_K", 256 in 144 + 0, Block32;
    /// 5 bits, in 8 groups with a scale and a minimum each.
    Q5K = 11, "Q5_K", 256 in 176 + 0, Block32;
    /// 6 bits, in 16 groups with a scale each.
    Q6K = 12, "Q6_K", 256 in 210 + 0, Block32;
    /// 4-bit indices into a fixed table, and a scale.
    Iq4Nl = 13, "IQ4_NL", 32 in 18 + 0, Block32;
    /// The indices of IQ4_NL, in 8 groups with a scale each.
    Iq4Xs = 14, "IQ4_XS", 256 in 136 + 0, Block32;
    /// 4-bit floats and a power of two, as GGUF stores them.
    Mxfp4 = 15, "MXFP4", 32 in 17 + 0, Block32;
    /// MXFP4 as safetensors store it: neighbours share a byte, and the scales are a second tensor.
    Mxfp4Split = 16, "MXFP4 (split)", 32 in 16 + 1, Block32;
    /// 11-bit indices into a codebook of 8 ternary weights, in 8 groups with a scale each.
    Iq1S = 17, "IQ1_S", 256 in 50 + 0, Block32;
    /// The indices of IQ1_S, in 16 groups with a scale each.
    Iq1M = 18, "IQ1_M", 256 in 56 + 0, Block32;
    /// 8-bit indices into a codebook of 8 magnitudes, and signs.
    Iq2Xxs = 19, "IQ2_XXS", 256 in 66 + 0, Block32;
    /// 9-bit indices into a codebook of 8 magnitudes, and signs.
    Iq2Xs = 20, "IQ2_XS", 256 in 74 + 0, Block32;
    /// 10-bit indices into a codebook of 8 magnitudes, and signs.
    Iq2S = 21, "IQ2_S", 256 in 82 + 0, Block32;
    /// 8-bit indices into a codebook of 4 magnitudes, and signs.
    Iq3Xxs = 22, "IQ3_XXS", 256 in 98 + 0, Block32;
    /// 9-bit indices into a codebook of 4 magnitudes, and signs.
    Iq3S = 23, "IQ3_S", 256 in 110 + 0, Block32;
    /// E4M3 floats, times an F32 from a second tensor for each 128 rows by 128 columns.
    Fp8 = 24, "FP8", 128 in 128 + 4, F32;
    /// The same with scales in BF16.
    Fp8Bf16 = 25, "FP8 (BF16 scales)", 128 in 128 + 2, F32;
    /// compressed-tensors' `pack-quantized`: 4 bits, of which neighbours share a byte, and a BF16
    /// from a second tensor.
    Int4 = 26, "INT4", 32 in 16 + 2, Block32;
    /// The same with scales in F16.
    Int4F16 = 27, "INT4 (F16 scales)", 32 in 16 + 2, Block32;
    /// 4-bit floats, in 4 groups with an E4M3 scale each, as GGUF stores them. The tensor's global
    /// scale multiplies the result of a GEMM.
    Nvfp4 = 28, "NVFP4", 64 in 36 + 0, Block32;
    /// NVFP4 as safetensors store it: neighbours share a byte, and the scales are a second tensor.
    Nvfp4Split = 29, "NVFP4 (split)", 32 in 16 + 2, Block32;
    /// E4M3 floats with only a global scale, which multiplies the result of a GEMM.
    Fp8PerTensor = 30, "FP8 (per tensor)", 128 in 128 + 0, F32;
    /// FP8 with a power of two, in E8M0, for each 128 rows by 128 columns.
    Fp8E8m0 = 31, "FP8 (E8M0 scales)", 128 in 128 + 1, F32;
}

impl WeightType {
    /// Whether [this build](crate::image) holds the type.
    #[inline]
    pub const fn is_in_image(self) -> bool {
        image::WEIGHT_TYPES.contains(self)
    }

    /// Bytes of a row of `columns` weights, without separate scales.
    #[inline]
    pub const fn row_bytes(self, columns: usize) -> usize {
        self.blocks_in(columns) * self.block_bytes()
    }

    /// The same for a row of an embedding table, or `None` if no row has this width. Only the GEMM
    /// kernels need FP8 with a global scale to come in whole blocks.
    #[inline]
    pub const fn lookup_row_bytes(self, columns: usize) -> Option<usize> {
        if const { Self::Fp8PerTensor.is_in_image() } && matches!(self, Self::Fp8PerTensor) {
            return Some(columns);
        }
        if columns.is_multiple_of(self.block_weights()) {
            Some(self.row_bytes(columns))
        } else {
            None
        }
    }

    /// Bytes of the row of separate scales that a row of `columns` weights uses.
    #[inline]
    pub const fn row_scale_bytes(self, columns: usize) -> usize {
        self.blocks_in(columns) * self.block_scale_bytes()
    }

    /// A shift and no division, because a GEMV asks for each few rows.
    #[inline]
    const fn blocks_in(self, columns: usize) -> usize {
        columns >> self.block_weights().trailing_zeros()
    }

    /// Rows of weights that share one row of separate scales. A part of a matrix that is used as a
    /// weight of its own starts at a multiple of this.
    pub const fn rows_per_scale(self) -> usize {
        match self {
            Self::Fp8 | Self::Fp8Bf16 => 128,
            Self::Fp8E8m0 if const { Self::Fp8E8m0.is_in_image() } => 128,
            _ => 1,
        }
    }

    /// The bytes of the tensor of scales that these rows of `columns` weights use.
    pub const fn scale_span(self, rows: Range<usize>, columns: usize) -> Range<u64> {
        let shared = self.rows_per_scale();
        let row_bytes = self.row_scale_bytes(columns) as u64;
        (rows.start / shared) as u64 * row_bytes..rows.end.div_ceil(shared) as u64 * row_bytes
    }

    /// Whether each weight is a floating-point number of its own.
    pub const fn is_float(self) -> bool {
        self.block_weights() == 1
    }
}

impl fmt::Display for WeightType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A form of packed activations. One packed row serves every weight type that shares its format.
///
/// The bytes inside a packed row are up to the kernels; only its size is agreed here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u32)]
pub enum ActivationFormat {
    /// Unrounded, for F32, F16 and FP8 weights.
    F32 = 0,
    /// For BF16 weights: rounded to BF16 only where the CPU multiplies BF16 itself.
    Bf16 = 1,
    /// Integers with a scale for each 32.
    Block32 = 2,
}

impl ActivationFormat {
    /// The format that a program's code stands for.
    pub fn from_code(code: u32) -> Option<Self> {
        [Self::F32, Self::Bf16, Self::Block32].into_iter().find(|&format| format as u32 == code)
    }

    /// Bytes of one packed row of `columns` activations, on any instruction set. A multiple of 64.
    pub const fn packed_row_bytes(self, columns: usize) -> usize {
        let bytes = match self {
            Self::F32 | Self::Bf16 => columns.next_multiple_of(32) * 4,
            Self::Block32 => columns.next_multiple_of(32) * 2,
        };
        // Rows a multiple of 1 KiB apart would compete for a few sets of the cache.
        if bytes.is_multiple_of(1024) { bytes + 64 } else { bytes }
    }
}

/// Positions in one block of the KV cache. Attention folds whole blocks at absolute positions, so
/// this number is part of every result.
pub const KV_BLOCK_POSITIONS: usize = 32;

/// Bytes that one KV head has in one block: its keys and its values, in F16.
pub const fn kv_head_block_bytes(head_dim: usize) -> usize {
    2 * KV_BLOCK_POSITIONS * head_dim * 2
}

/// Bytes of one block of an MLA KV cache of latents, each `width` values in F16.
pub const fn latent_block_bytes(width: usize) -> usize {
    KV_BLOCK_POSITIONS * width * 2
}

//! The instruction sets, and the run-time dispatch between them.

use forebay_shared::weight::WeightType;

use super::simd;

/// An instruction set that the kernels are written for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Isa {
    /// Plain Rust, for any CPU: the reference.
    Scalar,
    /// x86-64 with AVX2, FMA and F16C.
    Avx2,
    /// x86-64 with AVX-512 F, BW, DQ and VL. Quantized weights use the AVX2 kernels.
    Avx512,
    /// AVX-512 with the VNNI integer dot product.
    Avx512Vnni,
    /// AVX-512 with VNNI and the BF16 dot product, for which activations are rounded to BF16.
    Avx512Bf16,
    /// AArch64.
    Neon,
    /// AArch64 with the integer dot product.
    NeonDot,
    /// AArch64 with the dot product and BFMMLA, for which activations are rounded to BF16.
    NeonBf16,
    /// 64-bit RISC-V with version 1.0 of the vector extension, on bare metal.
    Rvv,
    /// Armv8.1-M with the M-profile vector extension. Only the bare-metal runtime for 32-bit Arm
    /// has this variant, since programs for other targets match on all of them.
    #[cfg(all(target_arch = "arm", feature = "bare"))]
    Helium,
}

impl Isa {
    /// Every instruction set; within an architecture, the slowest first.
    pub const ALL: &[Self] = &[
        Self::Scalar,
        Self::Avx2,
        Self::Avx512,
        Self::Avx512Vnni,
        Self::Avx512Bf16,
        Self::Neon,
        Self::NeonDot,
        Self::NeonBf16,
        Self::Rvv,
        #[cfg(all(target_arch = "arm", feature = "bare"))]
        Self::Helium,
    ];

    /// The name that people use.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Scalar => "scalar",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
            Self::Avx512Vnni => "avx512-vnni",
            Self::Avx512Bf16 => "avx512-bf16",
            Self::Neon => "neon",
            Self::NeonDot => "neon-dot",
            Self::NeonBf16 => "neon-bf16",
            Self::Rvv => "rvv",
            #[cfg(all(target_arch = "arm", feature = "bare"))]
            Self::Helium => "helium",
        }
    }

    /// Whether it multiplies weights of this type with matrix instructions.
    pub const fn has_matrix_unit_for(self, ty: WeightType) -> bool {
        matches!((self, ty), (Self::Avx512Bf16 | Self::NeonBf16, WeightType::Bf16))
    }

    /// The instruction set with this [`name`](Self::name).
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|isa| isa.name() == name)
    }
}

/// The kernels of one instruction set. Holding one proves that the CPU has the instructions.
#[derive(Clone, Copy, Debug)]
pub struct Kernels {
    isa: Isa,
    pub(super) floats: Floats,
    pub(super) integers: Integers,
    #[cfg(target_arch = "x86_64")]
    pub(super) bf16: Option<simd::Avx512Bf16>,
    #[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
    pub(super) bfmmla: Option<super::bfmmla::Bfmmla>,
    /// It takes over the GEMMs from the scalar kernels.
    #[cfg(all(target_arch = "riscv64", target_os = "none"))]
    pub(super) rvv: Option<super::rvv::Rvv>,
    /// It takes over the GEMMs from the scalar kernels.
    #[cfg(all(target_arch = "arm", feature = "bare"))]
    pub(super) helium: Option<super::helium::Helium>,
}

/// The vectors that floating-point kernels run on.
#[derive(Clone, Copy, Debug)]
pub(super) enum Floats {
    Scalar,
    #[cfg(target_arch = "x86_64")]
    Avx2(simd::Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(simd::Avx512<false>),
    #[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
    Neon(simd::Neon<false>),
}

/// The vectors that quantized GEMMs run on.
#[derive(Clone, Copy, Debug)]
pub(super) enum Integers {
    Scalar,
    #[cfg(target_arch = "x86_64")]
    Avx2(simd::Avx2),
    #[cfg(target_arch = "x86_64")]
    Vnni(simd::Avx512<true>),
    #[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
    Neon(simd::Neon<false>),
    #[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
    NeonDot(simd::Neon<true>),
}

/// Evaluates `$body` with `$s` as the vector token of `$kernels`, or `$scalar` if it has none.
macro_rules! with_vectors {
    ($kernels:expr, |$s:ident| $body:expr, else $scalar:expr) => {
        match $kernels.floats {
            $crate::kernels::isa::Floats::Scalar => $scalar,
            #[cfg(target_arch = "x86_64")]
            $crate::kernels::isa::Floats::Avx2($s) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::kernels::isa::Floats::Avx512($s) => $body,
            #[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
            $crate::kernels::isa::Floats::Neon($s) => $body,
        }
    };
}
pub(super) use with_vectors;

/// Evaluates `$body`, compiled for the instruction set of `$kernels`, with `$s` as its token.
macro_rules! with_floats {
    ($kernels:expr, |$s:ident| $body:expr) => {
        $crate::kernels::isa::with_vectors!(
            $kernels,
            |$s| $crate::kernels::simd::enter!($s, $body),
            else {
                let $s = $crate::kernels::simd::Scalar;
                $body
            }
        )
    };
}
pub(super) use with_floats;

impl Kernels {
    /// The kernels that any CPU can run.
    pub const SCALAR: Self = Self {
        isa: Isa::Scalar,
        floats: Floats::Scalar,
        integers: Integers::Scalar,
        #[cfg(target_arch = "x86_64")]
        bf16: None,
        #[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
        bfmmla: None,
        #[cfg(all(target_arch = "riscv64", target_os = "none"))]
        rvv: None,
        #[cfg(all(target_arch = "arm", feature = "bare"))]
        helium: None,
    };

    /// The fastest kernels that this CPU can run.
    pub fn best() -> Self {
        Isa::ALL.iter().rev().find_map(|&isa| Self::new(isa)).unwrap_or(Self::SCALAR)
    }

    /// The kernels of `isa`, if this CPU has it.
    pub fn new(isa: Isa) -> Option<Self> {
        let mut kernels = Self { isa, ..Self::SCALAR };
        (kernels.floats, kernels.integers) = match isa {
            Isa::Scalar => (Floats::Scalar, Integers::Scalar),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => simd::Avx2::detect().map(|s| (Floats::Avx2(s), Integers::Avx2(s)))?,
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => {
                (Floats::Avx512(simd::Avx512::detect()?), Integers::Avx2(simd::Avx2::detect()?))
            }
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Vnni | Isa::Avx512Bf16 => {
                if isa == Isa::Avx512Bf16 {
                    kernels.bf16 = Some(simd::Avx512Bf16::detect()?);
                }
                (Floats::Avx512(simd::Avx512::detect()?), Integers::Vnni(simd::Avx512::detect()?))
            }
            #[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
            Isa::Neon => simd::Neon::detect().map(|s| (Floats::Neon(s), Integers::Neon(s)))?,
            #[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
            Isa::NeonDot | Isa::NeonBf16 => {
                if isa == Isa::NeonBf16 {
                    kernels.bfmmla = Some(super::bfmmla::Bfmmla::detect()?);
                }
                (Floats::Neon(simd::Neon::detect()?), Integers::NeonDot(simd::Neon::detect()?))
            }
            #[cfg(all(target_arch = "riscv64", target_os = "none"))]
            Isa::Rvv => {
                kernels.rvv = Some(super::rvv::Rvv::detect()?);
                (Floats::Scalar, Integers::Scalar)
            }
            #[cfg(all(target_arch = "arm", feature = "bare"))]
            Isa::Helium => {
                kernels.helium = Some(super::helium::Helium::detect()?);
                (Floats::Scalar, Integers::Scalar)
            }
            _ => return None,
        };
        Some(kernels)
    }

    /// The same kernels, with vector instructions in place of matrix ones.
    #[must_use]
    pub fn without_matrix_unit(self) -> Self {
        match self.isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Bf16 => Self { isa: Isa::Avx512Vnni, bf16: None, ..self },
            #[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
            Isa::NeonBf16 => Self { isa: Isa::NeonDot, bfmmla: None, ..self },
            _ => self,
        }
    }

    /// The instruction set in use.
    pub fn isa(&self) -> Isa {
        self.isa
    }
}

//! The instruction sets, and the choice between them.

use super::simd::Scalar;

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
        }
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
}

/// The vectors that floating-point kernels run on.
#[derive(Clone, Copy, Debug)]
pub(super) enum Floats {
    Scalar(Scalar),
}

/// Evaluates `$body`, compiled for the instruction set of `$kernels`, with `$s` as its token.
macro_rules! with_floats {
    ($kernels:expr, |$s:ident| $body:expr) => {
        match $kernels.floats {
            $crate::kernels::isa::Floats::Scalar($s) => $crate::kernels::simd::enter!($s, $body),
        }
    };
}
pub(super) use with_floats;

impl Kernels {
    const SCALAR: Self = Self { isa: Isa::Scalar, floats: Floats::Scalar(Scalar) };

    /// The fastest kernels that this CPU can run.
    pub fn best() -> Self {
        Isa::ALL.iter().rev().find_map(|&isa| Self::new(isa)).unwrap_or(Self::SCALAR)
    }

    /// The kernels of `isa`, if this CPU has it.
    pub fn new(isa: Isa) -> Option<Self> {
        (isa == Isa::Scalar).then_some(Self::SCALAR)
    }

    /// The instruction set in use.
    pub fn isa(&self) -> Isa {
        self.isa
    }
}

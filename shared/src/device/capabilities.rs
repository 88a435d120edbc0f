//! What a board can do: its image's operations and weight types, and its matrix engine.
//!
//! The board states these beside its descriptor. The host plans by them, and never by a name.

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use crate::weight::{ActivationFormat, WeightType};

/// A set of weight types.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable, Serialize, Deserialize)]
#[repr(transparent)]
pub struct WeightTypes(u64);

impl WeightTypes {
    /// No type.
    pub const NONE: Self = Self(0);
    /// Every type.
    pub const ALL: Self = Self::of(WeightType::ALL);
    /// Those that a bare-metal image holds only if its description lists them.
    pub const OPTIONAL: Self = Self::of(&[
        WeightType::Int4,
        WeightType::Int4F16,
        WeightType::Nvfp4,
        WeightType::Nvfp4Split,
        WeightType::Fp8PerTensor,
        WeightType::Fp8E8m0,
    ]);
    /// Those of a bare-metal image whose description lists none.
    pub const DEFAULT: Self = Self(Self::ALL.0 & !Self::OPTIONAL.0);

    /// These types.
    pub const fn of(types: &[WeightType]) -> Self {
        match types {
            [] => Self::NONE,
            [first, rest @ ..] => Self(1 << *first as u32 | Self::of(rest).0),
        }
    }

    /// The types whose activations have this format.
    pub fn with_format(format: ActivationFormat) -> Self {
        Self::ALL.iter().filter(|ty| ty.activation_format() == format).collect()
    }

    /// The types in either set.
    #[must_use]
    pub const fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// Whether `ty` is one of them.
    pub const fn contains(self, ty: WeightType) -> bool {
        self.0 >> ty as u32 & 1 == 1
    }

    /// The types, in the order of their codes.
    pub fn iter(self) -> impl Iterator<Item = WeightType> {
        WeightType::ALL.iter().copied().filter(move |&ty| self.contains(ty))
    }
}

impl FromIterator<WeightType> for WeightTypes {
    fn from_iter<I: IntoIterator<Item = WeightType>>(types: I) -> Self {
        types.into_iter().fold(Self::NONE, |set, ty| set.union(Self::of(&[ty])))
    }
}

/// How the operands of `out[M, N] = activations x weights` are stored, named as in BLAS.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum GemmLayout {
    /// Activations `[M, K]` and weights `[N, K]`: a linear layer, dense or of an expert.
    Nt,
    /// Activations `[M, K]` and weights `[K, N]`: GPT-2's layers, and `dX = dY W`.
    Nn,
    /// Activations `[K, M]` and F32 "weights" `[K, N]`: `dW = dY^T X`.
    Tn,
}

impl GemmLayout {
    /// Every layout.
    pub const ALL: &[Self] = &[Self::Nt, Self::Nn, Self::Tn];
}

/// What a matrix engine takes. Start from [`new`](Self::new), and set the fields that differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
#[non_exhaustive]
pub struct EngineCapabilities {
    name: [u8; 16],
    /// For each [`GemmLayout`].
    types: [WeightTypes; 3],
    /// The bytes of weights that it can keep in a memory of its own, from one step to the next.
    pub memory_bytes: u64,
    /// How many cores may drive it at once, each through the queue of its own number.
    pub queues: u32,
    /// The fewest rows of activations that are worth sending. Fewer stay on the cores.
    pub min_rows: u32,
    /// The largest `M` of one GEMM.
    pub max_m: u32,
    /// The largest `N` of one GEMM.
    pub max_n: u32,
    /// The longest rows of [`GemmLayout::Nt`] weights. Those are never split along `K`.
    pub max_k: u32,
    /// It is fastest when `M` is a multiple of this. It takes any.
    pub m_multiple: u32,
    /// It is fastest when `N` is a multiple of this. It takes any.
    pub n_multiple: u32,
    /// Each operand starts on a multiple of this many bytes: a power of two, up to 64.
    pub alignment: u32,
    /// The scratch that it borrows from the core for each GEMM.
    pub workspace_bytes: u32,
    /// Any of the constants [`READS_HBM`](Self::READS_HBM) and
    /// [`OWN_FLOAT_ORDER`](Self::OWN_FLOAT_ORDER).
    pub flags: u32,
}

impl EngineCapabilities {
    /// It reads operands wherever the cores can. Without this, DMA first brings them to SRAM.
    pub const READS_HBM: u32 = 1;
    /// It sums float weights in an order, or with a rounding, of its own. Quantized weights give
    /// the cores' bits on every engine.
    pub const OWN_FLOAT_ORDER: u32 = 2;

    /// An engine with one queue, which takes tiles of any shape from SRAM and no weight type yet.
    /// The name is for people, and is cut to 16 bytes.
    pub fn new(name: &str) -> Self {
        Self {
            name: core::array::from_fn(|index| name.as_bytes().get(index).copied().unwrap_or(0)),
            queues: 1,
            min_rows: 1,
            max_m: u32::MAX,
            max_n: u32::MAX,
            max_k: u32::MAX,
            m_multiple: 1,
            n_multiple: 1,
            alignment: 1,
            flags: Self::OWN_FLOAT_ORDER,
            ..Self::zeroed()
        }
    }

    /// The same engine, which takes these types in this layout.
    #[must_use]
    pub fn with_types(mut self, layout: GemmLayout, types: WeightTypes) -> Self {
        self.types[layout as usize] = types;
        self
    }

    /// Its name.
    pub fn name(&self) -> &str {
        super::Descriptor::text(&self.name)
    }

    /// The weight types that it takes in a layout.
    pub fn types(&self, layout: GemmLayout) -> WeightTypes {
        self.types[layout as usize]
    }

    /// Whether it multiplies such weights, with sums of `k` terms.
    pub fn takes(&self, layout: GemmLayout, ty: WeightType, k: u32) -> bool {
        self.types(layout).contains(ty) && (layout != GemmLayout::Nt || k <= self.max_k)
    }

    /// Whether one of the flags is set.
    pub fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }
}

/// What a board's image was built with, and what its hardware adds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
#[non_exhaustive]
pub struct Capabilities {
    /// Bit `n % 64` of word `n / 64` stands for the operation of kind `n`.
    pub operations: [u64; 2],
    /// The types that its kernels decode.
    pub weight_types: WeightTypes,
    /// The types that its cores multiply with matrix instructions.
    pub matrix_instructions: WeightTypes,
    /// Zeros if it has no matrix engine.
    engine: EngineCapabilities,
}

impl Capabilities {
    /// A board with this engine, and nothing else yet.
    pub fn new(engine: Option<EngineCapabilities>) -> Self {
        Self { engine: engine.unwrap_or(Zeroable::zeroed()), ..Self::zeroed() }
    }

    /// Whether its image has the operation of this kind.
    pub fn has_operation(&self, kind: u32) -> bool {
        self.operations.get(kind as usize / 64).is_some_and(|bits| bits >> (kind % 64) & 1 == 1)
    }

    /// Its matrix engine.
    pub fn engine(&self) -> Option<&EngineCapabilities> {
        (self.engine.queues > 0).then_some(&self.engine)
    }
}

/// Why a DMA transfer or a matrix engine's GEMM did not finish.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum HardwareFault {
    /// It was still busy when the firmware gave up.
    #[error("it hung")]
    Timeout,
    /// The device has reset, or left the bus.
    #[error("the device was lost")]
    DeviceLost,
    /// It could not get the memory that it needs.
    #[error("it ran out of memory")]
    OutOfMemory,
    /// Any other cause, with the hardware's own status.
    #[error("it reported status {0:#x}")]
    Status(u32),
    /// It checks itself, and cannot give the cores' bits for these weights.
    #[error("its results differ from the cores'")]
    WrongResults,
}

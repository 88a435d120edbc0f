//! Sets of kinds of operations.

use super::OpKind;

/// A set of kinds of operations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OpKinds(u128);

impl OpKinds {
    /// No operation.
    pub const NONE: Self = Self(0);
    /// Every operation.
    pub const ALL: Self = Self::of(OpKind::ALL);
    /// Those that a bare-metal image holds only if its description lists them.
    pub const OPTIONAL: Self = Self::of(&[
        OpKind::ScaleByPosition,
        OpKind::MixStreams,
        OpKind::HyperGates,
        OpKind::Compress,
        OpKind::GroupRopeTable,
        OpKind::RopeTail,
        OpKind::Clamp,
        OpKind::HashRoute,
        OpKind::SqrtSoftplus,
        OpKind::ExpertMatMulKn,
        OpKind::IndexTopK,
        OpKind::SparseAttention,
        OpKind::Concatenate,
        OpKind::DilatedConvolve,
        OpKind::DotGate,
        OpKind::UnweightedNorm,
        OpKind::Scale,
        OpKind::SoftCap,
        OpKind::ScaleRoutes,
        OpKind::ExpertScale,
    ]);
    /// Those of a bare-metal image whose description lists none.
    pub const DEFAULT: Self = Self::ALL.without(Self::OPTIONAL);
    /// Those of the backward pass and the SGD step, which need the firmware's `training` feature.
    pub const TRAINING: Self = Self::of(&[
        OpKind::Scatter,
        OpKind::ExpertMatMulTransposed,
        OpKind::ExpertWeightGradient,
        OpKind::GateGradient,
        OpKind::RouteGradient,
        OpKind::Descend,
    ]);

    /// These kinds.
    pub const fn of(kinds: &[OpKind]) -> Self {
        match kinds {
            [] => Self::NONE,
            [first, rest @ ..] => Self(1 << *first as u32 | Self::of(rest).0),
        }
    }

    /// The kinds in either set.
    #[must_use]
    pub const fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// The kinds that are not in `other`.
    #[must_use]
    pub const fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// Whether `kind` is one of them.
    pub const fn contains(self, kind: OpKind) -> bool {
        self.0 >> kind as u32 & 1 == 1
    }

    /// Whether the sets have a kind in common.
    pub const fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    /// The kinds, in the order in which they are declared.
    pub fn iter(self) -> impl Iterator<Item = OpKind> {
        OpKind::ALL.iter().copied().filter(move |&kind| self.contains(kind))
    }

    /// The known kinds among [`Capabilities::operations`](crate::device::Capabilities::operations).
    pub const fn from_words([low, high]: [u64; 2]) -> Self {
        Self(((high as u128) << 64 | low as u128) & Self::ALL.0)
    }

    /// As [`Capabilities::operations`](crate::device::Capabilities::operations) holds them.
    pub const fn to_words(self) -> [u64; 2] {
        [self.0 as u64, (self.0 >> 64) as u64]
    }
}

impl FromIterator<OpKind> for OpKinds {
    fn from_iter<I: IntoIterator<Item = OpKind>>(kinds: I) -> Self {
        kinds.into_iter().fold(Self::NONE, |set, kind| set.union(Self::of(&[kind])))
    }
}

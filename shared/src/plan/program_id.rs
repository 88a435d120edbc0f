//! Numbers the programs of a plan: each model has one for decode and one for prefill, and a
//! training graph has one for each of its phases.

/// Which of a model's two programs. They share their operations and differ in their buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProgramKind {
    /// Few rows: decode, batches and speculation.
    Decode,
    /// Many rows: a chunk of a prompt.
    Prefill,
}

/// A program's place among a chip's programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct ProgramId(u32);

impl ProgramId {
    const PER_MODEL: usize = 2;

    /// The program of this kind for the plan's model number `model`.
    pub const fn new(model: usize, kind: ProgramKind) -> Self {
        Self((Self::PER_MODEL * model + kind as usize) as u32)
    }

    /// A model's decode program, which also stands for what its programs share.
    pub const fn decode(model: usize) -> Self {
        Self::new(model, ProgramKind::Decode)
    }

    /// A model's prefill program.
    pub const fn prefill(model: usize) -> Self {
        Self::new(model, ProgramKind::Prefill)
    }

    /// Phase number `phase` of a graph that has phases. Such a graph is alone in its plan, and its
    /// programs have no [`model`](Self::model) or [`kind`](Self::kind).
    pub const fn phase(phase: usize) -> Self {
        Self(phase as u32)
    }

    /// A model's programs, in the plan's order.
    pub const fn of_model(model: usize) -> [Self; Self::PER_MODEL] {
        [Self::decode(model), Self::prefill(model)]
    }

    /// The programs of a plan of `models` models, in the plan's order.
    pub fn all(models: usize) -> impl ExactSizeIterator<Item = Self> {
        (0..Self::PER_MODEL * models).map(|index| Self(index as u32))
    }

    /// The model that it computes.
    pub const fn model(self) -> usize {
        self.index() / Self::PER_MODEL
    }

    /// Which of its model's programs it is.
    pub const fn kind(self) -> ProgramKind {
        match self.index() % Self::PER_MODEL {
            0 => ProgramKind::Decode,
            _ => ProgramKind::Prefill,
        }
    }

    /// Its index into [`ChipPlan::programs`](super::ChipPlan::programs).
    pub const fn index(self) -> usize {
        self.0 as usize
    }

    /// Its bit in a set of programs.
    pub const fn bit(self) -> u32 {
        1 << self.0
    }
}

//! What a plan has to respect.

use forebay_shared::plan::ExecutionResidency;

/// Budgets and shapes. `None` leaves a choice to the planner.
#[derive(Clone, Debug)]
pub struct PlanRequest {
    /// The cap on everything together.
    pub memory: u64,
    pub sram: Option<u64>,
    pub hbm: Option<u64>,
    pub host_cache: Option<u64>,
    pub residency: Option<ExecutionResidency>,
    /// On all machines together. Each machine has as many, and a `memory` of its own.
    pub chips: u32,
    pub machines: u32,
    /// On each chip.
    pub cores: u32,
    pub context: Option<u32>,
    /// Where it is known, no default context is longer than the longest sequence.
    pub longest_sequence: Option<u32>,
    /// Where it is known, no chunk is longer than the longest prompt.
    pub longest_prompt: Option<u32>,
    /// Sequences that exist at one time.
    pub sequences: u32,
    /// Rows of one step that may want a result.
    pub outputs: u32,
    pub optional: OptionalCapacity,
    pub host: HostShare,
}

/// Room for work that saves passes. A run that asks for none pays for none.
#[derive(Clone, Copy, Debug, Default)]
pub struct OptionalCapacity {
    /// Further results of a step, for guessed tokens. They repay their memory only while weights
    /// stream, and a tight budget gets fewer.
    pub outputs: u32,
    /// Marks in recurrent state, for later prompts to go on from. Guesses bring them in any case.
    pub snapshots: bool,
}

/// The part of [`PlanRequest::memory`] that the plan does not place.
#[derive(Clone, Copy, Debug, Default)]
pub struct HostShare {
    /// The host's process and the board's.
    pub processes: u64,
    /// What the tokenizer keeps during the run.
    pub tokenizer: u64,
    /// What it takes while it loads, before the device has any memory.
    pub tokenizer_peak: u64,
}

/// A cap that a plan can run into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    Memory,
    Sram,
    Hbm,
    HostCache,
}

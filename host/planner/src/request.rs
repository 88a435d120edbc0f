//! What the planner is asked: the graphs, and the budgets and shapes that their plan must respect.

use forebay_shared::plan::ExecutionResidency;

use crate::graph::Graph;

/// One model among those that a board is to hold.
#[derive(Clone, Copy, Debug)]
pub struct Workload<'a> {
    /// What it computes.
    pub graph: &'a Graph,
    /// The number that the graph's file 0 has among the files of all the models.
    pub first_file: u32,
    /// The longest sequence that the model was made for.
    pub max_positions: u32,
    /// A draft model (for speculative decoding) runs many times for each pass of its model, so all
    /// its weights must be pinned. A draft with the `first_file` 0 is the model's own
    /// multi-token-prediction (MTP) head. It shares the pages of the weights that both have, and its
    /// experts are paged like the model's.
    pub is_draft: bool,
}

impl Workload<'_> {
    pub(super) fn is_mtp_head(&self) -> bool {
        self.is_draft && self.first_file == 0
    }

    /// What a plan calls one of this model's tensors.
    pub(super) fn name_of(&self, tensor: &str) -> String {
        format!("{}{tensor}", if self.is_draft { "draft." } else { "" })
    }
}

/// Budgets and shapes. `None` leaves a choice to the planner.
#[derive(Clone, Debug)]
pub struct PlanRequest {
    /// The cap on all that the run takes of the host's RAM.
    pub memory: u64,
    /// The cap on each chip's SRAM.
    pub sram: Option<u64>,
    /// The cap on each chip's HBM.
    pub hbm: Option<u64>,
    /// The cap on the pages in the host's RAM.
    pub host_cache: Option<u64>,
    /// Which tiers may hold weights.
    pub residency: Option<ExecutionResidency>,
    /// On all machines together. Each machine has as many, and a `memory` of its own.
    pub chips: u32,
    /// The MPI ranks.
    pub machines: u32,
    /// On each chip.
    pub cores: u32,
    /// The most tokens in a sequence.
    pub context: Option<u32>,
    /// Where it is known, no default context is longer than the longest sequence.
    pub longest_sequence: Option<u32>,
    /// Where it is known, no chunk is longer than the longest prompt.
    pub longest_prompt: Option<u32>,
    /// The largest batch: sequences that exist at one time.
    pub sequences: u32,
    /// Rows of one step that may want a result. In a training graph every row does.
    pub outputs: u32,
    /// Room for speculation and the prefix cache.
    pub optional: OptionalCapacity,
    /// What the host's processes need.
    pub host: HostShare,
    /// What the board's memory is like, beyond the sizes of its banks.
    pub board: BoardMemory,
}

/// A board's memory. By default the host sets it aside from its own RAM, in the plan's sizes.
#[derive(Clone, Copy, Debug, Default)]
pub struct BoardMemory {
    /// The room for each chip's programs and page table, where that is fixed.
    pub table_bytes: Option<u64>,
    /// Whether a bounce buffer has taken a quarter of the tables before that.
    pub has_bounce_buffer: bool,
    /// The sizes of SRAM and HBM, where those are fixed.
    pub bank_bytes: Option<[u64; 2]>,
    /// Whether its banks are its own, as a card's are, and so no part of [`PlanRequest::memory`].
    pub has_own_banks: bool,
}

/// Room for work that saves passes. A run that asks for none pays for none.
#[derive(Clone, Copy, Debug, Default)]
pub struct OptionalCapacity {
    /// Further results of a step, for draft tokens or scoring. They repay their memory only while
    /// weights stream, and a tight budget gets fewer.
    pub outputs: u32,
    /// Further results of a step while weights are resident, for scoring. A plan has them only if
    /// it gives up nothing for them.
    pub spare_outputs: u32,
    /// Snapshots of recurrent state and of sliding windows, for the prefix cache. Draft tokens bring
    /// the former in any case.
    pub snapshots: bool,
    /// Where a step has results for draft tokens, the host keeps an n-gram index of each sequence's
    /// positions beyond this many.
    pub ngram_index_after: Option<u32>,
}

impl OptionalCapacity {
    /// What an n-gram index takes for each position.
    pub const NGRAM_INDEX_BYTES: u64 = 5;

    pub(super) fn ngram_index_bytes(&self, context: u32, sequences: u32, outputs: u32) -> u64 {
        let after = self.ngram_index_after.filter(|_| outputs > sequences).unwrap_or(u32::MAX);
        Self::NGRAM_INDEX_BYTES * u64::from(context.saturating_sub(after)) * u64::from(sequences)
    }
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
    /// The cap on the host's RAM.
    Memory,
    /// The cap on each chip's SRAM.
    Sram,
    /// The cap on each chip's HBM.
    Hbm,
    /// The cap on the pages in the host's RAM.
    HostCache,
    /// The room in each chip's tables.
    Tables,
}

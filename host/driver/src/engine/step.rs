//! The inputs of a step (one forward pass), and the data of its collectives.

use std::ops::Range;
use std::sync::Arc;

use forebay_shared::device::{BranchRow, SequenceRun};
use forebay_shared::plan::ProgramId;
use forebay_shared::program::{ExpertKernel, ExpertSet};
use serde::{Deserialize, Serialize};

/// One of the sequences that the plan has room for. All start empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SequenceId {
    /// The model's place among the plan's workloads.
    pub model: usize,
    /// The sequence slot, below [`Plan::max_sequences`](forebay_shared::plan::Plan::max_sequences).
    pub slot: u32,
}

/// One sequence's share of a batch.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct BatchEntry<'a> {
    /// The sequence to extend.
    pub sequence: SequenceId,
    /// The tokens to append. Never empty.
    pub tokens: &'a [u32],
    /// How many of the last tokens want logits.
    pub outputs: usize,
    /// The parent of each of the last tokens, which are [branch rows](Self::with_branches).
    pub parents: &'a [usize],
}

impl<'a> BatchEntry<'a> {
    /// Appends `tokens` to `sequence`, and asks for the logits of the last `outputs` of them.
    pub fn new(sequence: SequenceId, tokens: &'a [u32], outputs: usize) -> Self {
        Self { sequence, tokens, outputs, parents: &[] }
    }

    /// Makes the tokens a tree, for speculative decoding. The last `parents.len()` of them are
    /// branch rows: each follows the earlier token whose index `parents` gives, and gets the bits
    /// that it would get in a chain. Only the other tokens, the *trunk*, are appended.
    ///
    /// A batch has room for [`max_branch_rows`](super::Engine::max_branch_rows).
    pub fn with_branches(self, parents: &'a [usize]) -> Self {
        Self { parents, ..self }
    }

    pub(super) fn trunk(&self) -> &'a [u32] {
        &self.tokens[..self.tokens.len() - self.parents.len()]
    }

    /// For each token, the number of its ancestors in the entry.
    pub(super) fn depths(&self) -> Vec<usize> {
        let mut depths = Vec::from_iter(0..self.trunk().len());
        self.parents.iter().for_each(|&parent| depths.push(depths[parent] + 1));
        depths
    }
}

/// A step of a training graph, which runs one of its phases.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PhaseInput {
    /// The rows of each buffer.
    pub rows: u32,
    /// The experts that have rows. Only their weights are paged in.
    pub experts: ExpertSet,
    /// The kernels that multiply by them.
    pub kernel: ExpertKernel,
}

impl PhaseInput {
    /// A phase over `rows` rows, which are routed to `experts`.
    pub fn new(rows: u32, experts: ExpertSet, kernel: ExpertKernel) -> Self {
        Self { rows, experts, kernel }
    }
}

/// A step as the device's tables hold it, with the tokens, which stay on the host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct StepInput {
    pub program: ProgramId,
    pub runs: Vec<SequenceRun>,
    pub branches: Vec<BranchRow>,
    /// The rows that want a result.
    pub outputs: Vec<u32>,
    /// The sequences' KV block tables.
    pub blocks: Vec<u32>,
    /// Their tables in the window pool, at the same offsets. Empty if the model has none.
    pub window_blocks: Vec<u32>,
    /// The KV blocks that have been freed since the model's last step, and are still free.
    pub freed_blocks: Vec<u32>,
    /// The same in the window pool.
    pub freed_window_blocks: Vec<u32>,
    pub tokens: Vec<u32>,
    /// For each run, the tokens before it that n-gram tables hash. Empty if the model has none.
    pub earlier_tokens: Vec<Vec<u32>>,
    /// The position of each token.
    pub positions: Vec<u32>,
    /// All rows of the graph's first input, then of its second. They stay on this machine.
    #[serde(skip)]
    pub values: Arc<[f32]>,
    /// For a training graph, which has no sequences.
    pub phase: Option<PhaseInput>,
}

impl StepInput {
    pub fn new(program: ProgramId) -> Self {
        Self {
            program,
            runs: vec![],
            branches: vec![],
            outputs: vec![],
            blocks: vec![],
            window_blocks: vec![],
            freed_blocks: vec![],
            freed_window_blocks: vec![],
            tokens: vec![],
            earlier_tokens: vec![],
            positions: vec![],
            values: Arc::default(),
            phase: None,
        }
    }

    /// The positions of all rows, as ranges of consecutive ones.
    pub fn position_ranges(&self) -> impl Iterator<Item = Range<u32>> + Clone {
        let ranges = self.positions.chunk_by(|&earlier, &later| earlier + 1 == later);
        ranges.map(|range| range[0]..range[0] + range.len() as u32)
    }

    /// The number of rows that want a result.
    pub fn output_rows(&self) -> u32 {
        self.phase.map_or(self.outputs.len() as u32, |phase| phase.rows)
    }
}

/// One chip's contribution to one round of an all-reduce or all-gather.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Packet {
    pub chip: u32,
    pub round: u32,
    pub bytes: Vec<u8>,
}

/// One chip's columns of one result.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct ResultShard {
    pub first_column: usize,
    pub values: Vec<f32>,
}

//! What the engine keeps for each model of a plan, and how a batch becomes a step.

use forebay_planner::Planned;
use forebay_planner::graph::{LookupKey, PageSetKind};
use forebay_shared::device::{BranchRow, MAX_BRANCH_ROWS};
use forebay_shared::plan::{Chip, Plan, ProgramId};
use forebay_shared::program::{Op, OpKind, PageSetId, Tables, View};

use super::chip::RunningChip;
use super::error::EngineError;
use super::schedule;
use super::sequences::Sequences;
use super::state::StateSets;
use super::step::{BatchEntry, StepInput};
use super::window::Windows;

pub(super) struct LoadedModel {
    /// Its place among the plan's workloads.
    index: usize,
    pub sequences: Sequences,
    /// For each of this machine's chips.
    pub state: Vec<StateSets>,
    /// The rows of the embedding, on all chips together.
    vocabulary: u32,
    /// The most tokens that one of its n-gram tables hashes, if it has any.
    ngram_order: Option<usize>,
    /// The width of all its inputs together.
    pub input_columns: usize,
    pub max_branch_rows: usize,
    /// The value that its steps leave for the host, beside their results.
    pub export: Option<View>,
}

impl LoadedModel {
    /// This machine is rank 0, so its `own_chips` are the plan's first.
    pub fn new(planned: &Planned, index: usize, own_chips: &[RunningChip]) -> Self {
        let chips = planned.plan.chips.iter().zip(&planned.shards);
        let program = ProgramId::decode(index).index();
        let chips = chips.map(|(chip, shards)| (chip.program(program), &shards[index].sets));
        let state = chips
            .clone()
            .take(own_chips.len())
            .map(|(program, sets)| StateSets::new(sets, &program));
        let state: Vec<_> = state.collect();
        let inputs = chips.clone().take(1).flat_map(|(program, sets)| {
            let inputs = (0..).zip(sets).filter(|(_, set)| **set == PageSetKind::Input);
            inputs.filter_map(move |(id, _)| program.page_set(PageSetId(id)))
        });
        let input_columns = inputs.map(|set| schedule::columns(&set)).sum();
        let table_ends = chips.flat_map(|(program, sets)| {
            sets.iter().filter_map(move |&set| match set {
                PageSetKind::Lookup { table, key: LookupKey::Token, first_row } => {
                    Some(first_row + program.weight(table)?.rows)
                }
                _ => None,
            })
        });
        let count = planned.plan.max_sequences();
        let has_snapshots = state[0].has_snapshots(count);
        let windows = state[0].longest_window().map(|(window, cache)| {
            let tables = planned.plan.chips[0].plan.step.window_tables(window, &cache);
            Windows::new(window, tables.map(|_| cache.pages), count)
        });
        let sequences =
            Sequences::new(count, planned.context, windows, state[0].is_recurrent(), has_snapshots);
        let has_tree_attention = own_chips
            .iter()
            .all(|chip| chip.device.capabilities().has_operation(OpKind::TreeAttention as u32));
        let takes_only_chains = |op| matches!(op, Op::LatentAttention(_) | Op::SparseAttention(_));
        let ngram_tables = &planned.shards[0][index].ngram_tables;
        let ngram_order = ngram_tables.iter().map(|table| table.hash.multipliers.len()).max();
        let branch_rows = |chip: &Chip| {
            let takes_trees = has_tree_attention
                && ngram_order.is_none()
                && !state[0].is_recurrent()
                && !chip.program(program).ops().any(takes_only_chains);
            if takes_trees { chip.plan.step.branches().capacity() as usize } else { 0 }
        };
        let max_branch_rows =
            planned.plan.chips.iter().map(branch_rows).fold(MAX_BRANCH_ROWS, usize::min);
        let export = planned.plan.chips[0].program(program).ops().find_map(|op| match op {
            Op::Share(export) => Some(export.values),
            _ => None,
        });
        Self {
            index,
            export,
            max_branch_rows,
            ngram_order,
            sequences,
            state,
            input_columns,
            vocabulary: table_ends.max().unwrap_or(u32::MAX),
        }
    }

    /// Appends the batch's tokens to their sequences, and returns the step that computes them. A
    /// batch that is refused changes nothing.
    pub fn extend(
        &mut self,
        plan: &Plan,
        batch: &[BatchEntry<'_>],
    ) -> Result<StepInput, EngineError> {
        let rows = batch.iter().map(|entry| entry.tokens.len()).sum();
        let program = plan.program_for(self.index, rows);
        self.check(plan, batch)?;
        let outputs = batch.iter().map(|entry| entry.outputs).sum();
        for (what, asked, max) in
            [("rows", rows, plan.max_rows(program)), ("outputs", outputs, plan.max_outputs())]
        {
            if asked > max as usize {
                return Err(EngineError::BatchTooLarge { what, asked, max });
            }
        }

        let mut input = StepInput::new(program);
        for (index, entry) in batch.iter().enumerate() {
            if let Some(order) = self.ngram_order {
                let earlier = self.sequences.tokens(entry.sequence.slot);
                let first_hashed = (earlier.len() + 1).saturating_sub(order);
                input.earlier_tokens.push(earlier[first_hashed..].into());
            }
            let run = self.sequences.extend(entry, &mut input);
            input.runs.push(run);
            let branch = |&parent| BranchRow { run: index as u16, parent: parent as u16 };
            input.branches.extend(entry.parents.iter().map(branch));
            input.positions.extend(entry.depths().iter().map(|&it| run.first_position + it as u32));
            input.tokens.extend_from_slice(entry.tokens);
            let end = input.tokens.len();
            input.outputs.extend((end - entry.outputs..end).map(|row| row as u32));
        }
        self.sequences.report_freed(&mut input);
        Ok(input)
    }

    fn check(&self, plan: &Plan, batch: &[BatchEntry<'_>]) -> Result<(), EngineError> {
        let require = |holds: bool, rule| holds.then_some(()).ok_or(EngineError::BadBatch(rule));
        let branch_rows: usize = batch.iter().map(|entry| entry.parents.len()).sum();
        let rows: usize = batch.iter().map(|entry| entry.tokens.len()).sum();
        // A branch's record names its run and its parent in 16 bits.
        let max_branch_rows = if rows <= u16::MAX.into() { self.max_branch_rows } else { 0 };
        require(branch_rows <= max_branch_rows, "have no more branch rows than its model takes")?;
        for (at, entry @ &BatchEntry { sequence, tokens, outputs, parents }) in
            batch.iter().enumerate()
        {
            require(sequence.model == self.index, "be of one model")?;
            require(sequence.slot < plan.max_sequences(), "name sequences that the plan has")?;
            require(batch[..at].iter().all(|it| it.sequence != sequence), "name a sequence once")?;
            require(tokens.len() >= outputs.max(1), "have a token for each sequence and output")?;
            if let Some(&token) = tokens.iter().find(|&&token| token >= self.vocabulary) {
                return Err(EngineError::UnknownToken { token, last: self.vocabulary - 1 });
            }
            let mut branches = (tokens.len().saturating_sub(parents.len())..).zip(parents);
            require(
                branches.all(|(row, &parent)| parent < row),
                "have each parent before its branch row",
            )?;
            let depth = entry.depths().into_iter().max().unwrap_or(0);
            self.sequences.check_room(sequence.slot, depth + 1)?;
            let length = self.sequences.tokens(sequence.slot).len();
            require(
                self.sequences.rollback_length(sequence.slot, length) == length,
                "extend sequences that hold their sliding window",
            )?;
        }
        Ok(())
    }
}

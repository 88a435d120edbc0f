//! Keeps the MTP head's KV cache in step with the model's.
//!
//! A row of the head takes the model's hidden state at one position, and the token of the next. So
//! the states of a step wait here until its tokens are drawn, and enter the head before the next step.
//!
//! A position that the model has not computed here, as from a cache on disk, has no state. The head
//! skips it, which may cost draft tokens and changes no answer.

use std::iter;
use std::ops::Range;
use std::sync::Arc;

use forebay_driver::engine::{BatchEntry, Engine, EngineError};

use crate::scheduler::batch::ScheduledRequest;
use crate::scheduler::running::Running;
use crate::scheduler::slot::{DRAFT_MODEL, SequenceSlot, TARGET_MODEL};

/// How far the head has followed one request.
#[derive(Debug, Default)]
pub(in crate::scheduler) struct Followed {
    /// Whether all rows of the head's sequence are this request's.
    has_begun: bool,
    /// The positions whose states wait.
    positions: Range<usize>,
    /// The row of the first among the states.
    first_row: usize,
}

/// For each row of one of the head's sequences, the position of its hidden state. Rows of draft
/// tokens, which may follow those, have none.
#[derive(Clone, Default)]
struct Positions(Vec<Range<usize>>);

impl Positions {
    fn rows(&self) -> usize {
        self.0.iter().map(Range::len).sum()
    }

    fn end(&self) -> usize {
        self.0.last().map_or(0, |last| last.end)
    }

    fn push(&mut self, new: Range<usize>) {
        match self.0.last_mut() {
            Some(last) if last.end == new.start => last.end = new.end,
            _ => self.0.push(new),
        }
    }

    fn truncate(&mut self, mut rows: usize) {
        self.0.retain_mut(|run| {
            run.end = run.start + run.len().min(rows);
            rows -= run.len();
            run.end > run.start
        });
    }
}

/// The rows that the head's next step has for one sequence.
struct Backlog {
    slot: SequenceSlot,
    positions: Range<usize>,
    /// The token after each of those.
    tokens: Vec<u32>,
}

pub(in crate::scheduler) struct Feed {
    width: usize,
    /// Room for a whole step. It is allocated once, since the plan pays for it and a server's share
    /// of the heap does not.
    states: Arc<[f32]>,
    /// Indexed by sequence slot.
    held: Vec<Positions>,
    /// In the order of their states.
    backlog: Vec<Backlog>,
}

impl Feed {
    pub fn new(engine: &Engine) -> Self {
        let planned = engine.planned();
        let width = engine.export_width(TARGET_MODEL);
        Self {
            width,
            states: iter::repeat_n(0.0, planned.chunk as usize * width).collect(),
            held: vec![Positions::default(); planned.plan.max_sequences() as usize],
            backlog: Vec::new(),
        }
    }

    /// After a step of the model, whose buffers the next step overwrites.
    pub fn keep_states(
        &mut self,
        engine: &Engine,
        batch: &[ScheduledRequest],
        requests: &mut [Running],
    ) {
        let mut first_row = 0;
        for ScheduledRequest { request, rows, parents, .. } in batch {
            let Running { in_mtp_head, slot, .. } = &mut requests[*request];
            let end = engine.tokens(slot.sequence()).len();
            in_mtp_head.positions = end - (rows.len() - parents.len())..end;
            in_mtp_head.first_row = first_row;
            first_row += rows.len();
        }
        let states = Arc::make_mut(&mut self.states).chunks_mut(self.width).take(first_row);
        states.enumerate().for_each(|(row, state)| engine.read_export(row, state));
    }

    /// Makes a backlog of the states that were of accepted tokens, and rolls the head back over its
    /// draft tokens. The model must not have rolled back yet.
    pub fn follow(
        &mut self,
        engine: &mut Engine,
        requests: &mut [Running],
    ) -> Result<(), EngineError> {
        self.backlog.clear();
        let has_states = |running: &&mut Running| !running.in_mtp_head.positions.is_empty();
        let mut waiting: Vec<_> = requests.iter_mut().filter(has_states).collect();
        waiting.sort_by_key(|running| running.in_mtp_head.first_row);
        let mut rows = 0;
        for Running { in_mtp_head: followed, slot, tokens, .. } in waiting {
            let computed = std::mem::take(&mut followed.positions);
            if !std::mem::replace(&mut followed.has_begun, true) {
                self.take_prefix(engine, *slot, &tokens[..tokens.len().min(computed.start + 1)])?;
            }
            let held = &mut self.held[slot.0 as usize];
            held.truncate(engine.roll_back(slot.draft_sequence(), held.rows()));

            let in_model = engine.tokens(slot.sequence());
            let is_usable =
                |&at: &usize| at + 1 < tokens.len() && in_model.get(at) == tokens.get(at);
            let end = computed.start + computed.clone().take_while(is_usable).count();
            // After a rollback of recurrent state, the model computes positions a second time.
            let positions = computed.start.max(held.end())..end;
            if positions.is_empty() {
                continue;
            }
            let first = followed.first_row + positions.start - computed.start;
            let states = first * self.width..(first + positions.len()) * self.width;
            Arc::make_mut(&mut self.states).copy_within(states, rows * self.width);
            rows += positions.len();
            let tokens = tokens[positions.start + 1..=positions.end].to_vec();
            self.backlog.push(Backlog { slot: *slot, positions, tokens });
        }
        Ok(())
    }

    /// A sequence's place in the backlog, if its last row there has the last of `length` tokens.
    pub fn place_of(&self, slot: SequenceSlot, length: usize) -> Option<usize> {
        self.backlog.iter().position(|it| it.slot == slot && it.positions.end + 1 == length)
    }

    /// Runs the backlog, with a result for each place that `wants_logits`. Returns its rows.
    pub fn step(
        &mut self,
        engine: &mut Engine,
        wants_logits: impl Fn(usize) -> bool,
    ) -> Result<usize, EngineError> {
        let backlog = std::mem::take(&mut self.backlog);
        let entries = backlog.iter().enumerate().map(|(place, Backlog { slot, tokens, .. })| {
            BatchEntry::new(slot.draft_sequence(), tokens, wants_logits(place).into())
        });
        let rows: usize = backlog.iter().map(|it| it.tokens.len()).sum();
        engine.step_from(&Vec::from_iter(entries), rows * self.width, self.states.clone())?;
        backlog.into_iter().for_each(|it| self.held[it.slot.0 as usize].push(it.positions));
        Ok(rows)
    }

    /// Runs a backlog that no draft has run. Without a result, that ends with the head's attention.
    pub fn catch_up(&mut self, engine: &mut Engine) -> Result<(), EngineError> {
        if self.backlog.is_empty() { Ok(()) } else { self.step(engine, |_| false).map(drop) }
    }

    /// The head's side of the prefix cache: gives `slot` the most rows that any sequence has for
    /// `tokens`, the last of which is the first that the model has computed.
    fn take_prefix(
        &mut self,
        engine: &mut Engine,
        slot: SequenceSlot,
        tokens: &[u32],
    ) -> Result<(), EngineError> {
        let usable_rows = |source: SequenceSlot| {
            let positions = self.held[source.0 as usize].0.iter().cloned().flatten();
            let rows = positions.zip(engine.tokens(source.draft_sequence()));
            let agreeing = rows.take_while(|&(at, token)| tokens.get(at + 1) == Some(token));
            (engine.rollback_length(source.draft_sequence(), agreeing.count()), source)
        };
        let own = usable_rows(slot);
        let copyable = if engine.can_copy_prefixes(DRAFT_MODEL) { self.held.len() } else { 0 };
        let others = (0..copyable as u32).map(SequenceSlot).map(usable_rows);
        let (rows, source) = others.fold(own, |best, it| if it.0 > best.0 { it } else { best });
        if source != slot {
            engine.copy_prefix(source.draft_sequence(), slot.draft_sequence(), rows)?;
            self.held[slot.0 as usize] = self.held[source.0 as usize].clone();
        }
        self.held[slot.0 as usize].truncate(rows);
        Ok(())
    }
}

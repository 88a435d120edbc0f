//! Copies what a sequence carries from step to step: to another sequence, or to and from a file.

use forebay_planner::graph::PageSetKind;
use forebay_shared::plan::Program;
use forebay_shared::program::{PageId, PageSetId, PageSetRecord, Tables};

use super::{Engine, EngineError, SequenceId};
use crate::pager::{Pager, PagerError};

/// The page sets of one model that hold state.
pub(super) struct StateSets {
    caches: Vec<PageSetRecord>,
    recurrent: Vec<PageSetRecord>,
}

/// A page of state.
#[derive(Clone, Copy, Debug)]
pub struct StatePage {
    chip: usize,
    page: PageId,
    pub bytes: usize,
}

impl StateSets {
    pub fn new(kinds: &[PageSetKind], program: &Program<'_, [u32]>) -> Self {
        let sets = |is_wanted: fn(PageSetKind) -> bool| {
            let wanted = (0..).zip(kinds).filter(|(_, kind)| is_wanted(**kind));
            wanted.filter_map(|(id, _)| program.page_set(PageSetId(id))).collect()
        };
        Self {
            caches: sets(|kind| matches!(kind, PageSetKind::KvCache { .. })),
            recurrent: sets(|kind| kind == PageSetKind::Recurrent),
        }
    }

    pub fn is_recurrent(&self) -> bool {
        !self.recurrent.is_empty()
    }

    /// Whether the recurrent sets have pages beyond one for each of `sequences`.
    pub fn has_snapshots(&self, sequences: u32) -> bool {
        self.recurrent.iter().any(|set| set.pages > sequences)
    }
}

/// Page number `index` of each such set, on each chip.
fn across(
    chips: &[StateSets],
    sets: fn(&StateSets) -> &[PageSetRecord],
    index: u32,
) -> impl Iterator<Item = StatePage> {
    chips.iter().enumerate().flat_map(move |(chip, state)| {
        sets(state).iter().map(move |set| StatePage {
            chip,
            page: PageId(set.first_page.0 + index),
            bytes: set.page_bytes as usize,
        })
    })
}

impl Engine {
    pub fn is_recurrent(&self, model: usize) -> bool {
        self.models[model].state[0].is_recurrent()
    }

    /// The length that [`roll_back`](Self::roll_back) would leave.
    pub fn rollback_length(&self, sequence: SequenceId, length: usize) -> usize {
        self.models[sequence.model].sequences.rollback_length(sequence.slot, length)
    }

    /// Recurrent state has no earlier positions, and other machines' pages are out of reach.
    pub fn can_copy_prefixes(&self, model: usize) -> bool {
        !self.is_recurrent(model) && self.group.machines.count() == 1
    }

    /// Makes `to` hold the first `length` tokens of `from`.
    pub fn copy_prefix(
        &mut self,
        from: SequenceId,
        to: SequenceId,
        length: usize,
    ) -> Result<(), EngineError> {
        assert!(from != to && self.can_copy_prefixes(from.model));
        let tokens = self.tokens(from)[..length].to_vec();
        self.set_tokens(to, &tokens)?;
        let (mut pairs, mut bytes) =
            (self.state_pages(from).into_iter().zip(self.state_pages(to)), Vec::new());
        pairs.try_for_each(|(from, to)| {
            self.read_state(from, &mut bytes)?;
            self.write_state(to, &bytes)
        })
    }

    /// Makes a sequence hold `tokens` with no step. The caller then fills its state's pages.
    pub fn set_tokens(&mut self, sequence: SequenceId, tokens: &[u32]) -> Result<(), EngineError> {
        self.models[sequence.model].sequences.set_tokens(sequence, tokens)
    }

    /// All of a sequence's state: the recurrent pages, then the caches' from the first block on.
    pub fn state_pages(&self, sequence: SequenceId) -> Vec<StatePage> {
        let chips = &self.models[sequence.model].state;
        let (own, blocks) = self.models[sequence.model].sequences.pages(sequence.slot);
        let recurrent = across(chips, |it| &it.recurrent, own).filter(|_| !blocks.is_empty());
        recurrent
            .chain(blocks.iter().flat_map(|&block| across(chips, |it| &it.caches, block)))
            .collect()
    }

    pub fn read_state(&mut self, page: StatePage, into: &mut Vec<u8>) -> Result<(), EngineError> {
        into.resize(page.bytes, 0);
        self.when_settled(page, |pager| pager.read_state(page.page, into))
    }

    pub fn write_state(&mut self, page: StatePage, bytes: &[u8]) -> Result<(), EngineError> {
        assert_eq!(bytes.len(), page.bytes);
        self.when_settled(page, |pager| pager.write_state(page.page, bytes))
    }

    /// A failure leaves a sequence with a part of its state, so it breaks the engine like a step's.
    fn when_settled(
        &mut self,
        StatePage { chip, page, .. }: StatePage,
        copy: impl FnOnce(&mut Pager) -> Result<(), PagerError>,
    ) -> Result<(), EngineError> {
        if std::mem::replace(&mut self.is_broken, true) {
            return Err(EngineError::Broken);
        }
        self.group.wait_until(|group| {
            let pager = &mut group.chips[chip].pager;
            pager.make_room([page].into_iter()) && pager.is_settled()
        })?;
        copy(&mut self.group.chips[chip].pager)?;
        self.is_broken = false;
        Ok(())
    }
}

//! Which entries each row attends to, and so which blocks a sequence needs.
//!
//! The indices lie in a buffer and may be anything. One that names no entry of its row is skipped.

use core::ops::Range;

use forebay_shared::device::{Event, Failure};
use forebay_shared::program::{BlockSet, IndexTopK, PageSetRecord, Ratio, SparseAttention};
use forebay_shared::weight::KV_BLOCK_POSITIONS;

use crate::executor::fault::TaskError;
use crate::executor::input::Run;
use crate::executor::step::Step;
use crate::executor::worker::Core;
use crate::memory::Area;

const BLOCK: u32 = KV_BLOCK_POSITIONS as u32;

/// Of one sequence's rows.
pub(super) struct Selection<'a> {
    pub op: &'a SparseAttention,
    pub run: &'a Run,
    pub chosen: Option<Area<'a>>,
}

/// Of one row: the groups of entries that its indexer chose, then a range of entries.
pub(super) struct RowSelection<'a> {
    groups: &'a [u32],
    group: u32,
    tail: Range<u32>,
}

impl RowSelection<'_> {
    /// Those of its entries that lie `within`, in ascending order.
    pub fn entries(&self, within: Range<u32>) -> impl Iterator<Item = u32> {
        let Self { groups, group, ref tail } = *self;
        let first = groups.partition_point(|&index| index < within.start / group);
        let end = within.end.min(tail.start).div_ceil(group);
        let clip = move |some: Range<u32>| some.start.max(within.start)..some.end.min(within.end);
        let groups = groups[first..].iter().take_while(move |&&index| index < end);
        let ranges = groups.map(move |&index| index * group..(index + 1) * group);
        ranges.chain([tail.clone()]).flat_map(clip)
    }

    /// Whether the indexer met a score that is not finite.
    pub fn is_poisoned(&self) -> bool {
        self.groups.last() == Some(&IndexTopK::NO_ENTRY)
    }
}

impl<'a> Selection<'a> {
    pub fn ratio(&self) -> Ratio {
        Ratio(self.op.ratio)
    }

    pub fn of_row<'r, 'c: 'r>(
        &self,
        core: &mut Core<'c>,
        row: usize,
    ) -> Result<RowSelection<'r>, TaskError>
    where
        'a: 'r,
    {
        let position = self.run.positions.start + row as u32;
        let visible = self.ratio().visible(position);
        let Some(chosen) = self.chosen else {
            return Ok(RowSelection {
                groups: &[],
                group: 1,
                tail: self.oldest(position)..visible,
            });
        };
        let group = self.op.group;
        let complete = visible / group;
        let groups: &[u32] = core.read(chosen.row(row))?;
        let groups = &groups[..groups.len().min(complete as usize)];
        Ok(RowSelection { groups, group, tail: complete * group..visible })
    }

    /// From the oldest block that a row may attend to, to that of the last row.
    pub fn blocks(&self) -> Range<u32> {
        let positions = &self.run.positions;
        self.oldest(positions.start) / BLOCK..positions.end.div_ceil(BLOCK)
    }

    /// Those of `blocks` that the run writes or attends to. Where the host would not know them, and
    /// has some to fetch, it is told.
    pub fn announce(
        &self,
        step: &mut Step<'_, '_>,
        cache: &PageSetRecord,
        blocks: Range<u32>,
    ) -> Result<BlockSet, Failure> {
        let start = self.run.positions.start;
        let own = if self.op.skips_blocks(start) { start / BLOCK } else { 0 };
        let earlier = blocks.start..own.clamp(blocks.start, blocks.end);
        let mut needed = BlockSet::default();
        (earlier.end..blocks.end).for_each(|block| needed.insert(block - blocks.start));
        if earlier.is_empty() {
            return Ok(needed);
        }

        let ratio = self.ratio();
        step.workers.run_serial(|core| {
            (0..self.run.rows.len()).try_for_each(|row| {
                let mut core = core.frame();
                let selection = self.of_row(&mut core, row)?;
                for entry in selection.entries(ratio.in_blocks(earlier.clone())) {
                    needed.insert(ratio.locate(entry).0 - blocks.start);
                }
                Ok(())
            })
        })?;
        let input = step.input;
        let page = |block| input.block(self.run, cache, block).map(|wanted| wanted.page);
        for block in earlier {
            if !step.pages.is_present(page(block)?) {
                let event = Event::BlocksChosen { first: page(blocks.start)?, blocks: needed };
                step.pages.mailbox.send(&event)?;
                break;
            }
        }
        Ok(needed)
    }

    /// The start of the sliding window at `position`.
    fn oldest(&self, position: u32) -> u32 {
        if self.op.window == 0 { 0 } else { (position + 1).saturating_sub(self.op.window) }
    }
}

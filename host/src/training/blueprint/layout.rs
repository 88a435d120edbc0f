//! Gives a blueprint's scratch, buffers and pages their places, within the caps.

use std::ops::Range;

use forebay_planner::{MIN_STAGING_RING_PAGES, TableWriter};
use forebay_shared::device::ExchangeArea;
use forebay_shared::plan::{
    BLOCK_BYTES, BankPlan, Chip, ChipPlan, FrameRegion, PagePlacement, PagePlan, PlannedPage,
    ProgramHeader, StepTables,
};
use forebay_shared::program::{Bank, BufferId, BufferRecord, Op};
use forebay_shared::size::{KIB, Size};
use forebay_shared::verify::{self, VerifyError};

use super::{Blueprint, STAGING_RING_PAGES};
use crate::error::{Cause, Error};

const MAX_SCRATCH: u64 = 768 * KIB;

impl Blueprint<'_> {
    /// Gives everything a place, and has the verifier check the result.
    pub fn finish(&self) -> Result<Chip, Error> {
        let share = self.caps[0] / 4 * if self.bank() == Bank::SRAM { 1 } else { 3 };
        let mut scratch_bytes = MAX_SCRATCH.min(share / u64::from(self.cores)) / 64 * 64;
        loop {
            let chip = self.with_scratch(scratch_bytes)?;
            match verify::chip(chip.plan.clone(), &chip.words[..]) {
                Ok(_) => return Ok(chip),
                Err(VerifyError::Scratch { needs, .. }) => {
                    scratch_bytes = needs.next_multiple_of(64)
                }
                Err(error) => {
                    return Err(Error::usage(format!(
                        "the board cannot run these shapes: {error}"
                    )));
                }
            }
        }
    }

    fn with_scratch(&self, scratch_bytes: u64) -> Result<Chip, Error> {
        let all_scratch = scratch_bytes * u64::from(self.cores);
        let mut banks =
            [all_scratch, 0].map(|end| BankPlan { buffers: end, frames: end, bytes: end });
        let (index, elsewhere) =
            (self.bank().index(), if self.bank() == Bank::HBM { all_scratch } else { 0 });
        let memory =
            self.options.memory.or_else(forebay_os::limits::free_memory).unwrap_or(u64::MAX);
        let largest = self.pages.iter().map(PlannedPage::span_bytes).max().unwrap_or(0);

        let main = &mut banks[index];
        main.frames = (main.buffers + self.buffer_bytes).next_multiple_of(BLOCK_BYTES);
        let least = main.frames + MIN_STAGING_RING_PAGES * largest;
        let caps = [
            (["SRAM", "HBM"][index], self.caps[index], least),
            ("SRAM", self.caps[0], all_scratch),
            ("memory", memory, least + elsewhere),
        ];
        if let Some(&(tier, given, needs)) = caps.iter().find(|(_, given, needs)| needs > given) {
            let needs = Size(needs.next_multiple_of(KIB));
            return Err(
                Cause::TooSmall { rows: self.max_rows, tier, given: Size(given), needs }.into()
            );
        }
        let pages = self.house(
            main.frames..self.caps[index].min(memory - elsewhere),
            memory - elsewhere,
            largest,
        );
        main.bytes = pages.demand_window.offset + pages.demand_window.bytes;
        self.write_tables(banks, scratch_bytes as u32, pages).ok_or_else(|| {
            Error::usage("the board cannot number so many pages\ngive fewer or smaller experts")
        })
    }

    /// Pins what fits beside a window. The rest goes to the host, and then to a scratch file.
    fn house(&self, frames: Range<u64>, memory: u64, largest: u64) -> PagePlan {
        let mut pages = self.pages.clone();
        let (room, all) =
            (frames.end - frames.start, pages.iter().map(PlannedPage::span_bytes).sum::<u64>());
        let window = if all < room / BLOCK_BYTES * BLOCK_BYTES {
            BLOCK_BYTES
        } else {
            STAGING_RING_PAGES.min(room / largest) * largest
        };
        let on_host = self.options.host_cache.unwrap_or(u64::MAX).min(memory - frames.end);
        let (mut pinned, mut host_cache_bytes, mut spill_bytes) = (frames.start, 0, 0);
        for page in &mut pages {
            let bytes = page.span_bytes();
            let take = |end: &mut u64| std::mem::replace(end, *end + bytes);
            page.home = if pinned + bytes <= frames.end - window {
                PagePlacement::Device(self.bank(), take(&mut pinned))
            } else if host_cache_bytes + bytes <= on_host {
                PagePlacement::Host(take(&mut host_cache_bytes))
            } else {
                PagePlacement::Spill(take(&mut spill_bytes))
            };
        }
        let demand_window = FrameRegion { bank: self.bank(), offset: pinned, bytes: window };
        let [weight_window, expert_window, expert_cache] = [FrameRegion::EMPTY; 3];
        PagePlan {
            pages,
            weight_window,
            demand_window,
            expert_window,
            expert_cache,
            host_cache_bytes,
            spill_bytes,
        }
    }

    fn write_tables(
        &self,
        banks: [BankPlan; 2],
        scratch_bytes: u32,
        pages: PagePlan,
    ) -> Option<Chip> {
        let mut tables = TableWriter::default();
        let start = banks[self.bank().index()].buffers;
        let placed =
            self.buffers.iter().map(|it| BufferRecord { offset: start + it.offset, ..*it });
        let (buffers, weights) =
            (tables.write(&Vec::from_iter(placed))?, tables.write(&self.stacks)?);
        let (page_sets, constants) = (tables.write(&[])?, tables.write(&[])?);
        let programs = self.programs.iter().map(|ops| {
            Some(ProgramHeader {
                step_rows: 0,
                output_rows: self.max_rows,
                result: BufferId(0),
                ops: tables.write(&Vec::from_iter(ops.iter().map(Op::encode)))?,
                buffers,
                weights,
                page_sets,
                constants,
            })
        });
        let programs = programs.collect::<Option<_>>()?;
        let plan = ChipPlan {
            exchange: ExchangeArea::NONE,
            cores: self.cores,
            scratch_bytes,
            banks,
            programs,
            page_entries: tables.reserve(pages.pages.len())?,
            step: StepTables {
                runs: tables.reserve(0)?,
                blocks: tables.reserve(0)?,
                outputs: tables.reserve(self.max_rows as usize)?,
                op_starts: tables.reserve(self.programs.iter().map(Vec::len).max().unwrap_or(0))?,
            },
            page_returns: tables.reserve(pages.pages.len())?,
            table_words: tables.end.next_multiple_of(TableWriter::LINE_WORDS).try_into().ok()?,
        };
        Some(Chip { plan, words: tables.words, pages })
    }
}

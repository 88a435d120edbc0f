//! Reads routes: the one kind of buffer whose words are indices. Each is checked as it is copied.

use core::ops::Range;
use core::sync::atomic::{AtomicBool, Ordering};

use forebay_shared::device::Failure;
use forebay_shared::program::{Choice, ExpertSet, MAX_CHOICES, MAX_EXPERTS, Segments, View};

use crate::executor::parallel_for::Workers;
use crate::executor::step::Operands;
use crate::executor::tiles::Tiles;
use crate::executor::worker::Core;
use crate::memory::Area;
use crate::sram::{ALIGN, OutOfSram};

type RowWork<'w> = dyn Fn(&mut Core<'_>, usize, &[Choice]) -> Result<(), OutOfSram> + Sync + 'w;

/// Each row's choices.
#[derive(Clone, Copy)]
pub(super) struct Routes<'a>(pub Area<'a>);

impl<'a> Routes<'a> {
    pub fn choices(&self) -> usize {
        self.0.row_bytes() / size_of::<Choice>()
    }

    /// A private copy of one row's choices.
    pub fn of_row(
        &self,
        core: &mut Core<'_>,
        row: usize,
    ) -> Result<heapless::Vec<Choice, MAX_CHOICES>, OutOfSram> {
        Ok(core.frame().load(self.0.row(row))?.iter().copied().collect())
    }

    /// Shares the rows out. `work` gets each one's number and choices, whose slots exist.
    pub fn for_each_row(
        &self,
        workers: &mut Workers<'_>,
        tiles: Tiles,
        work: &RowWork<'_>,
    ) -> Result<(), Failure> {
        let (slots, is_lost) = (self.0.row_count() * self.choices(), AtomicBool::new(false));
        workers.parallel_for(tiles, &|core, tiles| {
            core.for_each(tiles, |core, row| {
                let choices = self.of_row(core, row)?;
                if choices.iter().all(|choice| (choice.slot as usize) < slots) {
                    return work(core, row, &choices);
                }
                is_lost.store(true, Ordering::Relaxed);
                Ok(())
            })
        })?;
        if is_lost.into_inner() { Err(Failure::BadSegments) } else { Ok(()) }
    }

    /// Shows the first core a copy of all choices, in order and many rows at a time.
    pub fn visit(
        &self,
        workers: &mut Workers<'_>,
        mut visit: impl FnMut(&Core<'_>, Area<'a>, &mut [Choice]),
    ) -> Result<(), Failure> {
        let (all, height) = (self.0, (workers.scratch_bytes() - ALIGN) / self.0.row_bytes());
        workers.run_serial(|core| {
            for first in (0..all.row_count()).step_by(height) {
                let (rows, mut core) =
                    (all.rows(first..all.row_count().min(first + height)), core.frame());
                let choices = core.load(rows)?;
                visit(&core, rows, choices);
            }
            Ok(())
        })
    }

    /// A buffer of slots, one slot to a row.
    pub fn choice_slots(
        &self,
        operands: &Operands<'_, 'a>,
        view: View,
    ) -> Result<Area<'a>, Failure> {
        Ok(operands.area(view)?.split_rows(self.choices()))
    }
}

/// Which slots belong to each of a run of experts, counted from the run's first.
pub(super) struct Offsets<'a> {
    pub routes: Routes<'a>,
    first: u32,
    experts: usize,
    /// Never falling, and never past the last slot: they are counts of choices.
    starts: [u32; MAX_EXPERTS + 1],
}

impl<'a> Offsets<'a> {
    pub fn count(
        workers: &mut Workers<'_>,
        operands: &Operands<'_, 'a>,
        segments: Segments,
    ) -> Result<Self, Failure> {
        let routes = Routes(operands.area(segments.routes)?);
        let (first, experts) = (segments.first, segments.experts as usize);
        let (mut starts, mut are_known) = ([0; MAX_EXPERTS + 1], true);
        routes.visit(workers, |_, _, choices| {
            for choice in choices {
                are_known &= (choice.expert as usize) < MAX_EXPERTS;
                let after = choice.expert.saturating_add(1).saturating_sub(first) as usize;
                if after <= experts {
                    starts[after] += 1;
                }
            }
        })?;
        (0..experts).for_each(|expert| starts[expert + 1] += starts[expert]);
        are_known.then_some(Self { routes, first, experts, starts }).ok_or(Failure::BadSegments)
    }

    pub fn segment(&self, expert: usize) -> Range<usize> {
        self.starts[expert] as usize..self.starts[expert + 1] as usize
    }

    /// The slots of all these experts.
    pub fn slots(&self) -> Range<usize> {
        self.starts[0] as usize..self.starts[self.experts] as usize
    }

    /// The experts that have a row.
    pub fn chosen(&self) -> ExpertSet {
        (0..self.experts).filter(|&expert| !self.segment(expert).is_empty()).collect()
    }

    /// The segment around one of [`slots`](Self::slots).
    pub fn around(&self, slot: usize) -> Range<usize> {
        self.segment(self.starts[1..=self.experts].partition_point(|&end| end as usize <= slot))
    }

    /// The segment of a choice, if that is one of these and holds the choice's slot.
    pub fn of_choice(&self, choice: &Choice) -> Option<Range<usize>> {
        let expert = choice.expert.checked_sub(self.first)? as usize;
        let segment = (expert < self.experts).then(|| self.segment(expert))?;
        segment.contains(&(choice.slot as usize)).then_some(segment)
    }
}

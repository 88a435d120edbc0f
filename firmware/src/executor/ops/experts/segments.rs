//! Reads MoE routes, and counts the segment of choice slots that each expert has.
//!
//! Routes are the one kind of buffer whose words are indices. Each is checked as it is copied.

use core::ops::Range;
use core::sync::atomic::{AtomicBool, Ordering};

use forebay_shared::device::Failure;
use forebay_shared::program::{Choice, ExpertSet, MAX_CHOICES, MAX_EXPERTS, Segments};

use crate::executor::fault::TaskError;
use crate::executor::operands::Operands;
use crate::executor::parallel_for::Workers;
use crate::executor::tiles::Tiles;
use crate::executor::worker::Core;
use crate::memory::split::ByRows;
use crate::memory::{Area, AreaMut};
use crate::sram::ALIGN;

type RowWork<'w> =
    dyn Fn(&mut Core<'_>, usize, &[Choice], AreaMut<'_>) -> Result<(), TaskError> + Sync + 'w;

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
    ) -> Result<heapless::Vec<Choice, MAX_CHOICES>, TaskError> {
        Ok(core.frame().load(self.0.row(row))?.iter().copied().collect())
    }

    /// A parallel-for over the rows. `work` gets each one's number, its choices, whose slots exist,
    /// and its row of `out`.
    pub fn for_each_row(
        &self,
        workers: &mut Workers<'_>,
        tiles: Tiles,
        out: AreaMut<'_>,
        work: &RowWork<'_>,
    ) -> Result<(), Failure> {
        let slots = self.0.row_count() * self.choices();
        let is_bad = AtomicBool::new(false);
        workers.parallel_for(tiles, ByRows::new(out), |core, tiles| {
            tiles.for_each(core, |core, row, out| {
                let choices = self.of_row(core, row)?;
                if choices.iter().all(|choice| (choice.slot as usize) < slots) {
                    return work(core, row, &choices, out);
                }
                is_bad.store(true, Ordering::Relaxed);
                Ok(())
            })
        })?;
        if is_bad.into_inner() { Err(Failure::BadSegments) } else { Ok(()) }
    }

    /// Its rows in order, as many at a time as a core's scratch holds.
    pub fn row_groups(&self, workers: &Workers<'_>) -> impl Iterator<Item = Range<usize>> + use<> {
        let rows = self.0.row_count();
        let height = (workers.scratch_bytes() - ALIGN) / self.0.row_bytes();
        (0..rows).step_by(height).map(move |first| first..rows.min(first + height))
    }

    /// Shows the first core a copy of all choices, in order and many rows at a time.
    pub fn visit(
        &self,
        workers: &mut Workers<'_>,
        mut visit: impl FnMut(&[Choice]),
    ) -> Result<(), Failure> {
        let groups = self.row_groups(workers);
        workers.run_serial(|core| {
            for rows in groups {
                visit(core.frame().load(self.0.rows(rows))?);
            }
            Ok(())
        })
    }
}

/// Which choice slots belong to each of a range of experts, counted from its first.
pub(super) struct Offsets {
    /// The choices of each row. [`split_rows`](crate::memory::Rect::split_rows) by this gives a
    /// buffer one choice slot to a row.
    pub choices: usize,
    first: u32,
    experts: usize,
    /// Never falling, and never past the last slot: they are counts of choices.
    starts: [u32; MAX_EXPERTS + 1],
}

impl Offsets {
    /// For routes that the operation only reads.
    pub fn of(
        workers: &mut Workers<'_>,
        operands: &Operands<'_>,
        segments: Segments,
    ) -> Result<Self, Failure> {
        Self::count(workers, Routes(operands.read(segments.routes)), segments)
    }

    pub fn count(
        workers: &mut Workers<'_>,
        routes: Routes<'_>,
        segments: Segments,
    ) -> Result<Self, Failure> {
        let first = segments.first;
        let experts = segments.experts as usize;
        let mut starts = [0; MAX_EXPERTS + 1];
        let mut are_known = true;
        routes.visit(workers, |choices| {
            for choice in choices {
                are_known &= (choice.expert as usize) < MAX_EXPERTS;
                let after = choice.expert.saturating_add(1).saturating_sub(first) as usize;
                if after <= experts {
                    starts[after] += 1;
                }
            }
        })?;
        (0..experts).for_each(|expert| starts[expert + 1] += starts[expert]);
        let choices = routes.choices();
        are_known.then_some(Self { choices, first, experts, starts }).ok_or(Failure::BadSegments)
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

    /// A choice's expert, if it is one of these.
    pub fn expert_of(&self, choice: &Choice) -> Option<usize> {
        let expert = choice.expert.checked_sub(self.first)? as usize;
        (expert < self.experts).then_some(expert)
    }

    /// The first slot of each segment.
    pub fn first_slots(&self) -> [u32; MAX_EXPERTS + 1] {
        self.starts
    }
}

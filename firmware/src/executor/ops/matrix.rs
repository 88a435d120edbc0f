//! Walks a weight matrix page by page, as many at a time as are present.

use core::ops::Range;

use forebay_shared::device::Failure;
use forebay_shared::program::{PageId, WeightRecord};
use forebay_shared::weight::WeightType;

use crate::executor::pages::Held;
use crate::executor::step::Step;
use crate::executor::team::Team;
use crate::memory::Area;

/// One matrix of a weight's stack.
#[derive(Clone, Copy)]
pub(super) struct Matrix {
    pub ty: WeightType,
    record: WeightRecord,
    index: u32,
}

/// Rows of a matrix whose pages the device holds.
pub(super) struct Band<'p, 'a> {
    /// Within the matrix.
    pub rows: Range<usize>,
    matrix: Matrix,
    pages: &'p [Held<'a>],
}

impl Matrix {
    pub fn new((record, ty): (WeightRecord, WeightType), index: u32) -> Self {
        assert!(index < record.matrices);
        Self { ty, record, index }
    }

    pub fn columns(&self) -> usize {
        self.record.columns as usize
    }

    pub fn rows_per_page(&self) -> usize {
        self.record.rows_per_page as usize
    }

    /// Bytes of a row's weights, and of its separate scales.
    pub fn row_bytes(&self) -> [usize; 2] {
        [self.ty.row_bytes(self.columns()), self.ty.row_scale_bytes(self.columns())]
    }

    /// Calls `work` for bands that cover the matrix in order, giving each one's pages back after it.
    pub fn for_each_band<'a>(
        self,
        step: &mut Step<'_, 'a>,
        mut work: impl FnMut(&mut Team<'a>, &Band<'_, 'a>) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let (record, planes, row_bytes) = (self.record, self.record.planes(), self.row_bytes());
        let first_row = |run: u32| (run * record.rows_per_page).min(record.rows) as usize;
        let mut run = 0;
        while run < record.runs() {
            let wanted = (run..record.runs()).flat_map(|run| {
                let (first, rows) =
                    (record.page(self.index, run), first_row(run + 1) - first_row(run));
                let bytes = move |plane: u32| rows as u64 * row_bytes[plane as usize] as u64;
                (0..planes).map(move |plane| Ok((PageId(first.0 + plane), bytes(plane))))
            });
            let pages = step.pages.take_run(wanted, planes as usize)?;
            let end = run + pages.len() as u32 / planes;
            work(
                step.team,
                &Band { rows: first_row(run)..first_row(end), matrix: self, pages: &pages },
            )?;
            step.pages.release(&pages);
            run = end;
        }
        Ok(())
    }
}

impl<'a> Band<'_, 'a> {
    /// The weights and the separate scales of `rows`, which count from the band's first and lie in
    /// one page.
    pub fn tile(&self, rows: &Range<usize>) -> [Area<'a>; 2] {
        let (per_page, [data_bytes, scale_bytes]) =
            (self.matrix.rows_per_page(), self.matrix.row_bytes());
        let planes = 1 + usize::from(scale_bytes > 0);
        let (page, first) = (rows.start / per_page * planes, rows.start % per_page);
        let part = |page: usize, row_bytes: usize| {
            self.pages[page].area.bytes(first * row_bytes..(first + rows.len()) * row_bytes)
        };
        [part(page, data_bytes), part(page + planes - 1, scale_bytes)]
    }
}

//! Streams a weight matrix as row panels: as many of its pages at a time as are present.

use core::ops::Range;

use forebay_shared::device::Failure;
use forebay_shared::program::{Access, PageId, WeightRecord};
use forebay_shared::weight::WeightType;
use heapless::Vec;

use crate::executor::operands::Weight;
use crate::executor::pages::{HeldPage, HeldPages, MAX_HELD, PageRequest};
use crate::executor::parallel_for::Workers;
use crate::executor::step::Step;
use crate::matrix_engine::WeightKey;
use crate::memory::Area;

/// One matrix of a weight's stack.
#[derive(Clone, Copy)]
pub(super) struct Matrix {
    pub ty: WeightType,
    record: WeightRecord,
    index: u32,
}

/// Rows of a matrix whose pages the device holds.
#[derive(Clone)]
pub(super) struct RowPanel<'p> {
    /// Within the matrix.
    pub rows: Range<usize>,
    pub matrix: Matrix,
    pages: &'p [HeldPage<'p>],
}

impl Matrix {
    pub fn new(Weight { record, ty }: Weight, index: u32) -> Self {
        assert!(index < record.matrices);
        Self { ty, record, index }
    }

    pub fn columns(&self) -> usize {
        self.record.columns as usize
    }

    pub fn rows_per_page(&self) -> usize {
        self.record.rows_per_page as usize
    }

    /// No tile crosses a multiple of this many rows: it lies in one page, and where rows share their
    /// scales it has one row of them.
    pub fn tile_boundary(&self) -> usize {
        match self.ty.rows_per_scale() {
            1 => self.rows_per_page(),
            shared => shared.min(self.rows_per_page()),
        }
    }

    /// Bytes of a row's weights, and of its separate scales.
    pub fn row_bytes(&self) -> [usize; 2] {
        [self.ty.row_bytes(self.columns()), self.ty.row_scale_bytes(self.columns())]
    }

    /// All of its pages.
    pub fn pages(self) -> impl Iterator<Item = Result<PageRequest, Failure>> {
        self.pages_of(self.index * self.record.runs()..(self.index + 1) * self.record.runs())
    }

    /// The row panel of all its [`pages`](Self::pages).
    pub fn whole<'p>(self, pages: &'p [HeldPage<'p>]) -> RowPanel<'p> {
        RowPanel { rows: 0..self.record.rows as usize, matrix: self, pages }
    }

    /// The pages of runs of rows, which count through the whole stack.
    fn pages_of(self, runs: Range<u32>) -> impl Iterator<Item = Result<PageRequest, Failure>> {
        let record = self.record;
        runs.flat_map(move |at| {
            let matrix = at / record.runs();
            let run = at % record.runs();
            let first = record.page(matrix, run);
            let bytes = record.run_bytes(run);
            (0..record.planes()).map(move |plane| {
                let bytes = bytes.ok_or(Failure::BadStep)?[plane as usize];
                Ok(PageRequest { page: PageId(first.0 + plane), bytes })
            })
        })
    }

    /// Calls `work` for row panels that cover the matrix in order, and releases each one's pages.
    pub fn for_each_row_panel<'a>(
        self,
        step: &mut Step<'_, 'a>,
        mut work: impl FnMut(&mut Workers<'a>, &RowPanel<'_>) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        self.for_each_group(1, step, |workers, panels| work(workers, &panels[0]))
    }

    /// The same for a matrix engine, which gets longer panels.
    pub fn for_each_long_panel<'a>(
        self,
        step: &mut Step<'_, 'a>,
        mut work: impl FnMut(&mut Workers<'a>, &RowPanel<'_>) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let record = self.record;
        let planes = record.planes() as usize;
        let first_run = self.index * record.runs();
        let first_row = |run: u32| (run * record.rows_per_page).min(record.rows) as usize;
        let mut run = 0;
        while run < record.runs() {
            let wanted = self.pages_of(first_run + run..first_run + record.runs());
            let mut held = HeldPages::new();
            step.pages.acquire_long_run(wanted, planes, &mut held)?;
            let end = run + (held.len() / planes) as u32;
            let rows = first_row(run)..first_row(end);
            work(step.workers, &RowPanel { rows, matrix: self, pages: &held })?;
            step.pages.release_run(&mut held);
            run = end;
        }
        Ok(())
    }

    /// As [`for_each_row_panel`](Self::for_each_row_panel), for this matrix and those after it,
    /// `count` in all. `work` gets a row panel of as many consecutive matrices as are present.
    pub fn for_each_group<'a>(
        self,
        count: u32,
        step: &mut Step<'_, 'a>,
        mut work: impl FnMut(&mut Workers<'a>, &[RowPanel<'_>]) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let record = self.record;
        let planes = self.record.planes();
        let runs = record.runs();
        let first_row = |run: u32| (run * record.rows_per_page).min(record.rows) as usize;
        let mut left = self.index * runs..(self.index + count) * runs;
        while !left.is_empty() {
            let wanted = self.pages_of(left.clone());
            let mut held = HeldPages::new();
            step.pages.acquire_run(wanted, planes as usize, Access::Read, &mut held)?;
            let mut panels = Vec::<_, MAX_HELD>::new();
            let mut rest = &held[..];
            while !rest.is_empty() {
                let matrix = Self { index: left.start / runs, ..self };
                let run = left.start % runs;
                let end = runs.min(run + rest.len() as u32 / planes);
                let pages;
                (pages, rest) = rest.split_at(((end - run) * planes) as usize);
                panels.extend([RowPanel { rows: first_row(run)..first_row(end), matrix, pages }]);
                left.start += end - run;
            }
            work(step.workers, &panels)?;
            drop(panels);
            step.pages.release_run(&mut held);
        }
        Ok(())
    }
}

impl<'p> RowPanel<'p> {
    /// The matrix's place in its stack.
    pub fn index(&self) -> usize {
        self.matrix.index as usize
    }

    /// Each of its pages, and the bytes of a row there.
    pub fn planes(&self) -> impl Iterator<Item = (Area<'p>, usize)> {
        let row_bytes = self.matrix.row_bytes().into_iter().filter(|&bytes| bytes > 0);
        self.pages.iter().map(HeldPage::area).zip(row_bytes.cycle())
    }

    /// Names a row, which counts from the panel's first, for an engine that pins it.
    pub fn key(&self, row: usize) -> WeightKey {
        let per_page = self.matrix.rows_per_page();
        let run = row / per_page;
        let page = self.pages[run * self.matrix.record.planes() as usize].id();
        WeightKey::new(page.0, per_page.min(self.rows.len() - run * per_page), row % per_page)
    }

    /// The weights and the separate scales of `rows`, which count from the panel's first and cross
    /// no [`tile_boundary`](Matrix::tile_boundary).
    pub fn tile(&self, rows: &Range<usize>) -> [Area<'p>; 2] {
        let per_page = self.matrix.rows_per_page();
        let [data_bytes, scale_bytes] = self.matrix.row_bytes();
        let planes = 1 + usize::from(scale_bytes > 0);
        let page = rows.start / per_page * planes;
        let first = rows.start % per_page;
        let end = first + rows.len();
        let scales = self.matrix.ty.scale_span(first..end, self.matrix.columns());
        [
            self.pages[page].area().bytes(first * data_bytes..end * data_bytes),
            self.pages[page + planes - 1].area().bytes(scales.start as usize..scales.end as usize),
        ]
    }
}

//! Partitions a mutable view into disjoint parts for a parallel-for, like `chunks_mut`.
//!
//! Each takes its area by value, and maps different items to parts that share no byte.

use core::ops::Range;

use super::area::{Area, AreaMut};

/// The outputs of a parallel-for, with a part for each of its items.
pub(crate) trait Split: Sync {
    type Part;

    /// The part that belongs to `items`. It panics if there is none.
    ///
    /// # Safety
    /// No item is asked for twice.
    unsafe fn part(&self, items: Range<usize>) -> Self::Part;
}

impl<A: Split, B: Split> Split for (A, B) {
    type Part = (A::Part, B::Part);

    unsafe fn part(&self, items: Range<usize>) -> Self::Part {
        // SAFETY: each gets the caller's items, once.
        unsafe { (self.0.part(items.clone()), self.1.part(items)) }
    }
}

/// An item is a row.
pub(crate) struct ByRows<'a>(AreaMut<'a>);

impl<'a> ByRows<'a> {
    pub fn new(area: AreaMut<'a>) -> Self {
        Self(area)
    }
}

impl<'a> Split for ByRows<'a> {
    type Part = AreaMut<'a>;

    unsafe fn part(&self, items: Range<usize>) -> AreaMut<'a> {
        // SAFETY: the area is exclusive, and these rows of it are given out once.
        unsafe { self.0.span().rows(items).assume_exclusive() }
    }
}

/// An item is a group of columns, in every row.
pub(crate) struct ByColumns<'a> {
    area: AreaMut<'a>,
    item_bytes: usize,
}

impl<'a> ByColumns<'a> {
    /// An item is one word wide.
    pub fn new(area: AreaMut<'a>) -> Self {
        Self { area, item_bytes: 4 }
    }

    pub fn of_bytes(area: AreaMut<'a>, item_bytes: usize) -> Self {
        Self { area, item_bytes }
    }
}

impl<'a> Split for ByColumns<'a> {
    type Part = AreaMut<'a>;

    unsafe fn part(&self, items: Range<usize>) -> AreaMut<'a> {
        let edge = |item: usize| item.saturating_mul(self.item_bytes);
        // SAFETY: the area is exclusive, and these columns of it are given out once.
        unsafe { self.area.span().bytes(edge(items.start)..edge(items.end)).assume_exclusive() }
    }
}

/// An item is a column, counted through several areas of one width. A part lies in one of them.
pub(crate) struct ByColumnsInTurn<'a> {
    areas: &'a [AreaMut<'a>],
    width: usize,
}

impl<'a> ByColumnsInTurn<'a> {
    pub fn new(areas: &'a mut [AreaMut<'_>], width: usize) -> Self {
        assert!(areas.iter().all(|area| area.row_bytes() == 4 * width));
        Self { areas, width }
    }
}

impl<'a> Split for ByColumnsInTurn<'a> {
    type Part = AreaMut<'a>;

    unsafe fn part(&self, items: Range<usize>) -> AreaMut<'a> {
        let area = &self.areas[items.start / self.width];
        let first = items.start % self.width;
        // SAFETY: the areas are borrowed exclusively, and these columns are given out once.
        unsafe { area.span().columns(first..first + items.len()).assume_exclusive() }
    }
}

/// An item is the same row of several areas, such as one head of each KV block.
pub(crate) struct ByRowOfEach<'a>(&'a [AreaMut<'a>]);

/// The same row of several areas, held exclusively.
pub(crate) struct RowOfEach<'a> {
    areas: &'a [AreaMut<'a>],
    row: usize,
}

impl<'a> ByRowOfEach<'a> {
    pub fn new(areas: &'a mut [AreaMut<'_>]) -> Self {
        Self(areas)
    }
}

impl<'a> Split for ByRowOfEach<'a> {
    type Part = RowOfEach<'a>;

    unsafe fn part(&self, items: Range<usize>) -> RowOfEach<'a> {
        assert!(items.len() == 1);
        RowOfEach { areas: self.0, row: items.start }
    }
}

impl RowOfEach<'_> {
    pub fn get(&self, index: usize) -> Area<'_> {
        // SAFETY: only `get_mut` of this value writes the row, and `self` is borrowed.
        unsafe { self.areas[index].span().row(self.row).assume_shared() }
    }

    pub fn get_mut(&mut self, index: usize) -> AreaMut<'_> {
        // SAFETY: only this value has the row, and it is borrowed exclusively.
        unsafe { self.areas[index].span().row(self.row).assume_exclusive() }
    }
}

/// `0..length`, cut into `count` ranges.
#[derive(Clone, Copy)]
pub(crate) struct Cuts {
    length: usize,
    count: usize,
    /// A range is `numerator / denominator` long.
    numerator: usize,
    denominator: usize,
}

impl Cuts {
    /// Ranges of `size`, but for the last.
    pub fn every(size: usize, length: usize) -> Self {
        Self { length, count: length.div_ceil(size), numerator: size, denominator: 1 }
    }

    /// `count` ranges whose sizes differ by 1 at most.
    pub fn evenly(count: usize, length: usize) -> Self {
        Self { length, count, numerator: length, denominator: count }
    }

    fn range(&self, index: usize) -> Range<usize> {
        let edge =
            |at: usize| self.length.min(at.saturating_mul(self.numerator) / self.denominator);
        edge(index)..edge(index + 1)
    }
}

/// The order of a grid's cells. In causal attention the last rows see the most, so they go first
/// and the cores finish together.
#[derive(Clone, Copy)]
pub(crate) enum Walk {
    /// Row by row, from the last.
    RowsUpwards,
    /// Column by column, each from its last row.
    ColumnsUpwards,
    /// Row by row, from the first.
    RowsDownwards,
}

/// A 2D tiling, with an item for each cell.
#[derive(Clone, Copy)]
pub(crate) struct Grid {
    pub rows: Cuts,
    pub columns: Cuts,
    pub walk: Walk,
}

/// One tile of a [`Grid`].
pub(crate) struct GridCell {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl Grid {
    pub fn items(&self) -> usize {
        self.rows.count * self.columns.count
    }

    pub fn cell(&self, item: usize) -> GridCell {
        assert!(item < self.items());
        let down = self.rows.count;
        let across = self.columns.count;
        let [row, column] = match self.walk {
            Walk::RowsUpwards => [down - 1 - item / across, item % across],
            Walk::ColumnsUpwards => [down - 1 - item % down, item / down],
            Walk::RowsDownwards => [item / across, item % across],
        };
        GridCell { rows: self.rows.range(row), columns: self.columns.range(column) }
    }
}

/// An item is a cell of a grid, whose columns stretch to the area's width.
pub(crate) struct ByCells<'a> {
    area: AreaMut<'a>,
    grid: Grid,
    column_words: usize,
}

impl<'a> ByCells<'a> {
    pub fn new(area: AreaMut<'a>, grid: Grid) -> Self {
        Self { column_words: area.width() / grid.columns.length, area, grid }
    }
}

impl<'a> Split for ByCells<'a> {
    type Part = AreaMut<'a>;

    unsafe fn part(&self, items: Range<usize>) -> AreaMut<'a> {
        assert!(items.len() == 1);
        let GridCell { rows, columns } = self.grid.cell(items.start);
        let words = columns.start * self.column_words..columns.end * self.column_words;
        // SAFETY: the area is exclusive, cells do not overlap, and this one is given out once.
        unsafe { self.area.span().rows(rows).columns(words).assume_exclusive() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROWS: usize = 7;
    const ROW_BYTES: usize = 40;

    fn count_use(mut part: AreaMut<'_>) {
        for row in 0..part.row_count() {
            part.reborrow().row(row).into_slice().iter_mut().for_each(|uses| *uses += 1);
        }
    }

    fn parts<P: Split>(split: P, items: usize) -> Vec<P::Part> {
        // SAFETY: each item comes once.
        (0..items).map(|item| unsafe { split.part(item..item + 1) }).collect()
    }

    #[track_caller]
    fn assert_each_byte_is_used_once(deal: impl FnOnce(AreaMut<'_>)) {
        let mut uses = [0; ROWS * ROW_BYTES];
        deal(AreaMut::of(&mut uses, ROW_BYTES));
        assert_eq!(uses, [1; _]);
    }

    #[test]
    fn rows_and_columns_cover_their_area_once() {
        assert_each_byte_is_used_once(|area| {
            parts(ByRows::new(area), ROWS).into_iter().for_each(count_use);
        });
        assert_each_byte_is_used_once(|area| {
            parts(ByColumns::of_bytes(area, 8), 5).into_iter().for_each(count_use);
        });
        assert_each_byte_is_used_once(|mut area| {
            let mut areas = [area.split_off_rows(2), area];
            parts(ByColumnsInTurn::new(&mut areas, 10), 20).into_iter().for_each(count_use);
        });
        assert_each_byte_is_used_once(|mut area| {
            let mut areas = [area.split_off_rows(2).in_rows_of(16), area.in_rows_of(40)];
            for mut row in parts(ByRowOfEach::new(&mut areas), 5) {
                (0..2).for_each(|index| count_use(row.get_mut(index)));
            }
        });
    }

    #[test]
    fn the_cells_of_a_ragged_grid_cover_their_area_once_in_every_order() {
        let walks = [Walk::RowsUpwards, Walk::ColumnsUpwards, Walk::RowsDownwards];
        for walk in walks {
            for columns in [Cuts::every(4, 10), Cuts::evenly(3, 5)] {
                let grid = Grid { rows: Cuts::every(3, ROWS), columns, walk };
                assert_each_byte_is_used_once(|area| {
                    parts(ByCells::new(area, grid), grid.items()).into_iter().for_each(count_use);
                });
            }
        }
    }
}

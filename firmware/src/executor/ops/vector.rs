//! Weights of one row: norm weights, biases, convolution taps. Each core decodes its own copy.

use core::ops::Range;

use forebay_shared::device::Failure;
use forebay_shared::program::{Access, WeightId};
use forebay_shared::weight::WeightType;

use crate::executor::fault::TaskError;
use crate::executor::operands::{Operands, Weight};
use crate::executor::pages::{HeldPage, PageRequest};
use crate::executor::step::Step;
use crate::executor::worker::Core;
use crate::kernels::WeightTile;
use crate::memory::Area;

/// A weight of one row, whose page the device holds.
pub(super) struct Vector<'a> {
    page: HeldPage<'a>,
    ty: WeightType,
    width: usize,
}

impl<'a> Vector<'a> {
    pub fn acquire(
        step: &mut Step<'a, '_>,
        operands: &Operands<'_>,
        id: WeightId,
    ) -> Result<Self, Failure> {
        let Weight { record, ty } = operands.weight(id)?;
        let width = record.columns as usize;
        let wanted = PageRequest { page: record.first_page, bytes: ty.row_bytes(width) as u64 };
        let page = step.pages.acquire(wanted, Access::Read)?;
        Ok(Self { page, ty, width })
    }

    /// As [`acquire`](Self::acquire), for an id that may be absent.
    pub fn acquire_optional(
        step: &mut Step<'a, '_>,
        operands: &Operands<'_>,
        id: WeightId,
    ) -> Result<Option<Self>, Failure> {
        id.get().map(|id| Self::acquire(step, operands, id)).transpose()
    }

    pub fn release(self, step: &mut Step<'a, '_>) {
        step.pages.release(self.page);
    }

    pub fn decode<'c>(&self, core: &mut Core<'c>) -> Result<&'c mut [f32], TaskError> {
        decode_row(core, self.page.area(), self.ty, self.width)
    }

    /// Decodes some columns of a floating-point row, or whole blocks of another.
    pub fn decode_part<'c>(
        &self,
        core: &mut Core<'c>,
        columns: Range<usize>,
    ) -> Result<&'c mut [f32], TaskError> {
        let bytes = self.ty.row_bytes(columns.start)..self.ty.row_bytes(columns.end);
        decode_row(core, self.page.area().bytes(bytes), self.ty, columns.len())
    }

    /// The same for a row of any type. It takes scratch for the whole blocks around the columns.
    pub fn decode_within_blocks<'c>(
        &self,
        core: &mut Core<'c>,
        columns: Range<usize>,
    ) -> Result<&'c mut [f32], TaskError> {
        let block = self.ty.block_weights();
        let skipped = columns.start % block;
        let blocks = columns.start - skipped..columns.end.next_multiple_of(block);
        Ok(&mut self.decode_part(core, blocks)?[skipped..][..columns.len()])
    }
}

/// Decodes one stored row into scratch.
pub(super) fn decode_row<'c>(
    core: &mut Core<'c>,
    stored: Area<'_>,
    ty: WeightType,
    columns: usize,
) -> Result<&'c mut [f32], TaskError> {
    let values = core.stack.alloc(columns)?;
    let mut frame = core.frame();
    let data = frame.read(stored)?;
    frame.kernels.decode(WeightTile { ty, rows: 1, columns, data, scales: &[] }, values);
    Ok(values)
}

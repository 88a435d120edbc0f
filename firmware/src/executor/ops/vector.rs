//! Weights of one row: gains, biases, taps. Each core decodes its own copy.

use core::ops::Range;

use forebay_shared::device::Failure;
use forebay_shared::program::WeightId;
use forebay_shared::weight::WeightType;

use crate::executor::pages::HeldPage;
use crate::executor::step::{Operands, Step};
use crate::executor::worker::Core;
use crate::kernels::WeightTile;
use crate::memory::Area;
use crate::sram::OutOfSram;

#[derive(Clone, Copy)]
pub(super) struct Vector<'a> {
    pub page: HeldPage<'a>,
    ty: WeightType,
    width: usize,
}

impl<'a> Vector<'a> {
    pub fn acquire(
        step: &mut Step<'_, 'a>,
        operands: &Operands<'_, 'a>,
        id: WeightId,
    ) -> Result<Self, Failure> {
        let (record, ty) = operands.weight(id)?;
        let width = record.columns as usize;
        let page = step.pages.acquire((record.first_page, ty.row_bytes(width) as u64))?;
        Ok(Self { page, ty, width })
    }

    /// As [`take`](Self::acquire), for an id that may be absent.
    pub fn acquire_optional(
        step: &mut Step<'_, 'a>,
        operands: &Operands<'_, 'a>,
        id: WeightId,
    ) -> Result<Option<Self>, Failure> {
        id.get().map(|id| Self::acquire(step, operands, id)).transpose()
    }

    pub fn decode<'c>(&self, core: &mut Core<'c>) -> Result<&'c mut [f32], OutOfSram> {
        decode_row(core, self.page.area, self.ty, self.width)
    }

    /// Decodes some columns of a floating-point row.
    pub fn decode_part<'c>(
        &self,
        core: &mut Core<'c>,
        columns: Range<usize>,
    ) -> Result<&'c mut [f32], OutOfSram> {
        let bytes = self.ty.row_bytes(columns.start)..self.ty.row_bytes(columns.end);
        decode_row(core, self.page.area.bytes(bytes), self.ty, columns.len())
    }
}

/// Decodes one stored row into scratch.
pub(super) fn decode_row<'c>(
    core: &mut Core<'c>,
    stored: Area<'_>,
    ty: WeightType,
    columns: usize,
) -> Result<&'c mut [f32], OutOfSram> {
    let values = core.stack.alloc(columns)?;
    let mut frame = core.frame();
    let data = frame.read(stored)?;
    frame.kernels.decode(WeightTile { ty, rows: 1, columns, data, scales: &[] }, values);
    Ok(values)
}

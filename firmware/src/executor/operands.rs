//! The buffers and weights of the running operation, each with the access that `Op::check` gave it.
//!
//! The verifier has proved live buffers disjoint, but their records lie where the host can change
//! them. So the addresses are compared again here, before any is handed out.

use core::cell::Cell;
use core::ops::Range;

use forebay_shared::device::Failure;
use forebay_shared::program::{
    Access, Demands, PageSetRecord, PageUse, Rows, View, WeightId, WeightRecord,
};
use forebay_shared::weight::WeightType;
use heapless::Vec;

use super::banks::Banks;
use super::input::Input;
use crate::memory::{Area, AreaMut, Span};

/// As many as [`Demands::operands`] holds.
const MAX_OPERANDS: usize = 5;

/// A stack of matrices, and its decoded type.
#[derive(Clone, Copy)]
pub(super) struct Weight {
    pub record: WeightRecord,
    pub ty: WeightType,
}

struct Buffer<'a> {
    view: View,
    span: Span<'a>,
    access: Access,
    /// Whether it has been handed out for writing.
    is_taken: Cell<bool>,
}

/// The records that one operation was checked against. It uses these, and never the tables again.
pub(super) struct Operands<'a> {
    demands: &'a Demands,
    /// One that is written shares no byte with another.
    buffers: Vec<Buffer<'a>, MAX_OPERANDS>,
}

impl<'a> Operands<'a> {
    /// Fails if a buffer lies outside its bank's buffers, or one that is written overlaps another.
    ///
    /// # Safety
    /// No other `Operands` is alive.
    pub unsafe fn new(
        demands: &'a Demands,
        input: &Input<'_>,
        banks: &Banks<'a>,
    ) -> Result<Self, Failure> {
        let mut buffers = Vec::<Buffer<'a>, MAX_OPERANDS>::new();
        for operand in &demands.operands {
            let view = operand.view;
            let access = operand.access;
            let rows = banks.rows(&operand.buffer, input.count(operand.buffer.rows));
            let first = view.column as usize;
            let span = rows.ok_or(Failure::BadBuffer)?.columns(first..first + view.width as usize);
            let can_coexist = |other: &Buffer<'a>| {
                [access, other.access] == [Access::Read; 2] || span.is_apart_from(&other.span)
            };
            if !buffers.iter().all(can_coexist) {
                return Err(Failure::BadBuffer);
            }
            let buffer = Buffer { view, span, access, is_taken: Cell::new(false) };
            buffers.push(buffer).or(Err(Failure::BadBuffer))?;
        }
        Ok(Self { demands, buffers })
    }

    pub fn rows(&self) -> Rows {
        self.demands.rows
    }

    /// Whether the operation may write one of these addresses.
    pub fn writes_within(&self, addresses: &Range<usize>) -> bool {
        let written = self.buffers.iter().filter(|buffer| buffer.access == Access::Write);
        let mut written = written.map(|buffer| buffer.span.addresses());
        written.any(|it| it.start < addresses.end && addresses.start < it.end)
    }

    /// This step's rows of a view that the operation only reads.
    pub fn read(&self, view: View) -> Area<'_> {
        let buffer = self.find(view, Access::Read);
        // SAFETY: `new` found it apart from all that `write` hands out.
        unsafe { buffer.span.assume_shared() }
    }

    /// This step's rows of a view that the operation writes. It panics the second time.
    pub fn write(&self, view: View) -> AreaMut<'_> {
        let buffer = self.find(view, Access::Write);
        assert!(!buffer.is_taken.replace(true), "an operand was taken twice");
        // SAFETY: `new` found it apart from all other operands, and it is handed out once.
        unsafe { buffer.span.assume_exclusive() }
    }

    pub fn weight(&self, id: WeightId) -> Result<Weight, Failure> {
        let found = self.demands.pages.iter().find_map(|used| match *used {
            PageUse::Weight(used, record) | PageUse::Experts(used, record) if used == id => {
                Some(Weight { record, ty: record.weight_type()? })
            }
            _ => None,
        });
        found.ok_or(Failure::BadStep)
    }

    /// The operation's one page set.
    pub fn page_set(&self) -> Result<PageSetRecord, Failure> {
        let found = self.demands.pages.iter().find_map(|used| match *used {
            PageUse::Set(_, set) => Some(set),
            _ => None,
        });
        found.ok_or(Failure::BadStep)
    }

    /// The views are those of the checked operation, so no host can make this fail.
    fn find(&self, view: View, access: Access) -> &Buffer<'a> {
        let found = self.buffers.iter().find(|it| it.view == view && it.access == access);
        found.expect("`Op::check` declares each view, with its access")
    }
}

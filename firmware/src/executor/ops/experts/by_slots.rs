//! The MoE scatter: gives each core exclusive access to its tokens' choice slots in the expert-
//! sorted buffer.
//!
//! Slot numbers are data, and two equal ones would give two cores the same bytes. So they are first
//! checked to be what `Route` makes: numbered by expert, and then by row.

use core::ops::Range;

use forebay_shared::device::Failure;
use forebay_shared::program::Choice;

use super::segments::{Offsets, Routes};
use crate::executor::fault::TaskError;
use crate::executor::parallel_for::Workers;
use crate::executor::worker::Core;
use crate::memory::split::Split;
use crate::memory::{AreaMut, Span};

/// An item is a row of the routes. Its part is the slots of its choices, in each of `N` buffers.
pub(super) struct BySlots<'a, const N: usize>(Slots<'a, N>);

/// The choice slots of one row.
pub(super) struct RowSlots<'a, const N: usize> {
    all: Slots<'a, N>,
    row: usize,
}

#[derive(Clone, Copy)]
struct Slots<'a, const N: usize> {
    /// No two choices of the experts in `offsets` have the same slot.
    routes: Routes<'a>,
    offsets: &'a Offsets,
    /// Exclusive, with one slot to a row.
    buffers: [Span<'a>; N],
}

impl<'a, const N: usize> BySlots<'a, N> {
    pub fn new(
        workers: &mut Workers<'_>,
        routes: Routes<'a>,
        offsets: &'a Offsets,
        buffers: [AreaMut<'a>; N],
    ) -> Result<Self, Failure> {
        check_numbering(workers, routes, offsets)?;
        let buffers = buffers.map(|buffer| buffer.split_rows(offsets.choices).span());
        Ok(Self(Slots { routes, offsets, buffers }))
    }
}

fn check_numbering(
    workers: &mut Workers<'_>,
    routes: Routes<'_>,
    offsets: &Offsets,
) -> Result<(), Failure> {
    let mut next_slots = offsets.first_slots();
    let mut is_sound = true;
    routes.visit(workers, |choices| {
        for choice in choices {
            if let Some(expert) = offsets.expert_of(choice) {
                is_sound &= choice.slot == next_slots[expert]
                    && (choice.slot as usize) < offsets.segment(expert).end;
                next_slots[expert] += 1;
            }
        }
    })?;
    is_sound.then_some(()).ok_or(Failure::BadSegments)
}

impl<'a, const N: usize> Split for BySlots<'a, N> {
    type Part = RowSlots<'a, N>;

    unsafe fn part(&self, items: Range<usize>) -> RowSlots<'a, N> {
        assert!(items.len() == 1);
        RowSlots { all: self.0, row: items.start }
    }
}

impl<'a, const N: usize> RowSlots<'a, N> {
    /// Calls `each` for the row's choices among the experts, with the segment and the slots of each.
    pub fn for_each(
        self,
        core: &mut Core<'_>,
        mut each: impl FnMut(
            &mut Core<'_>,
            Choice,
            Range<usize>,
            [AreaMut<'a>; N],
        ) -> Result<(), TaskError>,
    ) -> Result<(), TaskError> {
        let Slots { routes, offsets, buffers } = self.all;
        for choice in routes.of_row(core, self.row)? {
            let slot = choice.slot as usize;
            let segment = offsets.expert_of(&choice).map(|expert| offsets.segment(expert));
            // A host that has changed the routes since they were checked must not cause a panic.
            if let Some(segment) = segment.filter(|segment| segment.contains(&slot)) {
                // SAFETY: the buffers are exclusive, no other choice has this slot, and this row is
                // given out once.
                let slots = buffers.map(|buffer| unsafe { buffer.row(slot).assume_exclusive() });
                each(&mut core.frame(), choice, segment, slots)?;
            }
        }
        Ok(())
    }
}

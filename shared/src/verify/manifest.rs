//! The checks of tensor parallelism: slices that tile their tensor, and collectives on which all
//! chips agree.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use super::verdict::{VerifyError, require};
use crate::plan::{Chip, Plan, Program, TpManifest};
use crate::program::{Op, Tables};

pub(super) fn check(plan: &Plan) -> Result<(), VerifyError> {
    let manifest = &plan.manifest;
    let is_placed = |tensor| manifest.chip_of.contains_key(tensor);
    let chips_exist = manifest.chips > 0
        && manifest.chips as usize == plan.chips.len()
        && manifest.chip_of.values().all(|&chip| chip < manifest.chips)
        && manifest.slices.iter().all(|slice| is_placed(&slice.tensor))
        && manifest.collectives.iter().flat_map(|it| &it.partials).all(is_placed);
    require(chips_exist, VerifyError::Manifest)?;
    slices(manifest)?;
    plan.chips.iter().zip(0..).try_for_each(|(chip, number)| {
        let own = chip.plan.exchange;
        let first = plan.chips[0].plan.exchange;
        let agrees = (own.chip, own.chips, own.slot_words)
            == (number, manifest.chips, first.slot_words)
            && (manifest.chips == 1 || collectives(chip) == collectives(&plan.chips[0]));
        require(agrees, VerifyError::OutOfStep { chip: number })
    })
}

fn slices(manifest: &TpManifest) -> Result<(), VerifyError> {
    let mut tensors = BTreeMap::<u32, Vec<_>>::new();
    for slice in &manifest.slices {
        tensors.entry(slice.source.0).or_default().push(slice);
    }
    for (tensor, slices) in tensors {
        let axis = slices[0].axis;
        let length = slices[0].length;
        let mut ranges: Vec<_> = slices.iter().flat_map(|slice| &slice.ranges).collect();
        ranges.sort_unstable_by_key(|range| (range.start, range.end));
        ranges.dedup();
        let mut end = 0;
        for range in ranges {
            require(range.start >= end, VerifyError::SlicesOverlap { tensor, at: range.start })?;
            require(range.start == end, VerifyError::SlicesGap { tensor, at: end })?;
            end = range.end;
        }
        let are_alike = slices.iter().all(|slice| (slice.axis, slice.length) == (axis, length));
        require(are_alike && end == length, VerifyError::SlicesGap { tensor, at: end })?;
    }
    Ok(())
}

/// For each program, what decides the rounds of each exchange. Chips that differ would wait for
/// ever.
fn collectives(chip: &Chip) -> Vec<Vec<impl PartialEq + use<>>> {
    let of_program = |program: Program<'_, [u32]>| {
        let exchanges = (0..).map_while(|index| program.op(index)).filter_map(|op| match op {
            Op::Exchange(op) => Some((op.fold, op.widths, program.buffer(op.values.buffer)?.rows)),
            _ => None,
        });
        exchanges.collect()
    };
    chip.programs().map(of_program).collect()
}

//! Tells the host which experts a layer has chosen, or is likely to choose.

use forebay_shared::device::{Event, Failure};
use forebay_shared::program::{Announce, MAX_EXPERTS, PrefetchList, Rows, Tables};

use super::segments::{Offsets, Routes};
use crate::executor::step::{Operands, Step};

pub(in crate::executor) fn announce<'a>(
    step: &mut Step<'_, 'a>,
    op: &Announce,
    operands: &Operands<'_, 'a>,
) -> Result<(), Failure> {
    if !step.input.experts().announce {
        return Ok(());
    }
    let layer = step.program.weight(op.stack).ok_or(Failure::BadStep)?.first_page;
    let event = if operands.rows() == Rows::PREFETCH {
        Event::PrefetchExperts { layer, experts: ranked(step, op, operands)? }
    } else {
        let experts = Offsets::count(step.workers, operands, op.segments)?.chosen();
        Event::ExpertsChosen { layer, experts }
    };
    step.pages.mailbox.send(&event)
}

/// The experts with the most weight over all rows.
fn ranked<'a>(
    step: &mut Step<'_, 'a>,
    op: &Announce,
    operands: &Operands<'_, 'a>,
) -> Result<PrefetchList, Failure> {
    let mut totals = [0.0; MAX_EXPERTS];
    let totals = &mut totals[..op.segments.experts as usize];
    Routes(operands.area(op.segments.routes)?).visit(step.workers, |_, _, choices| {
        for choice in choices {
            let expert = choice.expert.wrapping_sub(op.segments.first) as usize;
            totals.get_mut(expert).into_iter().for_each(|total| *total += choice.weight);
        }
    })?;
    Ok(core::array::from_fn(|_| {
        let left = (0..totals.len()).filter(|&expert| totals[expert] > 0.0);
        left.max_by(|&a, &b| totals[a].total_cmp(&totals[b])).map_or(u16::MAX, |best| {
            totals[best] = 0.0;
            best as u16
        })
    }))
}

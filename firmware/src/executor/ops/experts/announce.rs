//! Tells the host which experts a layer has chosen, or which to prefetch for a later one.

use forebay_shared::device::{Event, Failure};
use forebay_shared::program::{Announce, MAX_EXPERTS, PrefetchList, Rows, Tables};

use super::segments::{Offsets, Routes};
use crate::executor::operands::Operands;
use crate::executor::step::Step;

pub(in crate::executor) fn announce(
    step: &mut Step<'_, '_>,
    op: &Announce,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    if !step.input.experts().announce {
        return Ok(());
    }
    let layer = step.program.weight(op.stack).ok_or(Failure::BadStep)?.first_page;
    let event = if operands.rows() == Rows::PREFETCH {
        Event::PrefetchExperts { layer, experts: ranked(step, op, operands)? }
    } else {
        let experts = Offsets::of(step.workers, operands, op.segments)?.chosen();
        Event::ExpertsChosen { layer, experts }
    };
    step.pages.mailbox.send(&event)
}

/// The experts with the most weight over all rows.
fn ranked(
    step: &mut Step<'_, '_>,
    op: &Announce,
    operands: &Operands<'_>,
) -> Result<PrefetchList, Failure> {
    let mut totals = [0.0; MAX_EXPERTS];
    let totals = &mut totals[..op.segments.experts as usize];
    Routes(operands.read(op.segments.routes)).visit(step.workers, |choices| {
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

//! The MoE router: top-k gating, and the grouping of choices by expert. No row is ever dropped.

use forebay_shared::device::Failure;
use forebay_shared::program::{Choice, ExpertSet, Route, Routing, ScaleRoutes, Scoring, Segments};

use super::segments::{Offsets, Routes};
use crate::executor::operands::Operands;
use crate::executor::ops::vector::Vector;
use crate::executor::step::Step;
use crate::executor::tiles::Tiles;
use crate::memory::AreaMut;
use crate::memory::split::ByRows;
use crate::work_counter::Work;

/// Below this many rows, waking a second core costs more than it saves.
const ROWS_PER_TILE: usize = 8;

/// Added to the sum of the chosen scores, since sigmoids can all be zero.
pub(super) const NEVER_ZERO: f32 = 1e-20;

pub(in crate::executor) fn route(
    step: &mut Step<'_, '_>,
    op: &Route,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let logits = operands.read(op.logits);
    let mut routes = operands.write(op.out);
    let top_k = Routes(routes.shared()).choices();
    let bias = Vector::acquire_optional(step, operands, op.choice_bias)?;
    let tiles = Tiles::new(logits.row_count()).sized(ROWS_PER_TILE, usize::MAX);
    step.workers.parallel_for(tiles, ByRows::new(routes.reborrow()), |core, tiles| {
        let bias = bias.as_ref().map(|bias| bias.decode(core)).transpose()?;
        tiles.for_each(core, |core, row, out| {
            let scores = core.load(logits.row(row))?;
            let ranks = core.stack.alloc(scores.len())?;
            let group_ranks = core.stack.alloc(op.routing.groups as usize)?;
            let choices = core.stack.alloc(top_k)?;
            score(op.routing.scoring, bias.as_deref(), scores, ranks);
            let chosen = best(ranks, open_experts(&op.routing, ranks, group_ranks), top_k);
            weigh(&op.routing, scores, chosen, choices);
            // Scalar passes: some for the scores, and one for each choice.
            core.count(Work::Transformed(scores.len() * (8 + top_k)));
            core.store(out, choices)
        })
    })?;
    if let Some(bias) = bias {
        bias.release(step);
    }
    number_choice_slots(step, op, routes)
}

pub(in crate::executor) fn scale_routes(
    step: &mut Step<'_, '_>,
    op: &ScaleRoutes,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let routes = operands.write(op.routes);
    let scales = Vector::acquire(step, operands, op.scales)?;
    let tiles = Tiles::new(routes.row_count()).sized(ROWS_PER_TILE, usize::MAX);
    step.workers.parallel_for(tiles, ByRows::new(routes), |core, tiles| {
        let scales = &*scales.decode(core)?;
        tiles.for_each(core, |core, _, row| {
            core.update(row, |choices: &mut [Choice]| {
                for choice in choices {
                    choice.weight *= scales.get(choice.expert as usize).unwrap_or(&f32::NAN);
                }
            })
        })
    })?;
    scales.release(step);
    Ok(())
}

/// A counting sort numbers the choice slots, and keeps the rows of a segment in order.
pub(super) fn number_choice_slots(
    step: &mut Step<'_, '_>,
    op: &Route,
    mut routes: AreaMut<'_>,
) -> Result<(), Failure> {
    let all = Segments { routes: op.out, first: 0, experts: op.logits.width };
    let mut next_slots = Offsets::count(step.workers, Routes(routes.shared()), all)?.first_slots();
    let groups = Routes(routes.shared()).row_groups(step.workers);
    step.workers.run_serial(|core| {
        for rows in groups {
            let mut core = core.frame();
            let rows = routes.reborrow().rows(rows);
            let choices = core.load::<Choice>(rows.shared())?;
            for choice in choices.iter_mut() {
                if let Some(next) = next_slots.get_mut(choice.expert as usize) {
                    choice.slot = *next;
                    *next += 1;
                }
            }
            core.store(rows, choices)?;
        }
        Ok(())
    })
}

/// Turns logits into scores, and writes what the experts are ranked by. If a logit or a bias is not
/// finite, every score is NaN, since that expert might not be chosen.
pub(super) fn score(scoring: Scoring, bias: Option<&[f32]>, values: &mut [f32], ranks: &mut [f32]) {
    let are_finite = |values: &[f32]| values.iter().all(|value| value.is_finite());
    if !are_finite(values) || !bias.is_none_or(are_finite) {
        values.fill(f32::NAN);
    }
    // Logits rank as their scores do, and stay apart where the scores round to the same value.
    ranks.copy_from_slice(values);
    to_scores(scoring, values);
    if bias.is_some() || scoring == Scoring::SIGMOID {
        ranks.copy_from_slice(values);
        ranks.iter_mut().zip(bias.unwrap_or_default()).for_each(|(rank, bias)| *rank += bias);
    }
}

pub(super) fn to_scores(scoring: Scoring, values: &mut [f32]) {
    if scoring == Scoring::SOFTMAX {
        let largest = values.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        values.iter_mut().for_each(|value| *value = libm::expf(*value - largest));
        let sum: f32 = values.iter().sum();
        values.iter_mut().for_each(|value| *value /= sum);
    } else if scoring.is_sqrt_softplus() {
        let softplus = |x: f32| libm::log1pf(libm::expf(-x.abs())) + x.max(0.0);
        values.iter_mut().for_each(|value| *value = libm::sqrtf(softplus(*value)));
    } else {
        values.iter_mut().for_each(|value| *value = 1.0 / (1.0 + libm::expf(-*value)));
    }
}

/// The experts of the best groups.
pub(super) fn open_experts(routing: &Routing, ranks: &[f32], group_ranks: &mut [f32]) -> ExpertSet {
    if routing.groups_kept == routing.groups {
        return (0..ranks.len()).collect();
    }
    let size = ranks.len() / group_ranks.len();
    for (group_rank, ranks) in group_ranks.iter_mut().zip(ranks.chunks(size)) {
        let two_best = best(ranks, (0..size).collect(), size.min(2));
        *group_rank = two_best.iter().map(|expert| ranks[expert]).sum();
    }
    let kept = best(group_ranks, (0..group_ranks.len()).collect(), routing.groups_kept as usize);
    kept.iter().flat_map(|group| group * size..(group + 1) * size).collect()
}

/// The `count` best of `open`: always that many, whatever the ranks hold.
pub(super) fn best(ranks: &[f32], mut open: ExpertSet, count: usize) -> ExpertSet {
    let take_best = |_| {
        let best =
            open.iter().reduce(|best, next| if ranks[next] > ranks[best] { next } else { best })?;
        open.remove(best);
        Some(best)
    };
    (0..count).filter_map(take_best).collect()
}

fn weigh(routing: &Routing, scores: &[f32], chosen: ExpertSet, choices: &mut [Choice]) {
    weigh_against(routing, scores, chosen, chosen, choices);
}

/// Weighs the `chosen`. A rule that renormalises divides by the sum of the scores of `top_k`.
pub(super) fn weigh_against(
    routing: &Routing,
    scores: &[f32],
    top_k: ExpertSet,
    chosen: ExpertSet,
    choices: &mut [Choice],
) {
    let sum = match routing.renormalize {
        0 => 1.0,
        _ => top_k.iter().map(|expert| scores[expert]).sum::<f32>() + NEVER_ZERO,
    };
    for (choice, expert) in choices.iter_mut().zip(chosen.iter()) {
        let weight = scores[expert] / sum * routing.scale;
        *choice = Choice { expert: expert as u32, weight, slot: 0 };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(routing: Routing, bias: Option<&[f32]>, logits: &[f32], count: usize) -> Vec<Choice> {
        let mut scores = logits.to_vec();
        let mut ranks = logits.to_vec();
        score(routing.scoring, bias, &mut scores, &mut ranks);
        let open = open_experts(&routing, &ranks, &mut vec![0.0; routing.groups as usize]);
        let mut choices = vec![Choice::default(); count];
        weigh(&routing, &scores, best(&ranks, open, count), &mut choices);
        choices
    }

    fn experts(choices: &[Choice]) -> Vec<u32> {
        choices.iter().map(|choice| choice.expert).collect()
    }

    #[test]
    fn ties_go_to_the_lower_id_and_no_row_loses_a_choice() {
        let routing = Routing::new(Scoring::SOFTMAX, true);
        assert_eq!(experts(&chosen(routing, None, &[1.0, 2.0, 1.0, 2.0, 1.0], 3)), [0, 1, 3]);
        for odd in [f32::NAN, f32::NEG_INFINITY, f32::INFINITY] {
            assert_eq!(experts(&chosen(routing, None, &[odd; 4], 2)), [0, 1]);
        }
    }

    #[test]
    fn groups_and_the_bias_decide_the_choice_but_not_the_weights() {
        let sigmoid = Routing::new(Scoring::SIGMOID, true);
        let routing = Routing { groups: 2, groups_kept: 1, scale: 2.5, ..sigmoid };
        // Scores of 0.9, 0.1, 0.1 and 0.5, 0.75, 0.25: the best expert is in the worse group.
        let logits = [9.0f32, 1.0 / 9.0, 1.0 / 9.0, 1.0, 3.0, 1.0 / 3.0].map(f32::ln);
        assert_eq!(experts(&chosen(routing, None, &logits, 2)), [3, 4]);
        let choices = chosen(routing, Some(&[0.0, 0.0, 0.0, 0.0, 0.0, 0.3]), &logits, 2);
        assert_eq!(experts(&choices), [4, 5]);
        for (choice, weight) in choices.iter().zip([0.75 * 2.5, 0.25 * 2.5]) {
            assert!((choice.weight - weight).abs() < 1e-6);
        }
    }
}

//! Cache-aware routing: top-k, in which experts that a model of the expert cache holds stand in for
//! missing ones of little weight.
//!
//! The model is recurrent state, which only a sequence's own rows advance, one at a time. So the
//! choices do not depend on the batch, the chunk, a rollback, or on when a read landed.

use forebay_shared::device::Failure;
use forebay_shared::program::{Access, CacheAwareRoute, ExpertSet, ModelledExpert, Rows};

use super::route::{best, number_choice_slots, open_experts, score, weigh_against};
use super::segments::Routes;
use crate::executor::fault::TaskError;
use crate::executor::input::member;
use crate::executor::operands::Operands;
use crate::executor::ops::recurrent::advance_state;
use crate::executor::ops::vector::Vector;
use crate::executor::step::Step;
use crate::executor::worker::Core;
use crate::memory::{Area, AreaMut};

// These are the prior of the pager's policy, so that the real cache follows the model. They decide
// answers that prompt caches and batch results store, so they must not follow a change there.
const RECENCY_DECAY: f32 = 0.5;
const FREQUENCY_DECAY: f32 = 0.97;
const RECENCY_WEIGHT: f32 = 0.3;
/// Keeps the averages of an expert that is never chosen out of the denormal numbers.
const NOT_CHOSEN: f32 = 1e-4;
/// The share of its own score that a substitute is weighed by. Its output is only partly like the
/// one that it replaces, so both all and none of it are further from exact routing.
const SUBSTITUTE_WEIGHT: f32 = 0.5;

pub(in crate::executor) fn cache_aware_route(
    step: &mut Step<'_, '_>,
    op: &CacheAwareRoute,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let mut routes = operands.write(op.route.out);
    let bias = Vector::acquire_optional(step, operands, op.route.choice_bias)?;
    let router = Router {
        op,
        logits: operands.read(op.route.logits),
        bias: bias.as_ref(),
        top_k: Routes(routes.shared()).choices(),
    };
    if operands.rows() == Rows::PREFETCH {
        router.predict(step, operands, routes.reborrow())?;
    } else {
        router.route(step, operands, routes.reborrow())?;
    }
    if let Some(bias) = bias {
        bias.release(step);
    }
    number_choice_slots(step, &op.route, routes)
}

struct Router<'r, 's> {
    op: &'r CacheAwareRoute,
    logits: Area<'r>,
    bias: Option<&'r Vector<'s>>,
    top_k: usize,
}

/// The experts of one row, and how many of them plain top-k would not have chosen.
struct Chosen {
    experts: ExpertSet,
    changed: usize,
}

impl Router<'_, '_> {
    /// Routes each sequence's rows in order, and takes its model of the cache through them.
    fn route(
        &self,
        step: &mut Step<'_, '_>,
        operands: &Operands<'_>,
        mut routes: AreaMut<'_>,
    ) -> Result<(), Failure> {
        let mut changed = 0;
        advance_state(step, &operands.page_set()?, |workers, state, rows| {
            workers.run_serial(|core| {
                let cache = core.load::<ModelledExpert>(state.shared())?;
                for row in rows {
                    let chosen = self.route_row(core, cache, row, routes.reborrow().row(row))?;
                    changed += chosen.changed;
                    record(cache, self.op.capacity as usize, chosen.experts);
                }
                core.store(state, cache)
            })
        })?;
        step.preferred_choices += (routes.row_count() * self.top_k) as u64;
        step.changed_choices += changed as u64;
        Ok(())
    }

    /// Routes the rows of a prefetch against the model as the step found it, and changes no state.
    fn predict(
        &self,
        step: &mut Step<'_, '_>,
        operands: &Operands<'_>,
        mut routes: AreaMut<'_>,
    ) -> Result<(), Failure> {
        let states = operands.page_set()?;
        for run in step.input.runs() {
            let run = run?;
            let wanted = member(&states, run.source_slot)?;
            let has_state = run.positions.start > 0;
            let state = has_state.then(|| step.pages.acquire(wanted, Access::Read)).transpose()?;
            for row in 0..routes.row_count() {
                if run.rows.contains(&step.input.output(row)?) {
                    step.workers.run_serial(|core| {
                        let cache = state.as_ref().map(|it| core.load(it.area())).transpose()?;
                        let out = routes.reborrow().row(row);
                        self.route_row(core, cache.unwrap_or_default(), row, out).map(drop)
                    })?;
                }
            }
            if let Some(state) = state {
                step.pages.release(state);
            }
        }
        Ok(())
    }

    fn route_row(
        &self,
        core: &mut Core<'_>,
        cache: &[ModelledExpert],
        row: usize,
        out: AreaMut<'_>,
    ) -> Result<Chosen, TaskError> {
        let routing = &self.op.route.routing;
        core.between_tiles();
        let mut core = core.frame();
        let bias = self.bias.map(|bias| bias.decode(&mut core)).transpose()?;
        let scores = core.load(self.logits.row(row))?;
        let ranks = core.stack.alloc(scores.len())?;
        let group_ranks = core.stack.alloc(routing.groups as usize)?;
        let choices = core.stack.alloc(self.top_k)?;
        score(routing.scoring, bias.as_deref(), scores, ranks);
        let open = open_experts(routing, ranks, group_ranks);
        let plain = best(ranks, open, self.top_k);
        let chosen = substitute(self.op.strength, cache, scores, ranks, open, plain);
        for expert in chosen.experts.iter().filter(|&expert| !plain.contains(expert)) {
            scores[expert] *= SUBSTITUTE_WEIGHT;
        }
        weigh_against(routing, scores, plain, chosen.experts, choices);
        core.store(out, choices).map(|()| chosen)
    }
}

/// Replaces the missing experts of `plain`, the worst first, by the best cached ones of `open`,
/// wherever that loses less than `strength` times the mean score of `plain`.
fn substitute(
    strength: f32,
    cache: &[ModelledExpert],
    scores: &[f32],
    ranks: &[f32],
    open: ExpertSet,
    plain: ExpertSet,
) -> Chosen {
    let is_cached = |expert: usize| cache.get(expert).is_some_and(|it| it.is_cached != 0);
    let kept = best(ranks, plain, CacheAwareRoute::KEPT);
    let mut missing: ExpertSet =
        plain.iter().filter(|&expert| !is_cached(expert) && !kept.contains(expert)).collect();
    let mut spare: ExpertSet =
        open.iter().filter(|&expert| is_cached(expert) && !plain.contains(expert)).collect();
    let total: f32 = plain.iter().map(|expert| scores[expert]).sum();
    let limit = strength * total / plain.iter().count() as f32;
    let mut chosen = Chosen { experts: plain, changed: 0 };
    while let Some(expert) = worst(ranks, missing)
        && let Some(substitute) = best(ranks, spare, 1).iter().next()
    {
        missing.remove(expert);
        // With a bias the substitute can have the higher score. A strength of 0 still keeps `plain`.
        let loss = (scores[expert] - SUBSTITUTE_WEIGHT * scores[substitute]).max(0.0);
        if loss < limit {
            spare.remove(substitute);
            chosen.experts.remove(expert);
            chosen.experts.insert(substitute);
            chosen.changed += 1;
        }
    }
    chosen
}

fn worst(ranks: &[f32], among: ExpertSet) -> Option<usize> {
    among.iter().reduce(|worst, next| if ranks[next] > ranks[worst] { worst } else { next })
}

/// Updates the model with one row's choices. A missing expert takes a free cache slot, or else that
/// of the least likely expert that the row has not chosen, if it is likelier itself.
fn record(cache: &mut [ModelledExpert], capacity: usize, chosen: ExpertSet) {
    for (expert, it) in cache.iter_mut().enumerate() {
        let now = if chosen.contains(expert) { 1.0 } else { NOT_CHOSEN };
        it.recency = it.recency * RECENCY_DECAY + now * (1.0 - RECENCY_DECAY);
        it.frequency = it.frequency * FREQUENCY_DECAY + now * (1.0 - FREQUENCY_DECAY);
    }
    let mut held = cache.iter().filter(|it| it.is_cached != 0).count();
    for expert in chosen.iter() {
        if cache[expert].is_cached != 0 {
            continue;
        }
        if held < capacity {
            held += 1;
        } else if let Some(victim) = victim(cache, chosen, probability(&cache[expert])) {
            cache[victim].is_cached = 0;
        } else {
            continue;
        }
        cache[expert].is_cached = 1;
    }
}

/// The least likely of the cached experts that are not `chosen`, if it is below `limit`.
fn victim(cache: &[ModelledExpert], chosen: ExpertSet, limit: f32) -> Option<usize> {
    let idle =
        cache.iter().enumerate().filter(|(at, it)| it.is_cached != 0 && !chosen.contains(*at));
    let least = idle.map(|(at, it)| (at, probability(it))).min_by(|a, b| a.1.total_cmp(&b.1));
    least.filter(|&(_, probability)| probability < limit).map(|(expert, _)| expert)
}

fn probability(expert: &ModelledExpert) -> f32 {
    expert.recency * RECENCY_WEIGHT + expert.frequency * (1.0 - RECENCY_WEIGHT)
}

//! Hash routing: a table gives each token's experts, and the router's scores only weigh them.

use forebay_shared::device::Failure;
use forebay_shared::program::{Access, Choice, HashRoute, Routing};

use super::route::{NEVER_ZERO, number_choice_slots, score};
use super::segments::Routes;
use crate::executor::input::member;
use crate::executor::operands::Operands;
use crate::executor::ops::rows::row_tiles;
use crate::executor::pages::HeldPages;
use crate::executor::step::Step;
use crate::memory::split::ByRows;

pub(in crate::executor) fn hash_route(
    step: &mut Step<'_, '_>,
    op: &HashRoute,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let routing = &op.route.routing;
    let all_logits = operands.read(op.route.logits);
    let mut routes = operands.write(op.route.out);
    let top_k = Routes(routes.shared()).choices();
    let set = operands.page_set()?;
    let mut done = 0;
    while done < routes.row_count() {
        let wanted = (done..routes.row_count()).map(|row| member(&set, row as u32));
        let mut pages = HeldPages::new();
        step.pages.acquire_run(wanted, 1, Access::Read, &mut pages)?;
        let logits = all_logits.rows(done..done + pages.len());
        let out = routes.reborrow().rows(done..done + pages.len());
        step.workers.parallel_for(row_tiles(&logits), ByRows::new(out), |core, tiles| {
            tiles.for_each(core, |core, row, out| {
                let scores = core.load(logits.row(row))?;
                score(routing.scoring, None, scores, core.stack.alloc(scores.len())?);
                let choices = core.stack.alloc(top_k)?;
                weigh(routing, scores, core.load(pages[row].area())?, choices);
                core.store(out, choices)
            })
        })?;
        done += pages.len();
        step.pages.release_run(&mut pages);
    }
    number_choice_slots(step, &op.route, routes)
}

/// `listed` has an integer of one or two words for each choice. One that names no expert gets a
/// weight of NaN, which reaches the logits.
fn weigh(routing: &Routing, scores: &[f32], listed: &[u32], choices: &mut [Choice]) {
    for (id, choice) in listed.chunks_exact(listed.len() / choices.len()).zip(&mut *choices) {
        let score = scores.get(id[0] as usize).filter(|_| id[1..].iter().all(|&high| high == 0));
        let (expert, weight) = score.map_or((0, f32::NAN), |&score| (id[0], score));
        *choice = Choice { expert, weight, slot: 0 };
    }
    choices.sort_unstable_by_key(|choice| choice.expert);
    let sum = match routing.renormalize {
        0 => 1.0,
        _ => choices.iter().map(|choice| choice.weight).sum::<f32>() + NEVER_ZERO,
    };
    choices.iter_mut().for_each(|choice| choice.weight = choice.weight / sum * routing.scale);
}

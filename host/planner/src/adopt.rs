//! Adopts a plan that was made earlier: from a plan file, or by another MPI rank.
//!
//! The verifier has shown that it is safe. This shows that it computes these graphs from these
//! files, whatever sizes and placements its planner chose.

use bytemuck::Pod;
use forebay_shared::device::Table;
use forebay_shared::plan::{Chip, Plan, PlannedPage, ProgramHeader, ProgramId};
use forebay_shared::program::{Op, PageSetId, Tables};
use forebay_shared::verify::Verified;

use crate::assignment::unassigned;
use crate::chips::Division;
use crate::graph::{Graph, PageSetKind};
use crate::liveness::Analysis;
use crate::paging::{Inventory, MAX_WINDOWS, ModelPages, SetSizes};
use crate::planned::Planned;
use crate::request::Workload;
use crate::traffic::Traffic;

/// `None` if the plan is not one of `workloads` with this `context`. An assignment to a matrix
/// engine is dropped, since it was made for another board.
pub fn adopt(workloads: &[Workload<'_>], plan: Verified<Plan>, context: u32) -> Option<Planned> {
    let plan = unassigned(plan).ok()?;
    let division = Division::new(workloads, plan.manifest.chips).ok()?;
    let chips = division.analyse().ok()?;
    let adopted =
        plan.chips.iter().zip(&chips.0).map(|(chip, models)| adopt_chip(chip, models, context));
    let (sizes, traffic): (Vec<_>, Vec<_>) = adopted.collect::<Option<_>>()?;
    let shape = |chip: &Chip| [chip.plan.max_sequences(), chip.plan.max_outputs()];
    let are_alike = plan.chips.iter().all(|chip| shape(chip) == shape(&plan.chips[0]))
        && sizes
            .iter()
            .all(|it| (it.snapshots, it.windows) == (sizes[0].snapshots, sizes[0].windows));
    let chunk = sizes.iter().map(|it| it.chunk).min()?;
    let traffic = traffic.into_iter().sum();
    are_alike.then(|| Planned { plan, context, chunk, traffic, shards: chips.shards() })
}

fn adopt_chip(chip: &Chip, models: &[Analysis<'_>], context: u32) -> Option<(SetSizes, Traffic)> {
    let sizes = set_sizes(chip, models, context)?;
    let inventory = Inventory::cut(models, sizes, |model, id, _| {
        let program = chip.program(ProgramId::decode(model).index());
        program.weight(id).map_or(1, |record| record.rows_per_page.max(1))
    });
    let extent = |page: &PlannedPage| (page.content, page.bytes);
    let mut programs = ProgramId::all(models.len()).zip(&chip.plan.programs);
    let agrees = inventory.pages.iter().map(extent).eq(chip.pages.pages.iter().map(extent))
        && programs.all(|(id, header)| {
            computes(chip, header, models[id.model()].graph(), &inventory.models[id.model()])
        });
    agrees.then(|| (sizes, Traffic::of(models, &inventory.models, &chip.pages)))
}

/// The sizes of the chip's steps, if it has a decode and a prefill program for each model, and room
/// for the context.
fn set_sizes(chip: &Chip, models: &[Analysis<'_>], context: u32) -> Option<SetSizes> {
    let programs = &chip.plan.programs;
    if programs.len() != ProgramId::all(models.len()).len() {
        return None;
    }
    let sequences = chip.plan.max_sequences();
    let outputs = chip.plan.max_outputs();
    let snapshots = models.iter().enumerate().any(|(index, model)| {
        let mut sets = (0..).zip(&model.graph().page_sets);
        let first = sets.find(|(_, set)| set.kind == PageSetKind::Recurrent);
        let program = chip.program(ProgramId::decode(index).index());
        let planned = first.and_then(|(id, _)| program.page_set(PageSetId(id)));
        planned.is_some_and(|set| set.pages > sequences)
    });
    let chunk = programs.last()?.step_rows;
    let has_its_pages = |sizes: &SetSizes| {
        models.iter().enumerate().all(|(index, model)| {
            let program = chip.program(ProgramId::decode(index).index());
            let planned = (0..).map_while(|id| program.page_set(PageSetId(id)));
            planned.map(|set| u64::from(set.pages)).eq(sizes.pages(model.graph()))
        })
    };
    let sizes = [None]
        .into_iter()
        .chain((1..=MAX_WINDOWS).map(Some))
        .map(|windows| SetSizes { context, sequences, snapshots, windows, chunk })
        .find(has_its_pages)?;
    let takes_steps = |model| {
        let [decode, prefill] = ProgramId::of_model(model).map(|id| &programs[id.index()]);
        [decode, prefill].iter().all(|program| program.output_rows == outputs)
            && (1..=sizes.chunk).contains(&decode.step_rows)
            && prefill.step_rows == sizes.chunk
    };
    let holds = |model: &Analysis<'_>| {
        (context <= model.workload.max_positions || model.workload.is_draft)
            && sizes.all_pages(model.graph()) <= chip.pages.pages.len() as u64
    };
    let agrees = ![context, sequences, outputs].contains(&0)
        && sizes.block_table_entries(models) == u64::from(chip.plan.kv_blocks())
        && (0..models.len()).all(takes_steps)
        && models.iter().all(holds);
    agrees.then_some(sizes)
}

fn computes(chip: &Chip, header: &ProgramHeader, graph: &Graph, pages: &ModelPages) -> bool {
    let ops: Vec<_> = graph.ops.iter().map(Op::encode).collect();
    header.result == graph.result.buffer
        && holds(chip, header.ops, &ops)
        && holds(chip, header.constants, &graph.constants)
        && holds(chip, header.weights, &pages.weights)
        && holds(chip, header.page_sets, &pages.sets)
}

fn holds<T: Pod>(chip: &Chip, table: Table<T>, records: &[T]) -> bool {
    let words = table.words();
    chip.words.get(words.start as usize..words.end as usize).unwrap_or_default()
        == bytemuck::cast_slice::<T, u32>(records)
}

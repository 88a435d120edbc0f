//! Assigns each GEMM of a finished plan to the cores or to the board's matrix engine, and picks the
//! weights that stay in the engine's memory.
//!
//! It moves no byte of the plan, so it runs once the board has stated its capabilities.

use std::collections::{BTreeMap, BTreeSet};

use forebay_shared::device::{EngineCapabilities, GemmLayout, Table};
use forebay_shared::plan::{Chip, PagePlacement, Plan, PlannedPage, Program, ProgramId};
use forebay_shared::program::{
    Access, BufferId, GemmOp, OpRecord, PageId, Rows, Unit, WeightRecord,
};
use forebay_shared::verify::{self, Verified, VerifyError};
use forebay_shared::weight::ActivationFormat;

/// A matrix engine, and what it may be given.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct EngineRequest {
    /// What the board states.
    pub engine: EngineCapabilities,
    /// The cap on the weights that each chip pins in the engine's memory.
    pub memory_bytes: u64,
    /// Whether it may take the experts' GEMMs of a forward pass.
    pub forward_experts: bool,
    /// Whether it may take those of a backward pass.
    pub backward_experts: bool,
}

impl EngineRequest {
    /// All that `engine` can take, with as much of its memory as `memory_cap` allows.
    pub fn new(engine: EngineCapabilities, memory_cap: Option<u64>) -> Self {
        let memory_bytes = engine.memory_bytes.min(memory_cap.unwrap_or(u64::MAX));
        Self { engine, memory_bytes, forward_experts: true, backward_experts: true }
    }

    fn allows(&self, gemm: &GemmOp) -> bool {
        let is_wanted = match (gemm.is_grouped, gemm.layout) {
            (false, _) => true,
            (true, GemmLayout::Nt) => self.forward_experts,
            (true, _) => self.backward_experts,
        };
        is_wanted && self.engine.takes(gemm.layout, gemm.weight_type, gemm.weight.columns)
    }
}

/// What a plan gives to the matrix engine. Sizes are those of the fullest chip.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Assignment {
    /// The engine, as the board states it.
    pub engine: EngineCapabilities,
    /// The size of the engine's memory tier.
    pub memory_bytes: u64,
    /// The weights that stay there after their first use.
    pub pinned_bytes: u64,
    /// The weights that it gets anew for each use.
    pub unpinned_bytes: u64,
    /// Whether it sums any float weights in an order of its own, and so gives other logits than the
    /// cores.
    pub changes_bits: bool,
}

/// Replaces the plan's assignment with one for `request`, or puts everything on the cores without
/// one. The result is verified again.
pub fn assign(
    plan: Verified<Plan>,
    request: Option<&EngineRequest>,
) -> Result<(Verified<Plan>, Option<Assignment>), VerifyError> {
    let Some(request) = request else { return Ok((unassigned(plan)?, None)) };
    let mut plan = plan.into_inner();
    let mut assignment = Assignment {
        engine: request.engine,
        memory_bytes: request.memory_bytes,
        pinned_bytes: 0,
        unpinned_bytes: 0,
        changes_bits: false,
    };
    for chip in &mut plan.chips {
        assign_chip(chip, request, &mut assignment);
    }
    let plan = verify::plan(plan)?;
    for chip in 0..plan.chips.len() {
        let bytes = verify::assignment(&plan, chip, Some(&request.engine), request.memory_bytes)?;
        assignment.pinned_bytes = assignment.pinned_bytes.max(bytes);
    }
    Ok((plan, Some(assignment)))
}

/// The same plan with everything on the cores.
pub(crate) fn unassigned(plan: Verified<Plan>) -> Result<Verified<Plan>, VerifyError> {
    let is_on_cores = |program: Program<'_, [u32]>| {
        let mut records = (0..).map_while(|op| program.header.ops.get(program.words, op));
        records.all(|record| record.unit() == Unit::CORES)
    };
    if plan.chips.iter().flat_map(Chip::programs).all(is_on_cores) {
        return Ok(plan);
    }
    let mut plan = plan.into_inner();
    for chip in &mut plan.chips {
        for header in chip.plan.programs.clone() {
            set_units(chip, header.ops, |_| Unit::CORES);
        }
    }
    verify::plan(plan)
}

fn assign_chip(chip: &mut Chip, request: &EngineRequest, assignment: &mut Assignment) {
    // A model's decode and prefill programs share their operations. The larger one decides.
    let mut largest = BTreeMap::new();
    for (index, header) in chip.plan.programs.iter().enumerate() {
        let best: &mut usize = largest.entry(header.ops.words().start).or_insert(index);
        if header.step_rows > chip.plan.programs[*best].step_rows {
            *best = index;
        }
    }
    let choose = |&index: &usize| (index, choose(&chip.program(index), request));
    let chosen: Vec<_> = largest.values().map(choose).collect();
    let gemms = chosen.iter().flat_map(|(_, ops)| ops.values().flatten());
    let is_float =
        |gemm: &GemmOp| gemm.weight_type.activation_format() != ActivationFormat::Block32;
    // No result depends on a draft model's bits.
    let is_target = |index: usize| chip.has_phases() || index < ProgramId::decode(1).index();
    let of_target = chosen.iter().filter(|(index, _)| is_target(*index));
    assignment.changes_bits |= request.engine.has(EngineCapabilities::OWN_FLOAT_ORDER)
        && of_target.flat_map(|(_, ops)| ops.values().flatten()).any(is_float);
    let (pinned, unpinned_bytes) = pin(chip, gemms, request.memory_bytes);
    assignment.unpinned_bytes = assignment.unpinned_bytes.max(unpinned_bytes);

    for (index, ops) in &chosen {
        set_units(chip, chip.plan.programs[*index].ops, |op| match ops.get(&op) {
            None => Unit::CORES,
            Some(Some(gemm))
                if gemm.layout == GemmLayout::Nt && pinned.contains(&gemm.weight.first_page) =>
            {
                Unit::ENGINE_PINNED
            }
            Some(_) => Unit::ENGINE,
        });
    }
}

/// The operations of a program that leave the cores, by number: GEMMs, and with `None` their packs.
fn choose(program: &Program<'_, [u32]>, request: &EngineRequest) -> BTreeMap<u32, Option<GemmOp>> {
    // A router is tiny, and a last bit of its logits can pick another expert.
    let router_logits: BTreeSet<BufferId> =
        program.ops().filter_map(|op| Some(op.route()?.logits.buffer)).collect();

    let mut chosen = BTreeMap::new();
    let mut packed = BTreeSet::new();
    let mut used_by_cores = BTreeSet::new();
    for (op, index) in program.ops().zip(0..) {
        let demands = op.check(program).expect("the plan is verified");
        let floats = op.packed_floats(program);
        let is_router = demands.operands.iter().any(|operand| {
            operand.access == Access::Write && router_logits.contains(&operand.view.buffer)
        });
        let has_rows = demands.rows != Rows::PREFETCH
            && program.header.capacity(demands.rows) >= request.engine.min_rows;
        let gemm = op.as_gemm(program);
        let can_leave =
            has_rows && !is_router && gemm.map_or(floats.is_some(), |gemm| request.allows(&gemm));
        if can_leave {
            chosen.insert(index, gemm);
            packed.extend(floats.filter(|_| gemm.is_none()).map(|view| view.buffer));
        }
        let for_cores = demands.operands.iter().filter(|operand| {
            !can_leave || floats != Some(operand.view) || operand.buffer.outlives_step()
        });
        used_by_cores.extend(for_cores.map(|operand| operand.view.buffer));
    }
    chosen.retain(|&index, _| {
        let floats = program.op(index).and_then(|op| op.packed_floats(program));
        floats.is_none_or(|it| packed.contains(&it.buffer) && !used_by_cores.contains(&it.buffer))
    });
    chosen
}

/// The first page of each weight that gets a place in the engine's memory, and the bytes of the
/// others. Dense weights come before experts, which a step may skip, and streamed ones first.
fn pin<'a>(
    chip: &Chip,
    gemms: impl Iterator<Item = &'a GemmOp>,
    mut room: u64,
) -> (BTreeSet<PageId>, u64) {
    let is_resident = |page: &PlannedPage| matches!(page.home, PagePlacement::Device(..));
    let mut gemms: Vec<_> = gemms.filter(|gemm| gemm.layout != GemmLayout::Tn).collect();
    gemms.sort_by_key(|gemm| {
        let is_resident = pages(chip, &gemm.weight).iter().all(is_resident);
        (gemm.is_grouped, is_resident, gemm.weight.first_page)
    });
    gemms.dedup_by_key(|gemm| gemm.weight.first_page);

    let mut pinned = BTreeSet::new();
    let mut unpinned_bytes = 0;
    for gemm in gemms {
        let bytes: u64 = pages(chip, &gemm.weight).iter().map(|it| u64::from(it.bytes)).sum();
        if gemm.layout == GemmLayout::Nt && !chip.pages.is_mutable(&gemm.weight) && bytes <= room {
            room -= bytes;
            pinned.insert(gemm.weight.first_page);
        } else {
            unpinned_bytes += bytes;
        }
    }
    (pinned, unpinned_bytes)
}

fn pages<'a>(chip: &'a Chip, weight: &WeightRecord) -> &'a [PlannedPage] {
    &chip.pages.pages[weight.first_page.index()..weight.page(weight.matrices, 0).index()]
}

fn set_units(chip: &mut Chip, ops: Table<OpRecord>, unit_of: impl Fn(u32) -> Unit) {
    let words = &mut chip.words[ops.words().start as usize..ops.words().end as usize];
    for (record, op) in bytemuck::cast_slice_mut::<u32, OpRecord>(words).iter_mut().zip(0..) {
        *record = record.on(unit_of(op));
    }
}

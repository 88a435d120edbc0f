//! Builds the plan from the chosen placements: the firmware's tables, and the `MemoryPlan`,
//! `ResidencyPlan` and `TpManifest`.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use forebay_shared::device::{ExchangeArea, Table};
use forebay_shared::plan::{
    Chip, ChipPlan, MemoryPlan, NameId, Names, Placement, Plan, PlannedBuffer, ProgramHeader,
    Reserve, ResidencyPlan, Role, StepTables, Tier,
};
use forebay_shared::program::{BufferRecord, Op, PageSetRecord};

use crate::chips::{ChipFit, Chips, Division};
use crate::error::PlanError;
use crate::fit::Fit;
use crate::liveness::Analysis;
use crate::pack::{self, Block};
use crate::programs::{self, ProgramLayout};
use crate::request::PlanRequest;
use crate::tables::TableWriter;

pub(super) fn assemble(
    division: &Division<'_>,
    analysed: &Chips<'_>,
    fits: &[ChipFit],
) -> Result<Plan, PlanError> {
    let mut names = NameTable::default();
    let mut residency = ResidencyPlan::default();
    let mut memory = Vec::new();
    let mut chips = Vec::new();
    for (number, (models, (request, fit))) in analysed.0.iter().zip(fits).enumerate() {
        let exchange_area = analysed.exchange_area(number);
        chips.push(chip(models, request, fit, exchange_area).ok_or(PlanError::TooLarge)?);
        let [sram, hbm] = fit.banks;
        residency.mode = residency.mode.max(fit.mode);
        residency.sram_bytes = residency.sram_bytes.max(sram.bytes);
        residency.hbm_bytes = residency.hbm_bytes.max(hbm.bytes);
        residency.host_bytes += fit.host_bytes(request);
        residency.reserve.push(Reserve { sram_bytes: sram.frames, hbm_bytes: hbm.frames });

        let names = &mut names;
        let memory = &mut memory;
        let residency = &mut residency;
        let mut report = Report { fit, chip: number as u32, names, memory, residency };
        models.iter().enumerate().for_each(|(index, model)| report.model(index, model));
    }
    let manifest = division.manifest(&mut |name| names.shared(name));
    Ok(Plan { names: names.names, memory, residency, manifest, chips })
}

#[derive(Default)]
struct NameTable {
    names: Names,
    known: HashMap<String, NameId>,
}

impl NameTable {
    /// An id of its own, for an intermediate: several may have one name.
    fn own(&mut self, name: &str) -> NameId {
        let id = self.names.add(name);
        self.known.entry(name.to_owned()).or_insert(id);
        id
    }

    /// One id for all mentions of a tensor, on whichever chip and in the manifest.
    fn shared(&mut self, name: &str) -> NameId {
        *self.known.entry(name.to_owned()).or_insert_with(|| self.names.add(name))
    }
}

fn chip(
    models: &[Analysis<'_>],
    request: &PlanRequest,
    fit: &Fit,
    mut exchange: ExchangeArea,
) -> Option<Chip> {
    let mut tables = TableWriter::default();
    let mut programs = heapless::Vec::new();
    for (index, (model, pages)) in models.iter().zip(&fit.models).enumerate() {
        let graph = model.graph();
        let ops = tables.write(&graph.ops.iter().map(Op::encode).collect::<Vec<_>>())?;
        let weights = tables.write(&pages.weights)?;
        let page_sets = tables.write(&pages.sets)?;
        let constants = tables.write(&graph.constants)?;
        let result = graph.result.buffer;
        for program in programs::of_model(index, model, fit) {
            let header = ProgramHeader {
                step_rows: program.placed.shape.rows,
                output_rows: program.placed.shape.outputs,
                result,
                ops: part_of(ops, &program.ops),
                buffers: tables.write(&program.buffers)?,
                weights,
                page_sets,
                constants,
            };
            programs.push(header).ok()?;
        }
    }
    let page_entries = tables.reserve(fit.pages.pages.len())?;
    let step = StepTables {
        runs: tables.reserve(request.sequences as usize)?,
        outputs: tables.reserve(fit.programs[0].shape.outputs as usize)?,
        blocks: tables.reserve(fit.block_table_entries as usize)?,
        op_starts: tables.reserve(models.iter().map(|model| model.graph().ops.len()).max()?)?,
    };
    let page_returns = tables.reserve(fit.pages.pages.len())?;
    if exchange.chips > 1 {
        exchange.first_word =
            tables.end.next_multiple_of(ExchangeArea::PAGE_WORDS).try_into().ok()?;
        tables.end = exchange.words().end;
    }
    let plan = ChipPlan {
        cores: request.cores,
        scratch_bytes: fit.scratch_bytes.try_into().ok()?,
        banks: fit.banks,
        page_entries,
        page_returns,
        table_words: tables.end.try_into().ok()?,
        step,
        exchange,
        programs,
    };
    Some(Chip { plan, words: tables.words, pages: fit.pages.clone() })
}

/// Some of the records of a table.
fn part_of<T: bytemuck::Pod>(table: Table<T>, records: &Range<u32>) -> Table<T> {
    let skipped_words = records.start * (size_of::<T>() / 4) as u32;
    Table::new(table.words().start as u32 + skipped_words, records.len() as u32)
}

struct Report<'a> {
    fit: &'a Fit,
    chip: u32,
    names: &'a mut NameTable,
    memory: &'a mut Vec<MemoryPlan>,
    residency: &'a mut ResidencyPlan,
}

impl Report<'_> {
    fn model(&mut self, index: usize, model: &Analysis<'_>) {
        let fit = self.fit;
        let graph = model.graph();
        let programs = programs::of_model(index, model, fit);
        let all_programs = programs.iter().map(|program| program.id.bit()).sum();
        let pages = &fit.models[index];
        for &id in model.weights().filter(|id| !pages.shared.contains(id)) {
            self.paged(
                &model.workload.name_of(&graph.weights[id.index()].name),
                Role::Weight,
                all_programs,
                pages.of_weight(id),
            );
        }
        for table in model.counted_ngram_tables {
            self.residency.record(Placement {
                tensor: self.names.shared(&model.workload.name_of(&table.name)),
                programs: all_programs,
                chip: self.chip,
                role: Role::Weight,
                tier: Tier::Disk,
                bytes: table.bytes(),
            });
        }
        for (set, record) in graph.page_sets.iter().zip(&pages.sets) {
            let name = model.workload.name_of(&set.name);
            if set.kind.is_by_row() {
                self.input(&name, all_programs, record);
            } else {
                let first = record.first_page.index();
                self.paged(&name, Role::State, all_programs, first..first + record.pages as usize);
            }
        }
        let names: Vec<_> = graph
            .values
            .iter()
            .map(|value| self.names.own(&model.workload.name_of(&value.name)))
            .collect();
        for program in &programs {
            let memory = memory_plan(program, &names);
            for (buffer, id) in
                memory.buffers.iter().zip(0..).filter(|(buffer, _)| buffer.bytes > 0)
            {
                let role = match program.buffers[id as usize] {
                    record if record.outlives_step() => Role::State,
                    _ if id == graph.result.buffer.0 => Role::Result,
                    _ => Role::Intermediate,
                };
                let PlannedBuffer { name: tensor, tier, bytes, .. } = *buffer;
                self.residency.record(Placement {
                    tensor,
                    programs: program.id.bit(),
                    chip: self.chip,
                    role,
                    tier,
                    bytes,
                });
            }
            self.memory.push(memory);
        }
    }

    /// The rows that a step looks up, which pass through the demand ring.
    fn input(&mut self, name: &str, programs: u32, set: &PageSetRecord) {
        let tensor = self.names.shared(name);
        let tier = self.fit.pages.demand_window.bank.into();
        let role = Role::Input;
        let bytes = u64::from(set.pages) * u64::from(set.page_bytes);
        self.residency.record(Placement { tensor, programs, chip: self.chip, role, tier, bytes });
    }

    fn paged(&mut self, name: &str, role: Role, programs: u32, pages: Range<usize>) {
        let tensor = self.names.shared(name);
        let mut by_tier = BTreeMap::new();
        for page in &self.fit.pages.pages[pages] {
            *by_tier.entry(page.home.tier()).or_default() += u64::from(page.bytes);
        }
        for (tier, bytes) in by_tier {
            self.residency.record(Placement {
                tensor,
                programs,
                chip: self.chip,
                role,
                tier,
                bytes,
            });
        }
    }
}

fn memory_plan(program: &ProgramLayout<'_>, names: &[NameId]) -> MemoryPlan {
    let ProgramLayout { placed, buffers: records, .. } = program;
    let block = |(record, whole): (&BufferRecord, &Block)| Block {
        live_range: record.first_op..record.last_op.saturating_add(1),
        bytes: if record.row_bytes > 0 { whole.bytes } else { 0 },
    };
    let blocks: Vec<_> = records.iter().zip(&placed.blocks).map(block).collect();
    let live: Vec<_> = blocks.iter().filter(|block| block.bytes > 0).cloned().collect();
    let mut plan = MemoryPlan::default();
    (plan.max_live_tensors, plan.lower_bound_bytes) = pack::lower_bound(&live);
    plan.peak_memory_bytes = placed.bytes.iter().sum();

    for ((record, block), &name) in records.iter().zip(&blocks).zip(names) {
        let BufferRecord { offset, first_op, last_op, .. } = *record;
        let buffer = PlannedBuffer {
            name,
            tier: record.bank.into(),
            offset,
            bytes: block.bytes,
            first_op,
            last_op,
        };
        let was_there = |old: &PlannedBuffer| {
            old.tier == buffer.tier && (old.offset..old.offset + old.bytes).contains(&offset)
        };
        if block.bytes > 0
            && let Some(earlier) = plan.buffers.iter().rposition(was_there)
        {
            plan.reuse_opportunities.push((earlier as u32, plan.buffers.len() as u32));
        }
        plan.buffers.push(buffer);
    }
    plan
}

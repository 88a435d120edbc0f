//! Divides the budget between scratch, buffers, staging rings, the KV cache and weights.
//!
//! An attempt takes the preferred sizes, halved some number of times. The first attempt that fits
//! wins, so a budget is refused only if the leanest one fails.

use forebay_shared::plan::ExecutionResidency::{
    self, DenseDiskStream, FullyResident, LayerwiseHost,
};
use forebay_shared::plan::{
    BLOCK_BYTES, BankPlan, Content, PagePlacement, PagePlan, PlannedPage, ProgramId, ProgramKind,
    Tier,
};
use forebay_shared::size::{KIB, MIB};
use forebay_shared::weight::KV_BLOCK_POSITIONS;

use crate::buffers::{self, Buffers, StepShape};
use crate::graph::{PageSet, PageSetKind, Weight};
use crate::liveness::Analysis;
use crate::paging::{Inventory, ModelPages, SetSizes};
use crate::pinning::{Ranking, Space};
use crate::placement::{MIN_STAGING_RING_PAGES, Placer, STAGING_RING_PAGES};
use crate::request::{Limit, PlanRequest};
use crate::table_budget::{Paging, TableBudget};

const SRAM_PER_CORE: u64 = MIB;
const MAX_SCRATCH: u64 = 768 * KIB;
/// The default context, where the budget holds it.
pub const DEFAULT_CONTEXT: u32 = 4096;
/// Sliding windows lengthen the default context up to this.
pub const MAX_DEFAULT_CONTEXT: u32 = 32_768;
/// The default context of the smallest budget.
pub const MIN_DEFAULT_CONTEXT: u32 = 256;

/// Reads of this size reach a disk's full speed.
const PAGE_BYTES: u64 = MIB;
const MIN_PAGE_BYTES: u64 = 16 * KIB;
/// Very large models get larger pages, so that the tables stay small beside the budget.
const MAX_WEIGHT_PAGES: u64 = 1 << 16;
/// Pages grow up to this size to fit a board's tables.
const MAX_PAGE_BYTES: u64 = 64 * MIB;
const MAX_PAGES: u64 = 1 << 24;
/// What the plan, the pager and the page table keep for each page.
const PAGE_RECORD_BYTES: u64 = 112;
/// Enough for some dozens of KV pages in flight.
const DEMAND_RING_BYTES: u64 = 2 * MIB;

/// Past this a longer chunk gains nothing from resident weights, and its buffers leave the cache.
const RESIDENT_CHUNK: u32 = 512;
const STREAMED_CHUNK: u32 = 8192;

/// With this many halvings every size is at its least.
const LEANEST: u32 = 16;

/// One chip's budget, divided: every buffer and page has a placement.
#[derive(Debug)]
pub(super) struct Fit {
    pub mode: ExecutionResidency,
    pub context: u32,
    pub chunk: u32,
    pub block_table_entries: u32,
    pub scratch_bytes: u64,
    /// Indexed by `ProgramId`: decode and prefill, for each model.
    pub programs: Vec<Buffers>,
    pub banks: [BankPlan; 2],
    pub pages: PagePlan,
    pub models: Vec<ModelPages>,
    /// The plan and the tables, on both sides, and the host's copy of the results.
    pub bookkeeping_bytes: u64,
}

impl Fit {
    /// All of the machine's RAM that is not a bank.
    pub fn host_bytes(&self, request: &PlanRequest) -> u64 {
        request.host.processes
            + request.host.tokenizer
            + self.bookkeeping_bytes
            + self.pages.host_cache_bytes
    }

    /// What the memory goes to at its peak, for a message.
    pub fn memory_parts(&self, request: &PlanRequest) -> Vec<(u64, &'static str)> {
        let host = request.host;
        let banks = self.banks[0].bytes + self.banks[1].bytes;
        let weights = self
            .pages
            .pages
            .iter()
            .filter(|page| page.is_weights() && page.home != PagePlacement::Source);
        let weights: u64 =
            weights.map(PlannedPage::span_bytes).sum::<u64>() + self.pages.expert_cache.bytes;
        let working: u64 = self.banks.iter().map(|bank| bank.frames).sum::<u64>()
            + self.pages.weight_window.bytes
            + self.pages.demand_window.bytes
            + self.pages.expert_window.bytes
            + self.bookkeeping_bytes;
        let mut parts = vec![(host.processes, "the program")];
        if request.board.has_own_banks {
            parts.extend([
                (host.tokenizer_peak.max(host.tokenizer), "the tokenizer"),
                (self.bookkeeping_bytes, "the plan"),
                (self.pages.host_cache_bytes, "weights"),
            ]);
        } else if self.mode == DenseDiskStream
            && host.tokenizer + working + MIB < host.tokenizer_peak.min(banks)
        {
            parts.push((host.tokenizer_peak, "loading the tokenizer"));
        } else {
            parts.extend([
                (host.tokenizer, "the tokenizer"),
                (working, "buffers"),
                (weights, "weights"),
            ]);
        }
        parts.retain(|(bytes, _)| *bytes > 0);
        parts
    }
}

pub(super) fn best(models: &[Analysis<'_>], request: &PlanRequest) -> Result<Fit, Limit> {
    let fit = |request: &PlanRequest| {
        preferred(models, request).map(|fit| wholly_in_sram(models, request, &fit).unwrap_or(fit))
    };
    let plain = fit(request)?;
    let spare_outputs = request.optional.spare_outputs;
    if plain.mode != FullyResident || spare_outputs == 0 {
        return Ok(plain);
    }
    let gives_up_nothing = |wider: &Fit| {
        wider.mode == FullyResident
            && wider.context == plain.context
            && wider.chunk == plain.chunk
            && wider.scratch_bytes == plain.scratch_bytes
            && wider.pages.spill_bytes <= plain.pages.spill_bytes
            && wider.pages.host_cache_bytes <= plain.pages.host_cache_bytes
            && (wider.banks[1].bytes == 0) == (plain.banks[1].bytes == 0)
    };
    let wider = fit(&PlanRequest { outputs: request.outputs + spare_outputs, ..request.clone() });
    Ok(wider.ok().filter(gives_up_nothing).unwrap_or(plain))
}

/// A model that fits in SRAM with the same context gives up some scratch and chunk to stay there.
fn wholly_in_sram(models: &[Analysis<'_>], request: &PlanRequest, fit: &Fit) -> Option<Fit> {
    let pages = fit.pages.pages.iter().filter(|page| page.content != Content::Row);
    let sram = request.sram.unwrap_or(u64::from(request.cores) * SRAM_PER_CORE);
    if fit.mode != FullyResident
        || has_phases(models)
        || fit.banks[1].bytes == 0
        || pages.map(PlannedPage::span_bytes).sum::<u64>() >= sram
    {
        return None;
    }
    let request = &PlanRequest { hbm: Some(0), context: Some(fit.context), ..request.clone() };
    (0..=LEANEST)
        .filter_map(|halvings| Attempt { models, request, mode: fit.mode, halvings }.run().ok())
        .find(|fit| fit.pages.host_cache_bytes + fit.pages.spill_bytes == 0)
}

fn preferred(models: &[Analysis<'_>], request: &PlanRequest) -> Result<Fit, Limit> {
    let attempt = |mode, halvings| Attempt { models, request, mode, halvings }.run();
    if request.residency.is_none() {
        // Resident weights are worth a shorter chunk, but not a cache that spills.
        let spills_early = |fit: &Fit| fit.pages.spill_bytes > 0 && request.context.is_none();
        let resident = (0..=3)
            .filter_map(|halvings| attempt(FullyResident, halvings).ok())
            .find(|fit| !spills_early(fit));
        if let Some(fit) = resident {
            return Ok(fit);
        }
    }
    let mode = request.residency.unwrap_or(DenseDiskStream);
    // Asked first, so that the smallest budget is the same whoever looks for it.
    let leanest = leanest(models, request)?;
    Ok((0..LEANEST).find_map(|halvings| attempt(mode, halvings).ok()).unwrap_or(leanest))
}

pub(super) fn leanest(models: &[Analysis<'_>], request: &PlanRequest) -> Result<Fit, Limit> {
    let mode = request.residency.unwrap_or(DenseDiskStream);
    Attempt { models, request, mode, halvings: LEANEST }.run()
}

struct Attempt<'a> {
    models: &'a [Analysis<'a>],
    request: &'a PlanRequest,
    mode: ExecutionResidency,
    halvings: u32,
}

impl Attempt<'_> {
    fn run(&self) -> Result<Fit, Limit> {
        let PlanRequest { memory, host, board, cores, sequences, outputs, optional, .. } =
            *self.request;
        let outputs = outputs
            + if self.mode == FullyResident { 0 } else { optional.outputs >> self.halvings };
        // The kernel's page tables and its index of shared memory take under 1% of what they map.
        let ram = memory - memory / 128;
        ram.checked_sub(host.processes + host.tokenizer_peak).ok_or(Limit::Memory)?;
        let ram = ram.checked_sub(host.processes + host.tokenizer).ok_or(Limit::Memory)?;

        let (scratch_bytes, [sram, hbm]) = self.scratch_and_banks();
        let all_scratch = scratch_bytes * u64::from(cores);
        // Training works on whole batches, whose activations and weights are far larger than SRAM.
        let sram = if has_phases(self.models) && hbm > 0 { sram.min(all_scratch) } else { sram };
        let sram_left = sram.checked_sub(all_scratch).ok_or(Limit::Sram)?;
        let (main_limit, main_bank) =
            if hbm == 0 { (Limit::Sram, sram_left) } else { (Limit::Hbm, hbm) };
        let usable = if board.has_own_banks { main_bank } else { main_bank.min(ram) };

        let context = self.context(usable);
        let decode = StepShape { rows: sequences.max(outputs), outputs };
        let prefill = self.prefill_shape(decode, context, (usable / 6) >> self.halvings);
        let snapshots = optional.snapshots || outputs > sequences;
        // The last window, that at the end of the prompt, and that of a prefix which requests share.
        // A single sequence gives up the third before anything else is halved.
        let keeps_shared = sequences > 1 || self.halvings == 0;
        let windows = Some(if optional.snapshots { 2 + u32::from(keeps_shared) } else { 1 });
        let sets = SetSizes { context, sequences, snapshots, windows, chunk: prefill.rows };
        let sets = SetSizes { context: self.context_with_windows(sets), ..sets };
        let paging = Paging { page_bytes: self.page_bytes(usable), sets };
        let Paging { page_bytes, sets: sizes } = self.within_tables(paging, decode, usable)?;
        let context = sizes.context;
        let prefill = StepShape { rows: sizes.chunk, ..prefill };

        let for_buffers = if hbm == 0 { u64::MAX } else { sram_left };
        let programs = ProgramId::all(self.models.len()).map(|id| {
            let shape = match id.kind() {
                ProgramKind::Decode => decode,
                ProgramKind::Prefill => prefill,
            };
            buffers::place(&self.models[id.model()], shape, for_buffers)
        });
        let programs: Vec<_> = programs.collect();

        let set_pages: u64 = self.models.iter().map(|model| sizes.all_pages(model.graph())).sum();
        if set_pages > MAX_PAGES {
            return Err(Limit::Memory);
        }
        let inventory = Inventory::new(self.models, page_bytes, sizes);
        let bookkeeping_bytes = self.bookkeeping_bytes(&inventory, sizes)
            + optional.ngram_index_bytes(context, sequences, outputs);

        let mut banks = [(0, all_scratch), (1, 0)].map(|(bank, buffers)| {
            let end =
                buffers + programs.iter().map(|program| program.bytes[bank]).max().unwrap_or(0);
            BankPlan { buffers, frames: end, bytes: end }
        });
        if banks[0].frames > sram || banks[1].frames > hbm {
            return Err(main_limit);
        }
        let free = [(0, sram), (1, hbm)]
            .map(|(bank, cap)| banks[bank].frames.next_multiple_of(BLOCK_BYTES)..cap);
        let reserve = if board.has_own_banks { 0 } else { free[0].start + free[1].start };
        let space = Space {
            ram: ram.checked_sub(bookkeeping_bytes + reserve).ok_or(Limit::Memory)?,
            has_own_banks: board.has_own_banks,
            banks: free.clone(),
            host: 0..self.request.host_cache.unwrap_or(u64::MAX),
        };
        let ranking = Ranking::new(self.models, &inventory, sizes);
        let weight_pages: Vec<_> =
            ranking.weights().chain(ranking.mutable.iter().copied()).collect();
        let placer = Placer {
            request: self.request,
            mode: self.mode,
            ranking,
            pages: inventory.pages,
            space,
            main_limit,
            state_share: self.state_share(usable),
            weight_ring: (STAGING_RING_PAGES * page_bytes).min((usable / 6) >> self.halvings),
            demand_ring: DEMAND_RING_BYTES.min(usable / 16) >> self.halvings,
        };
        let (pages, space) = placer.place()?;
        for ((bank, before), after) in banks.iter_mut().zip(free).zip(space.banks) {
            bank.bytes = if after.start > before.start { after.start } else { bank.frames };
        }

        let mode = self
            .request
            .residency
            .unwrap_or_else(|| mode_of(weight_pages.iter().map(|&page| &pages.pages[page])));
        let chunk = prefill.rows;
        let block_table_entries =
            u32::try_from(sizes.block_table_entries(self.models)).or(Err(Limit::Memory))?;
        let models = inventory.models;
        Ok(Fit {
            mode,
            context,
            chunk,
            block_table_entries,
            scratch_bytes,
            programs,
            banks,
            pages,
            models,
            bookkeeping_bytes,
        })
    }

    /// Each core's scratch, and the caps on SRAM and HBM.
    fn scratch_and_banks(&self) -> (u64, [u64; 2]) {
        let request = self.request;
        let cores = u64::from(self.request.cores);
        let min_scratch = self
            .models
            .iter()
            .map(|model| model.scratch_bytes)
            .max()
            .unwrap_or(0)
            .next_multiple_of(64);
        let sram = request.sram.unwrap_or(cores * SRAM_PER_CORE.max(2 * min_scratch));
        let hbm = request.hbm.unwrap_or(u64::MAX);
        // Without HBM, most of SRAM is needed for frames.
        let share = if hbm == 0 { sram / 4 } else { sram / 4 * 3 };
        let share =
            if request.board.has_own_banks { share } else { share.min(request.memory / 16) };
        let preferred = (share / cores).min(MAX_SCRATCH) >> self.halvings.saturating_sub(3);
        (min_scratch.max(preferred / 64 * 64), [sram, hbm])
    }

    /// Gives up as little of the preferred `paging` as a board's fixed tables demand.
    fn within_tables(
        &self,
        paging: Paging,
        decode: StepShape,
        usable: u64,
    ) -> Result<Paging, Limit> {
        let Some(bytes) = self.request.board.table_bytes else { return Ok(paging) };
        // The staging rings of weights and of experts must leave room for the rest.
        let streamable = usable / (2 * MIN_STAGING_RING_PAGES + 2);
        let largest = if self.mode == FullyResident { u64::MAX } else { streamable };
        let budget = TableBudget {
            models: self.models,
            bytes,
            outputs: decode.outputs,
            max_page_bytes: largest.min(MAX_PAGE_BYTES),
            min_chunk: decode.rows,
            min_context: self.request.context.unwrap_or(MIN_DEFAULT_CONTEXT),
        };
        budget.fit(paging).ok_or(Limit::Tables)
    }

    /// The context, if every layer kept every block.
    fn context(&self, usable: u64) -> u32 {
        self.request.context.unwrap_or_else(|| {
            let sets = self.targets().flat_map(|model| &model.graph().page_sets);
            let block_bytes: u64 = sets.map(kv_block_bytes).sum();
            // Sequences draw on one pool of blocks, and few are ever full.
            let blocks = self.state_share(usable) / block_bytes.max(1);
            let held = (blocks * KV_BLOCK_POSITIONS as u64)
                .clamp(MIN_DEFAULT_CONTEXT.into(), DEFAULT_CONTEXT.into());
            self.longest_default_context().min(held as u32)
        })
    }

    /// Lengthens a default context by the memory that sliding windows save.
    fn context_with_windows(&self, sizes: SetSizes) -> u32 {
        if self.request.context.is_some() {
            return sizes.context;
        }
        let bytes = |sizes: SetSizes| -> u64 {
            let graphs = self.targets().map(Analysis::graph);
            let sets = graphs.flat_map(|graph| graph.page_sets.iter().zip(sizes.pages(graph)));
            sets.map(|(set, pages)| pages * kv_block_bytes(set)).sum()
        };
        let share = bytes(SetSizes { windows: None, ..sizes });
        if bytes(sizes) == share {
            return sizes.context;
        }
        let longer: Vec<u32> = (sizes.context..=self.longest_default_context()).collect();
        longer[longer.partition_point(|&context| bytes(SetSizes { context, ..sizes }) <= share) - 1]
    }

    /// The models that decide the default context. A draft model may not end an answer sooner: it
    /// stops drafting at its own limit.
    fn targets(&self) -> impl Iterator<Item = &Analysis<'_>> {
        self.models.iter().filter(|model| !model.workload.is_draft)
    }

    fn longest_default_context(&self) -> u32 {
        let trained = self.targets().map(|model| model.workload.max_positions);
        trained.chain(self.request.longest_sequence).fold(MAX_DEFAULT_CONTEXT, u32::min)
    }

    /// State is placed before any weight up to this much: a quarter of the budget.
    fn state_share(&self, usable: u64) -> u64 {
        let is_capped = self.request.board.has_own_banks || usable < self.request.memory / 2;
        (if is_capped { usable } else { self.request.memory }) / 4
    }

    /// The longest chunk of a prompt whose buffers can fit in `allowance`.
    fn prefill_shape(&self, decode: StepShape, context: u32, allowance: u64) -> StepShape {
        let max = if self.mode == FullyResident { RESIDENT_CHUNK } else { STREAMED_CHUNK }
            >> self.halvings;
        let prompt =
            self.request.longest_prompt.unwrap_or(context.saturating_mul(self.request.sequences));
        let fits = |rows| {
            self.models
                .iter()
                .all(|model| buffers::lower_bound(model, StepShape { rows, ..decode }) <= allowance)
        };
        let candidates: Vec<u32> = (1..=max.min(prompt)).collect();
        let longest = (candidates.partition_point(|&rows| fits(rows)) as u32).max(1);
        // The same number of passes, with the least memory.
        let rows = self
            .request
            .longest_prompt
            .map_or(longest, |prompt| prompt.div_ceil(prompt.div_ceil(longest).max(1)));
        StepShape { rows: rows.max(decode.rows), ..decode }
    }

    fn page_bytes(&self, usable: u64) -> u64 {
        let weights = self.models.iter().flat_map(|model| &model.graph().weights);
        let total: u64 = weights.map(Weight::bytes).sum();
        let preferred = if self.mode == FullyResident {
            PAGE_BYTES
        } else {
            PAGE_BYTES.min(usable / (6 * STAGING_RING_PAGES)) >> self.halvings
        };
        if has_phases(self.models) {
            // Mutable weights are never cut finer than a group of terms, which is floor enough.
            return preferred.max(total / MAX_WEIGHT_PAGES);
        }
        // Below this size, the records of more pages cost more than a staging ring of smaller ones
        // saves.
        let cheapest =
            (total * PAGE_RECORD_BYTES / MIN_STAGING_RING_PAGES).isqrt().min(usable / 16);
        preferred.max(cheapest).max(MIN_PAGE_BYTES).max(total / MAX_WEIGHT_PAGES)
    }

    /// The sizes are those of the host's and the tables' records, rounded up.
    fn bookkeeping_bytes(&self, inventory: &Inventory, sizes: SetSizes) -> u64 {
        let graphs = self.models.iter().map(Analysis::graph);
        // The host reads one row at a time, and the sampler ranks a copy of it.
        let results = 3;
        let per_graph = graphs.map(|graph| {
            1024 * graph.ops.len() as u64 + 4 * u64::from(graph.result.width) * results
        });
        // It also holds a step's inputs, twice while it gathers them.
        let sets = self.models.iter().zip(&inventory.models);
        let sets = sets.flat_map(|(model, pages)| model.graph().page_sets.iter().zip(&pages.sets));
        let inputs = sets.filter(|(set, _)| set.kind == PageSetKind::Input);
        let inputs = inputs.map(|(_, set)| 2 * u64::from(set.pages) * u64::from(set.page_bytes));
        // A block that no layer has a page for still has its tokens and its entries in the tables.
        let pageless = self.models.iter().map(Analysis::graph).map(|graph| {
            let full = PageSetKind::KvCache { sliding_window: None };
            let has_pages = graph.page_sets.iter().any(|set| set.kind == full);
            let blocks = sizes.context_blocks() - sizes.window_quota(graph);
            if has_pages { 0 } else { u64::from(blocks) * u64::from(sizes.sequences) }
        });
        per_graph.chain(inputs).sum::<u64>()
            + PAGE_RECORD_BYTES * (inventory.pages.len() as u64 + pageless.sum::<u64>())
            + 16 * KIB
    }
}

/// What a block takes in `set`, or 0 if that is no KV cache.
fn kv_block_bytes(set: &PageSet) -> u64 {
    let is_cache = matches!(set.kind, PageSetKind::KvCache { .. });
    if is_cache { u64::from(set.page_bytes).next_multiple_of(BLOCK_BYTES) } else { 0 }
}

fn has_phases(models: &[Analysis<'_>]) -> bool {
    models.iter().any(|model| model.graph().has_phases())
}

fn mode_of<'a>(weights: impl Iterator<Item = &'a PlannedPage>) -> ExecutionResidency {
    match weights.map(|page| page.home.tier()).max() {
        Some(Tier::Disk) => DenseDiskStream,
        Some(Tier::Host) => LayerwiseHost,
        _ => FullyResident,
    }
}

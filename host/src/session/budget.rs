//! The memory budget: turns [`Options`] into the planner's [`PlanRequest`], with the defaults that
//! this machine decides.

use forebay_driver::device::BoardSpec;
use forebay_os::limits;
use forebay_planner::graph::Graph;
use forebay_planner::{HostShare, OptionalCapacity, PlanRequest};
use forebay_shared::device::{MAX_CHIPS, TimedSpan};
use forebay_shared::plan::ExecutionResidency;
use forebay_shared::size::{KIB, MIB};

use super::model::Model;
use super::model_set::ModelSet;
use super::options::Options;
use super::{disk_cache, gpu, speculation, ulimit};
use crate::error::Error;

/// The host's code that a run touches, its stacks, and the kernel's memory for both processes.
/// `cargo xtask bench budgets` holds it against a cgroup.
const PROCESS_BYTES: u64 = 6 * MIB;
/// The host's mappings, stacks, heaps and page tables, each of which ends in a partly used page.
const PARTLY_USED_PAGES: u64 = 96;
/// Open MPI's libraries and buffers.
const MPI_BYTES: u64 = 24 * MIB;
/// For each tensor: its header, and its weight in the graph.
const TENSOR_BYTES: u64 = KIB / 2;
/// The most rows that may want a result in one step of a caller's graph.
const MAX_ROWS: usize = 1 << 24;
/// The most sequences of a session, and rows that it scores at once. A step's tables count its
/// sequences in 16 bits.
const MAX_BATCH: usize = u16::MAX as usize;
/// No machine has this much, and no sum of the planner's overflows below it.
const UNLIMITED_BYTES: u64 = 1 << 56;
/// The least room for text before there is a plan. The board's process, which is in
/// [`PROCESS_BYTES`], has not started then.
#[cfg(feature = "cli")]
pub(crate) const MIN_TEXT_BYTES: u64 = MIB;

/// The budget of a session, with what the host's processes and tokenizer take set aside.
pub(crate) fn for_model(
    model: &Model,
    options: &Options,
    board: &BoardSpec,
) -> Result<PlanRequest, Error> {
    let trained = model.description().max_positions;
    check_range("--context", options.context, trained, "this model takes")?;
    check_range("the number of sequences", Some(options.sequences), MAX_BATCH, "a step has")?;
    check_range("the number of scoring rows", Some(options.min_outputs), MAX_BATCH, "a step has")?;
    let mut request = for_board(options, board)?;
    let (outputs, optional) = speculation::capacity(model, options, &request);
    request.outputs = outputs.max(options.min_outputs);
    request.optional = optional;

    let tensors = ModelSet::new(model, options).iter().flat_map(|it| it.checkpoint().tensors());
    let heap = TENSOR_BYTES * tensors.count() as u64
        + options.reserved_bytes.min(UNLIMITED_BYTES)
        + options.score_cache_bytes() as u64
        + disk_cache::memory_bytes(model, options)
        + trace_bytes(model, options, &request);
    let boards = boards_bytes(&model.description().graph, options, board, &request);
    let mpi = if options.machines > 1 { MPI_BYTES } else { 0 };
    request.host = HostShare {
        processes: process_bytes() + heap + boards + mpi,
        ..tokenizer_share(model, options.vocabulary_only)
    };
    Ok(request)
}

/// The budget of a bare graph, with nothing set aside for the host but a GPU's driver.
pub(crate) fn for_board(options: &Options, board: &BoardSpec) -> Result<PlanRequest, Error> {
    let &Options { sram, hbm, host_cache, residency, context, longest_sequence, machines, .. } =
        options;
    let chips = options.chips.unwrap_or(1);
    let who = if machines > 1 { "each of this many ranks has" } else { "a run has" };
    check_range("--chips", Some(chips), MAX_CHIPS / machines as usize, who)?;
    let cores = options.cores.unwrap_or_else(|| (board.default_cores() as u32 / chips).max(1));
    check_range("--cores", Some(cores), forebay_firmware::MAX_CORES, "a chip has")?;
    check_range("--context", context, usize::MAX, "")?;
    check_range("--chunk", options.chunk, usize::MAX, "")?;

    let gpu_bytes = board.gpu().map_or(0, |gpu| gpu.host_bytes);
    let [sram, hbm] = board.within_banks([sram, hbm]);
    let default = || default_memory_for(chips, cores, options.staged);
    let memory = options.memory.map_or_else(default, Ok)?;
    // What an emulated board cannot address must stream. Its tables, and an SRAM of the default size,
    // each get a share. Without a cap, `layerwise-host` keeps no weights in HBM anyway.
    let addressable = board.max_shared_bytes().map(|all| {
        let share = (all / 32).max(32 << 10);
        all.saturating_sub(share.saturating_add(sram.unwrap_or(share)))
    });
    let pins = residency != Some(ExecutionResidency::LayerwiseHost);
    let hbm = hbm.or(addressable.filter(|&bytes| pins && bytes < memory));
    Ok(PlanRequest {
        memory,
        sram,
        hbm,
        host_cache,
        residency,
        chips: chips * machines,
        machines,
        cores,
        context,
        longest_sequence,
        longest_prompt: options.chunk,
        sequences: options.sequences,
        outputs: options.sequences,
        optional: OptionalCapacity::default(),
        host: HostShare { processes: u64::from(chips) * gpu_bytes, ..HostShare::default() },
        board: board.memory(),
    })
}

/// As [`for_board`], with room for `rows` rows that all want a result.
pub(crate) fn for_rows(
    options: &Options,
    board: &BoardSpec,
    rows: usize,
) -> Result<PlanRequest, Error> {
    if !(1..=MAX_ROWS).contains(&rows) {
        return Err(Error::usage(format!("a board cannot take {rows} rows\ngive 1 to {MAX_ROWS}")));
    }
    let request = for_board(options, board)?;
    Ok(PlanRequest { outputs: rows as u32, memory: request.memory.min(UNLIMITED_BYTES), ..request })
}

/// What this machine's boards take of the host's RAM beside the plan, when they run `graph`.
pub(crate) fn boards_bytes(
    graph: &Graph,
    options: &Options,
    board: &BoardSpec,
    request: &PlanRequest,
) -> u64 {
    let each = board.overhead_bytes(request.cores) + gpu::reserved_bytes(graph, options, board);
    u64::from(request.chips / request.machines) * each
}

fn process_bytes() -> u64 {
    PROCESS_BYTES + forebay_os::page_slack(PARTLY_USED_PAGES)
}

/// A traced step has a span for each operation, and up to three more for each of its cores.
fn trace_bytes(model: &Model, options: &Options, request: &PlanRequest) -> u64 {
    let chips = u64::from(request.chips / request.machines);
    let ops = model.description().graph.ops.len() as u64;
    let spans = chips * ops * (1 + 3 * u64::from(request.cores));
    if options.is_traced { spans * size_of::<TimedSpan>() as u64 } else { 0 }
}

fn check_range(flag: &str, value: Option<u32>, max: usize, who: &str) -> Result<(), Error> {
    match value {
        Some(0) => Err(Error::usage(format!("{flag} is 0\ngive 1 or more"))),
        Some(value) if value as usize > max => Err(Error::usage(format!(
            "{flag} is {value}, and {who} {max} at most\ntry {flag} {max}"
        ))),
        _ => Ok(()),
    }
}

/// What is free, less headroom for whatever else the machine or the cgroup starts meanwhile.
pub(crate) fn default_memory() -> Result<u64, Error> {
    default_memory_for(1, 1, false)
}

/// For boards of this shape, which matters under `ulimit -v`.
fn default_memory_for(chips: u32, cores: u32, is_staged: bool) -> Result<u64, Error> {
    let free = limits::free_memory().ok_or_else(|| {
        Error::usage("this system does not say how much memory is free\ngive --memory")
    })?;
    let mappable = ulimit::mappable_bytes(chips, cores, is_staged);
    Ok((free - (free / 10).min(2048 * MIB)).min(mappable) / MIB * MIB)
}

/// The heap that text may take before the board starts: the cap, less the process and all that it
/// holds now. So ask once the tokenizer is loaded.
#[cfg(feature = "cli")]
pub(crate) fn text_room(memory: Option<u64>) -> Result<usize, Error> {
    let memory = memory.map_or_else(default_memory, Ok)?;
    let held = forebay_os::heap::live_bytes();
    // An eighth is for the holes in the heap, and for the kernel's page tables.
    let room = (memory - memory / 8).saturating_sub(process_bytes() + held);
    Ok(room.max(MIN_TEXT_BYTES).try_into().unwrap_or(usize::MAX))
}

#[cfg(feature = "text")]
fn tokenizer_share(model: &Model, vocabulary_only: Option<u64>) -> HostShare {
    let sizes = forebay_text::tokenizer_memory(model.checkpoint());
    let (tokenizer, encoding) = match vocabulary_only {
        None => (sizes.loaded_bytes, 0),
        Some(text_bytes) => {
            let each = forebay_text::UNLIMITED_BYTES_PER_BYTE as u64;
            (sizes.vocabulary_bytes, text_bytes.saturating_mul(each).min(UNLIMITED_BYTES))
        }
    };
    HostShare {
        processes: 0,
        tokenizer,
        tokenizer_peak: sizes.loading_bytes.max(sizes.loaded_bytes + encoding),
    }
}

#[cfg(not(feature = "text"))]
fn tokenizer_share(_: &Model, _: Option<u64>) -> HostShare {
    HostShare::default()
}

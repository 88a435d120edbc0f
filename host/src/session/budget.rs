//! Turns options into what the planner is asked, filling in what the machine decides.

use forebay_driver::device::BoardSpec;
use forebay_os::limits;
use forebay_planner::{HostShare, OptionalCapacity, PlanRequest};
use forebay_shared::device::MAX_CHIPS;
use forebay_shared::size::{KIB, MIB};

use super::{Model, Options, speculation};
use crate::error::Error;

/// The host's code that a run touches, its stacks, and the kernel's memory for both processes.
/// `cargo xtask bench budgets` holds it against a cgroup.
const PROCESS_BYTES: u64 = 6 * MIB;
/// Open MPI's libraries and buffers.
const MPI_BYTES: u64 = 24 * MIB;
/// For each tensor: its header, and its weight in the graph.
const TENSOR_BYTES: u64 = KIB / 2;
/// What encoding takes for each byte of text.
#[cfg(feature = "text")]
pub(crate) const ENCODING_BYTES: u64 = 100;

/// How much of a tokenizer stays in memory during a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TextShare {
    Tokenizer,
    /// It was dropped after it had encoded a prompt of this size.
    Vocabulary {
        prompt_bytes: u64,
    },
}

#[derive(Clone, Debug)]
pub(crate) struct Budget {
    pub request: PlanRequest,
    /// Whether the cap follows free memory.
    pub is_default: bool,
}

impl Budget {
    pub fn new(model: &Model, options: &Options, board: &BoardSpec) -> Result<Self, Error> {
        let trained = model.description().max_positions;
        within("--context", options.context, trained, "this model takes")?;
        let mut budget = Self::of_board(options, board)?;
        let request = &mut budget.request;
        (request.outputs, request.optional) = speculation::outputs(model, options, request.memory);
        request.outputs = request.outputs.max(options.outputs);
        let tensors = model.with_draft(options).flat_map(|model| model.checkpoint().tensors());
        let held = TENSOR_BYTES * tensors.count() as u64
            + options.reserved_bytes
            + sampler_bytes(model, options);
        let boards =
            u64::from(request.chips / request.machines) * board.overhead_bytes(request.cores);
        let processes =
            PROCESS_BYTES + held + boards + if options.machines > 1 { MPI_BYTES } else { 0 };
        budget.request.host = HostShare { processes, ..text_share(model, options.text) };
        Ok(budget)
    }

    /// With nothing set aside for the processes and the tokenizer.
    pub fn of_board(options: &Options, board: &BoardSpec) -> Result<Self, Error> {
        let &Options { sram, hbm, host_cache, residency, context, longest_sequence, .. } = options;
        let (chips, machines) = (options.chips.unwrap_or(1), options.machines);
        let who = if machines > 1 { "each of this many ranks has" } else { "a run has" };
        within("--chips", Some(chips), MAX_CHIPS / machines as usize, who)?;
        let cores = options.cores.unwrap_or_else(|| (board.default_cores() as u32 / chips).max(1));
        within("--cores", Some(cores), forebay_firmware::MAX_CORES, "a chip has")?;
        within("--context", context, usize::MAX, "")?;
        within("--chunk", options.chunk, usize::MAX, "")?;

        let [sram, hbm] = board.within_banks([sram, hbm]);
        let request = PlanRequest {
            memory: options.memory.map_or_else(default_memory, Ok)?,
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
            host: HostShare::default(),
        };
        Ok(Self { request, is_default: options.memory.is_none() })
    }
}

/// Each further sequence has a sampler, which may rank every token.
fn sampler_bytes(model: &Model, options: &Options) -> u64 {
    u64::from(options.sequences - 1) * 8 * model.vocabulary_size().next_power_of_two() as u64
}

fn within(flag: &str, value: Option<u32>, max: usize, who: &str) -> Result<(), Error> {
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
    let free = limits::free_memory().ok_or_else(|| {
        Error::usage("this system does not say how much memory is free\ngive --memory")
    })?;
    Ok((free - (free / 10).min(2048 * MIB)) / MIB * MIB)
}

#[cfg(feature = "text")]
fn text_share(model: &Model, share: TextShare) -> HostShare {
    let sizes = forebay_text::tokenizer_memory(model.checkpoint());
    let (tokenizer, encoding) = match share {
        TextShare::Tokenizer => (sizes.loaded_bytes, 0),
        TextShare::Vocabulary { prompt_bytes } => {
            (sizes.vocabulary_bytes, ENCODING_BYTES * prompt_bytes)
        }
    };
    HostShare {
        processes: 0,
        tokenizer,
        tokenizer_peak: sizes.loading_bytes.max(sizes.loaded_bytes + encoding),
    }
}

#[cfg(not(feature = "text"))]
fn text_share(_: &Model, _: TextShare) -> HostShare {
    HostShare::default()
}

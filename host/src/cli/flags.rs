//! The flags of every command that takes a model.

use std::path::{Path, PathBuf};

use forebay_planner::{DEFAULT_CONTEXT, MAX_DEFAULT_CONTEXT};
use forebay_shared::size::Size;

use super::progress::Progress;
use crate::session::plan;
use crate::{Error, ExecutionResidency, KvType, Model, MoeExpertStrategy, Options};

#[derive(Debug, clap::Args)]
pub(super) struct ModelFlags {
    /// A Hugging Face name (owner/name, owner/name:Q4_K_M) or address, a folder, or a .safetensors or .gguf file
    pub model: PathBuf,
    /// Print one JSON object on stdout, and nothing else there
    #[arg(long)]
    pub json: bool,

    /// The board to run on; `forebay devices` lists them
    #[arg(long, value_name = "NAME", default_value = "native", help_heading = "Board")]
    board: String,
    /// The matrix engine: auto, cpu, vulkan, vulkan:N, board, or the board's own by name, such as sme
    #[arg(long, value_name = "NAME", default_value = "auto", help_heading = "Board")]
    engine: String,
    /// The flash file that an emulated board boots
    #[arg(long, value_name = "FILE", help_heading = "Board", hide_short_help = true)]
    flash: Option<PathBuf>,
    /// Chips that share the model by tensor parallelism; under mpirun, on each rank [default: 1]
    #[arg(long, value_name = "N", help_heading = "Board", hide_short_help = true)]
    chips: Option<u32>,
    /// Cores on each chip [default: an equal share of the physical cores that the CPU quota allows]
    #[arg(long, value_name = "N", help_heading = "Board")]
    cores: Option<u32>,
    /// Let kernels read only SRAM, fed by the DMA engine
    #[arg(long, help_heading = "Board", hide_short_help = true)]
    staged: bool,
    /// The kernels that multiply by a model's experts
    #[arg(long, value_name = "S", default_value = "auto", help_heading = "Board")]
    #[arg(hide_short_help = true)]
    expert_strategy: ExpertStrategy,

    /// A cap on all that a run takes of this machine's RAM, such as 512MiB or 2g [default: what is free, less headroom]
    #[arg(long, value_name = "SIZE", help_heading = "Memory")]
    memory: Option<Size>,
    /// A cap on each chip's SRAM [default: 1 MiB a core]
    #[arg(long, value_name = "SIZE", help_heading = "Memory", hide_short_help = true)]
    sram: Option<Size>,
    /// A cap on each chip's HBM, which on native is the RAM for weights and the KV cache; 0 is none
    #[arg(long, value_name = "SIZE", help_heading = "Memory", hide_short_help = true)]
    hbm: Option<Size>,
    /// A cap on the weights that stay in the matrix engine's own memory [default: what it offers]
    #[arg(long, value_name = "SIZE", help_heading = "Memory", hide_short_help = true)]
    engine_memory: Option<Size>,
    /// A cap on the pages that wait in host RAM
    #[arg(long, value_name = "SIZE", help_heading = "Memory", hide_short_help = true)]
    host_cache: Option<Size>,
    /// Whether weights stay in memory, or stream from the host cache or from the disk
    #[arg(long, value_name = "MODE", default_value = "auto", help_heading = "Memory")]
    #[arg(hide_short_help = true)]
    residency: Residency,
    /// The most tokens in a sequence [default: 4096, or what a quarter of the budget holds; more
    /// with sliding windows, and where `run` needs it for its prompt and answer]
    #[arg(long, value_name = "N", help_heading = "Memory")]
    context: Option<u32>,
    /// How the KV cache is stored; q8_0 takes about half the bytes, and changes the logits a little
    #[arg(long, value_name = "TYPE", default_value = "f16", help_heading = "Memory")]
    kv_type: KvTypeFlag,
    /// The prefill chunk: the most prompt tokens in one forward pass [default: as many as the budget allows]
    #[arg(long, value_name = "N", help_heading = "Memory", hide_short_help = true)]
    chunk: Option<u32>,
    /// Where the KV cache spills when memory is full [default: the temporary folder]
    #[arg(long, value_name = "DIR", help_heading = "Memory", hide_short_help = true)]
    spill_dir: Option<PathBuf>,
    /// Follow a plan that `forebay plan -o` has saved
    #[arg(long, value_name = "FILE", conflicts_with = "chunk", help_heading = "Memory")]
    #[arg(hide_short_help = true)]
    plan: Option<PathBuf>,

    /// Read fewer experts, and change the answer: a cached expert replaces a missing one if that loses less than this share of the mean routing weight [without a value: 0.45]
    #[arg(long, value_name = "STRENGTH", allow_negative_numbers = true, help_heading = "Routing")]
    #[arg(value_parser = parse_strength, hide_short_help = true)]
    prefer_cached_experts: Option<Option<f32>>,
    /// The experts of each layer that this routing takes to be cached [default: what --memory holds]
    #[arg(long, value_name = "N", requires = "prefer_cached_experts", help_heading = "Routing")]
    #[arg(hide_short_help = true)]
    assume_cached_experts: Option<u32>,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Residency {
    Auto,
    FullyResident,
    LayerwiseHost,
    DenseDiskStream,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum ExpertStrategy {
    Auto,
    Scalar,
    TensorCore,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum KvTypeFlag {
    F16,
    #[value(name = "q8_0")]
    Q8_0,
}

/// The value is optional, so a MODEL right behind the flag is taken for it.
fn parse_strength(text: &str) -> Result<f32, &'static str> {
    text.parse().or(Err("it is not a number\nif it is the model, put it before this flag"))
}

pub(super) fn open_model(model: &Path) -> Result<Model, Error> {
    let mut progress = Progress::new();
    Model::open_with_progress(model, |download| progress.download(download))
}

/// Plans without starting a board. A refusal names the budget that would do.
pub(super) fn check_fits(model: &Model, options: &Options) -> Result<(), Error> {
    plan::make_or_restore(model, options, &options.board_spec()?).map(drop)
}

/// What is set aside for a sequence is an input of the plan, so it cannot follow the context that the
/// planner chooses.
pub(super) fn longest_default_context(model: &Model) -> usize {
    let description = model.description();
    let has_window = description.graph.sliding_window().is_some();
    let longest = if has_window { MAX_DEFAULT_CONTEXT } else { DEFAULT_CONTEXT };
    description.max_positions.clamp(DEFAULT_CONTEXT as usize, longest as usize)
}

impl ModelFlags {
    /// The model, for a command that needs its tokenizer.
    pub fn open(&self) -> Result<Model, Error> {
        self.open_for(true)
    }

    /// A download starts only if the least that the command could ask of the model would work.
    pub fn open_for(&self, needs_tokenizer: bool) -> Result<Model, Error> {
        let mut progress = Progress::new();
        Model::fetch(&self.model, &mut |download| progress.download(download), |from_headers| {
            if needs_tokenizer {
                from_headers.tokenizer()?;
            }
            let from_headers = from_headers.with_kv_type(self.kv_type())?;
            check_fits(&from_headers, &self.minimal_options())
        })?
        .with_kv_type(self.kv_type())
    }

    /// The most tokens that an answer of `run` can have, whatever the plan.
    pub fn longest_answer(&self, model: &Model, max_tokens: Option<usize>) -> usize {
        let trained = model.description().max_positions;
        let context = match self.context {
            Some(context) => context as usize,
            None if max_tokens.is_some() || self.plan.is_some() => trained,
            None => longest_default_context(model),
        };
        max_tokens.unwrap_or(usize::MAX).min(context).min(trained)
    }

    /// The options of the smallest run that these flags allow.
    pub fn minimal_options(&self) -> Options {
        Options { plan: None, ..self.options_for(1, Some(1)).vocabulary_only(0) }
    }

    pub fn kv_type(&self) -> KvType {
        match self.kv_type {
            KvTypeFlag::F16 => KvType::F16,
            KvTypeFlag::Q8_0 => KvType::Q8_0,
        }
    }

    pub fn options(&self) -> Options {
        let [memory, sram, hbm, host_cache] =
            [self.memory, self.sram, self.hbm, self.host_cache].map(|size| size.map(|size| size.0));
        Options {
            board: self.board.clone(),
            engine: self.engine.clone(),
            engine_memory: self.engine_memory.map(|size| size.0),
            flash: self.flash.clone(),
            chips: self.chips,
            cores: self.cores,
            staged: self.staged,
            expert_strategy: match self.expert_strategy {
                ExpertStrategy::Auto => MoeExpertStrategy::Auto,
                ExpertStrategy::Scalar => MoeExpertStrategy::Scalar,
                ExpertStrategy::TensorCore => MoeExpertStrategy::TensorCore,
            },
            prefer_cached_experts: self
                .prefer_cached_experts
                .map(|strength| strength.unwrap_or(Options::RECOMMENDED_PREFERENCE)),
            assume_cached_experts: self.assume_cached_experts,
            memory,
            sram,
            hbm,
            host_cache,
            residency: match self.residency {
                Residency::Auto => None,
                Residency::FullyResident => Some(ExecutionResidency::FullyResident),
                Residency::LayerwiseHost => Some(ExecutionResidency::LayerwiseHost),
                Residency::DenseDiskStream => Some(ExecutionResidency::DenseDiskStream),
            },
            context: self.context,
            kv_type: self.kv_type(),
            chunk: self.chunk,
            spill_dir: self.spill_dir.clone(),
            plan: self.plan.clone(),
            own_process: true,
            ..Options::default()
        }
    }

    /// The options for one prompt and an answer of known length, which need no memory for more.
    pub fn options_for(&self, prompt_tokens: usize, new_tokens: Option<usize>) -> Options {
        let clamp = |tokens: usize| u32::try_from(tokens).unwrap_or(u32::MAX).max(1);
        Options {
            chunk: Some(self.chunk.unwrap_or(u32::MAX).min(clamp(prompt_tokens))),
            longest_sequence: new_tokens.map(|new| clamp(prompt_tokens.saturating_add(new))),
            caches_prefixes: false,
            ..self.options()
        }
    }
}

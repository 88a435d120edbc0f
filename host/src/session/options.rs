//! The options of a session: the board, memory caps, the context, and speculative decoding.

use std::io::{self, Write};
use std::path::PathBuf;

use forebay_driver::device::{BoardSpec, DeviceError};
use forebay_driver::engine::MoeExpertStrategy;
use forebay_shared::kv::KvType;
use forebay_shared::plan::ExecutionResidency;

use super::context::ContextNeed;
use super::model::Model;
use crate::scheduler::SCORE_CACHE_BYTES;

/// The board and the budgets of a [`Session`](super::Session). No choice here changes a logit,
/// except those of the board, the matrix engine, the experts' strategy, [`kv_type`](Self::kv_type)
/// and [`prefer_cached_experts`](Self::prefer_cached_experts), with which the memory caps do too.
/// With float weights on a matrix engine, the last bits also depend on the chunk and the batch.
///
/// Sizes are in bytes. What is not chosen follows the machine.
///
/// ```
/// let options = forebay::Options::default().memory(256 << 20).context(1024);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) board: String,
    pub(crate) engine: String,
    pub(crate) engine_memory: Option<u64>,
    pub(crate) flash: Option<PathBuf>,
    pub(crate) chips: Option<u32>,
    /// MPI ranks, each with `chips` and `memory` of its own.
    pub(crate) machines: u32,
    pub(crate) cores: Option<u32>,
    pub(crate) staged: bool,
    pub(crate) expert_strategy: MoeExpertStrategy,
    pub(crate) expert_backward_strategy: MoeExpertStrategy,
    pub(crate) prefer_cached_experts: Option<f32>,
    pub(crate) assume_cached_experts: Option<u32>,
    pub(crate) memory: Option<u64>,
    pub(crate) sram: Option<u64>,
    pub(crate) hbm: Option<u64>,
    pub(crate) host_cache: Option<u64>,
    pub(crate) residency: Option<ExecutionResidency>,
    pub(crate) context: Option<u32>,
    pub(crate) kv_type: KvType,
    pub(crate) chunk: Option<u32>,
    pub(crate) spill_dir: Option<PathBuf>,
    pub(crate) plan: Option<PathBuf>,
    pub(crate) prefix_cache: Option<PathBuf>,
    pub(crate) prefix_cache_size: Option<u64>,
    pub(crate) on_warning: fn(&str),
    /// Where it is known, a default context is no longer than this.
    pub(crate) longest_sequence: Option<u32>,
    /// A default context grows to this, as far as the budget allows.
    pub(crate) context_need: ContextNeed,
    pub(crate) speculation: bool,
    pub(crate) draft: Option<Model>,
    pub(crate) mtp: bool,
    /// The batch size: the requests that may share a step.
    pub(crate) sequences: u32,
    /// Later prompts may share a prefix with earlier ones, so recurrent state needs snapshots.
    pub(crate) caches_prefixes: bool,
    /// What the caller holds beside the session, such as a server's requests.
    pub(crate) reserved_bytes: u64,
    /// A step can give at least this many rows of logits.
    pub(crate) min_outputs: u32,
    /// Whether prompts will be scored.
    pub(crate) scoring: bool,
    /// Whether the caller has chosen `min_outputs` for that.
    pub(crate) has_scoring_rows: bool,
    /// Whether steps will be traced, which holds a span for each operation and core.
    pub(crate) is_traced: bool,
    pub(crate) vocabulary_only: Option<u64>,
    /// The native board gets a process of its own, which is this executable started again.
    pub(crate) own_process: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            board: "native".to_owned(),
            engine: "auto".to_owned(),
            engine_memory: None,
            flash: None,
            chips: None,
            machines: 1,
            cores: None,
            staged: false,
            expert_strategy: MoeExpertStrategy::Auto,
            expert_backward_strategy: MoeExpertStrategy::Auto,
            prefer_cached_experts: None,
            assume_cached_experts: None,
            memory: None,
            sram: None,
            hbm: None,
            host_cache: None,
            residency: None,
            context: None,
            kv_type: KvType::F16,
            chunk: None,
            spill_dir: None,
            plan: None,
            prefix_cache: None,
            prefix_cache_size: None,
            on_warning: |warning| _ = writeln!(io::stderr(), "warning: {warning}"),
            longest_sequence: None,
            context_need: ContextNeed::default(),
            speculation: true,
            draft: None,
            mtp: true,
            sequences: 1,
            caches_prefixes: true,
            reserved_bytes: 0,
            min_outputs: 1,
            scoring: false,
            has_scoring_rows: false,
            is_traced: false,
            vocabulary_only: None,
            own_process: false,
        }
    }
}

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident: $given:ty,)*) => {$(
        $(#[$doc])*
        pub fn $name(self, $name: $given) -> Self {
            Self { $name: Some($name.into()), ..self }
        }
    )*};
}

impl Options {
    /// The recommended strength of [`prefer_cached_experts`](Self::prefer_cached_experts).
    pub const RECOMMENDED_PREFERENCE: f32 = 0.45;

    /// The default of [`prefix_cache_size`](Self::prefix_cache_size): 8 GiB.
    pub const DEFAULT_PREFIX_CACHE_SIZE: u64 = 8 << 30;

    /// The board, by a name that `forebay devices` lists. `native` runs on threads of this process.
    pub fn board(self, board: impl Into<String>) -> Self {
        Self { board: board.into(), ..self }
    }

    /// The matrix engine: `auto`, `cpu`, `vulkan`, `vulkan:N`, `board`, or the name of the board's
    /// own, such as `sme`. Quantized weights give the same logits on all of them.
    pub fn engine(self, engine: impl Into<String>) -> Self {
        Self { engine: engine.into(), ..self }
    }

    /// Whether kernels read only SRAM, fed by the DMA engine.
    pub fn staged(self, staged: bool) -> Self {
        Self { staged, ..self }
    }

    /// The kernels that multiply by experts in a forward pass.
    pub fn expert_strategy(self, expert_strategy: MoeExpertStrategy) -> Self {
        Self { expert_strategy, ..self }
    }

    /// The kernels that multiply by experts in a backward pass, which only
    /// [`training`](crate::training) has.
    pub fn expert_backward_strategy(self, expert_backward_strategy: MoeExpertStrategy) -> Self {
        Self { expert_backward_strategy, ..self }
    }

    /// How the KV cache is stored, and a draft model's too. [`KvType::Q8_0`] takes about half the
    /// bytes of the default, and changes the logits a little. A model with MLA refuses it.
    pub fn kv_type(self, kv_type: KvType) -> Self {
        Self { kv_type, ..self }
    }

    /// Whether to use speculative decoding: by n-grams while weights stream, and by an
    /// [MTP head](Self::mtp). It is on unless this turns it off, and changes no token.
    pub fn speculation(self, speculation: bool) -> Self {
        Self { speculation, ..self }
    }

    /// Whether to draft with the checkpoint's multi-token-prediction (MTP) head, if it has one and
    /// the budget holds it. It is on unless this turns it off, and changes no token.
    pub fn mtp(self, mtp: bool) -> Self {
        Self { mtp, ..self }
    }

    /// The batch size: the [requests](super::Session::submit) that may run at once, each with a KV
    /// cache of its own. It is 1 by default.
    pub fn sequences(self, sequences: u32) -> Self {
        Self { sequences, ..self }
    }

    /// Whether to plan for [scoring](crate::Request::score_prompt), which works without too. The
    /// last prompt's scores are then kept, for the next that starts alike. And a pass gets
    /// more rows of logits, as far as that slows nothing else.
    pub fn scoring(self, scoring: bool) -> Self {
        Self { scoring, ..self }
    }

    /// Plans for [scoring](Self::scoring), with this many rows of logits whatever they cost. Each
    /// takes four bytes for every token of the vocabulary.
    pub fn scoring_rows(self, rows: u32) -> Self {
        Self { scoring: true, has_scoring_rows: true, min_outputs: rows, ..self }
    }

    /// Leaves this much of [`memory`](Self::memory) to the caller, for what it holds beside the
    /// session: its requests, their processors and their answers.
    pub fn reserve(self, bytes: u64) -> Self {
        Self { reserved_bytes: bytes, ..self }
    }

    /// Takes a line about a fault that costs only time, such as a damaged file in the
    /// [`prefix_cache`](Self::prefix_cache). By default it goes to stderr.
    pub fn on_warning(self, on_warning: fn(&str)) -> Self {
        Self { on_warning, ..self }
    }

    setters! {
        /// A draft model for speculative decoding: a small one with the same vocabulary, which
        /// stays in memory.
        draft: Model,
        /// Cache-aware routing, which reads fewer of a [`Model`]'s experts and changes its answers.
        /// A cached expert replaces a missing one if that loses less than this share of the mean
        /// routing weight. [`RECOMMENDED_PREFERENCE`](Self::RECOMMENDED_PREFERENCE) is a good one.
        prefer_cached_experts: f32,
        /// The experts of each layer that cache-aware routing takes to be cached. By default that
        /// follows from [`memory`](Self::memory), and so the answers do too.
        assume_cached_experts: u32,
        /// The flash file that an emulated board boots.
        flash: impl Into<PathBuf>,
        /// The chips that share the model by tensor parallelism, each a board of its own.
        chips: u32,
        /// The cores of each chip.
        cores: u32,
        /// A cap on all that Forebay holds together: the board, the caches and one tokenizer. The
        /// calling program's own data comes on top.
        memory: u64,
        /// Has [`memory`](Self::memory) count only the tokenizer's vocabulary, which leaves more
        /// for weights. It is for a caller that drops the tokenizer before loading, after it has
        /// encoded texts of at most this many bytes.
        vocabulary_only: u64,
        /// A cap on each chip's SRAM.
        sram: u64,
        /// A cap on each chip's HBM. 0 is a chip with none.
        hbm: u64,
        /// A cap on the weights that each chip keeps in its matrix engine's own memory.
        engine_memory: u64,
        /// A cap on the pages that wait in the host's RAM.
        host_cache: u64,
        /// The placement of the weights. By default they stay on the chip as far as they fit.
        residency: ExecutionResidency,
        /// The most tokens that a prompt and its answer may have together.
        context: u32,
        /// The prefill chunk: the most prompt tokens in one forward pass.
        chunk: u32,
        /// Where pages of the KV cache go when memory is full.
        spill_dir: impl Into<PathBuf>,
        /// A file from `forebay plan -o`, to follow instead of planning. The other options must
        /// agree with it.
        plan: impl Into<PathBuf>,
        /// A folder that keeps the KV cache of every prompt, so that no later session computes the
        /// same prefix again. It is made if need be. Models and processes may share one.
        prefix_cache: impl Into<PathBuf>,
        /// A cap on that folder. What was least recently used goes first.
        prefix_cache_size: u64,
    }

    pub(super) fn score_cache_bytes(&self) -> usize {
        if self.scoring { SCORE_CACHE_BYTES } else { 0 }
    }

    pub(crate) fn board_spec(&self) -> Result<BoardSpec, DeviceError> {
        BoardSpec::new(&self.board, self.flash.as_deref(), self.own_process)?
            .with_engine(self.engine.parse()?)
    }
}

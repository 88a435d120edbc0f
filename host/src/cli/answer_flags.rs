//! The flags for an answer and for speculative decoding.

use std::path::PathBuf;

use super::flags::{ModelFlags, open_model};
use super::prefix_cache_flags::PrefixCacheFlags;
use super::sampling_flags::SamplingFlags;
use crate::{Error, Options};

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Answer")]
pub(super) struct AnswerFlags {
    /// The most tokens to generate [default: until the answer ends or the context is full]
    #[arg(short = 'n', long, value_name = "N")]
    pub max_tokens: Option<usize>,
    /// Whether a model that can reason does so first [default: as its template has it]
    #[arg(long, value_name = "on|off", hide_possible_values = true)]
    thinking: Option<Switch>,
    #[command(flatten)]
    pub sampling: SamplingFlags,
}

impl AnswerFlags {
    pub fn thinking(&self) -> Option<bool> {
        self.thinking.map(|switch| switch == Switch::On)
    }
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Speculation")]
pub(super) struct SpeculationFlags {
    /// Turn speculative decoding off [default: by n-grams while weights stream, and by an MTP head]
    #[arg(long)]
    no_speculation: bool,
    /// Do not draft with the checkpoint's multi-token-prediction (MTP) head
    #[arg(long)]
    no_mtp: bool,
    /// A draft model: a small one with the same vocabulary, which stays in memory
    #[arg(long, value_name = "MODEL", conflicts_with_all = ["no_speculation", "plan"])]
    draft: Option<PathBuf>,
}

impl SpeculationFlags {
    /// Opens the draft model, if there is one.
    pub fn apply(&self, options: Options) -> Result<Options, Error> {
        let draft = self.draft.as_deref().map(open_model).transpose()?;
        Ok(Options { speculation: !self.no_speculation, mtp: !self.no_mtp, draft, ..options })
    }
}

// For the commands whose prompts come one after another. A doc comment here would become help text.
#[derive(Debug, clap::Args)]
pub(super) struct TurnFlags {
    #[command(flatten)]
    pub answer: AnswerFlags,
    #[command(flatten)]
    speculation: SpeculationFlags,
    #[command(flatten)]
    prefix_cache: PrefixCacheFlags,
}

impl TurnFlags {
    /// The options for prompts that are not known yet. Cancelling takes effect between steps, and
    /// most turns are short, so a prefill chunk is shorter than the budget would allow.
    pub fn options(&self, model: &ModelFlags) -> Result<Options, Error> {
        const TURN_CHUNK: u32 = 512;
        let options = self.prefix_cache.apply(model.options());
        self.speculation.apply(Options { chunk: options.chunk.or(Some(TURN_CHUNK)), ..options })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Switch {
    On,
    Off,
}

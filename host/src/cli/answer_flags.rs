//! The flags for sampling and for speculative decoding.

use std::path::PathBuf;

use super::flags::{ModelFlags, open_model};
use super::prefix_cache_flags::PrefixCacheFlags;
use crate::{Error, Options, Sampling};

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Answer")]
pub(super) struct AnswerFlags {
    /// The most tokens to generate [default: until the answer ends or the context is full]
    #[arg(short = 'n', long, value_name = "N")]
    pub max_tokens: Option<usize>,
    /// Divide the logits by this; 0 always takes the likeliest token
    #[arg(long, default_value_t = 0.0, allow_negative_numbers = true)]
    temperature: f32,
    /// Draw from this many of the likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K", default_value_t = 0)]
    top_k: usize,
    /// Draw from the fewest tokens whose probabilities add up to this
    #[arg(long, value_name = "P", default_value_t = 1.0, allow_negative_numbers = true)]
    top_p: f32,
    /// Make the draws repeatable
    #[arg(long)]
    seed: Option<u64>,
}

impl AnswerFlags {
    pub fn sampling(&self) -> Result<Sampling, Error> {
        let sampling =
            Sampling::default().temperature(self.temperature).top_k(self.top_k).top_p(self.top_p);
        sampling.check()?;
        Ok(self.seed.map_or(sampling, |seed| sampling.seed(seed)))
    }
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Speculation")]
pub(super) struct SpeculationFlags {
    /// Turn speculative decoding off [default: n-gram speculation, while weights stream]
    #[arg(long)]
    no_speculation: bool,
    /// A draft model: a small one with the same vocabulary, which stays in memory
    #[arg(long, value_name = "MODEL", conflicts_with_all = ["no_speculation", "plan"])]
    draft: Option<PathBuf>,
}

impl SpeculationFlags {
    /// Opens the draft model, if there is one.
    pub fn apply(&self, options: Options) -> Result<Options, Error> {
        let draft = self.draft.as_deref().map(open_model).transpose()?;
        Ok(Options { speculation: !self.no_speculation, draft, ..options })
    }
}

// For the commands whose prompts come one after another. A doc comment here would become help text.
#[derive(Debug, clap::Args)]
pub(super) struct TurnFlags {
    #[command(flatten)]
    pub answer: AnswerFlags,
    /// Whether a model that can reason does so first [default: as its template has it]
    #[arg(long, help_heading = "Answer")]
    thinking: Option<Switch>,
    #[command(flatten)]
    speculation: SpeculationFlags,
    #[command(flatten)]
    prefix_cache: PrefixCacheFlags,
}

impl TurnFlags {
    pub fn thinking(&self) -> Option<bool> {
        self.thinking.map(|switch| switch == Switch::On)
    }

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

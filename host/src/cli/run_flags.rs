//! The flags of `forebay run`, for one prompt or for a batch.

use std::path::PathBuf;

use super::answer_flags::{AnswerFlags, SpeculationFlags};
use super::constraints::ConstraintFlags;
use super::flags::ModelFlags;
use super::prefix_cache_flags::PrefixCacheFlags;
use super::prompt::PromptFlags;
use super::stdin::FileFlag;
use super::system_prompt::SystemFlags;

#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  forebay run HuggingFaceTB/SmolLM2-135M-Instruct --memory 192MiB -p \"Why is the sky blue?\"
  git diff | forebay run model.gguf -q -p \"Review this.\" --prompt-file - --json-schema review.json
  forebay run big.gguf --memory 8GiB --draft small.gguf --prompt-file question.txt
  forebay run HuggingFaceTB/SmolLM2-360M-Instruct --memory 256MiB --batch prompts.jsonl")]
pub(super) struct RunFlags {
    #[command(flatten)]
    pub model: ModelFlags,
    /// Show no progress, summary or notes on stderr
    #[arg(short, long)]
    pub quiet: bool,
    #[command(flatten)]
    pub prompt: PromptFlags,
    #[command(flatten, next_help_heading = "Prompt")]
    pub system: SystemFlags,
    #[command(flatten)]
    pub answer: AnswerFlags,
    #[command(flatten)]
    pub constraints: ConstraintFlags,
    /// Go on past the stop tokens
    #[arg(long, help_heading = "Answer", hide_short_help = true)]
    pub ignore_eos: bool,
    #[command(flatten)]
    pub batch: BatchFlags,
    #[command(flatten)]
    pub speculation: SpeculationFlags,
    #[command(flatten)]
    pub prefix_cache: PrefixCacheFlags,

    /// Write each token's row of logits, as little-endian f32
    #[arg(long, value_name = "FILE", help_heading = "Measuring", hide_short_help = true)]
    pub logits: Option<PathBuf>,
    /// Write operations, cores, waits, page faults and reads as a timeline that Perfetto opens
    #[arg(long, value_name = "FILE", help_heading = "Measuring", hide_short_help = true)]
    pub trace: Option<PathBuf>,
    /// Show the firmware's time, bytes, multiply-adds and waits, by operation and by layer
    #[arg(long, help_heading = "Measuring", hide_short_help = true)]
    pub profile: bool,
    /// Run one forward pass first and discard it, so that the speeds leave loading out
    #[arg(long, help_heading = "Measuring", hide_short_help = true)]
    pub warm_up: bool,
}

impl RunFlags {
    /// The flags that name a file to read.
    pub fn files(&self) -> impl Iterator<Item = FileFlag<'_>> {
        let prompt = ("--prompt-file", self.prompt.prompt_file.as_deref());
        let batch = ("--batch", self.batch.batch.as_deref());
        [prompt, batch, self.system.file()].into_iter().chain(self.constraints.files())
    }
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Batch")]
pub(super) struct BatchFlags {
    /// Answer every line of a JSON Lines file, such as {"id": "a", "prompt": "Hi"}; - is stdin
    #[arg(long, value_name = "FILE.jsonl", group = "source")]
    #[arg(conflicts_with_all = ["prompt", "prompt_file", "tokens", "logits", "trace", "profile"])]
    pub batch: Option<PathBuf>,
    /// Where the results go, and what a later run resumes from; - is stdout [default: FILE.results.jsonl]
    #[arg(short, long, value_name = "FILE", conflicts_with_all = ["prompt", "prompt_file", "tokens"])]
    pub output: Option<PathBuf>,
    /// The batch size: the prompts that are answered at once [default: 8]
    #[arg(long, value_name = "N", conflicts_with_all = ["prompt", "prompt_file", "tokens"])]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1024))]
    pub parallel: Option<u32>,
}

//! The flags for sampling, and where the settings that they leave open come from.

use forebay_models::sampling_advice;
use serde::{Deserialize, Serialize};

use super::console::note;
use crate::{Error, Model, Sampling};

// What a command line, a batch's line or `/set` says. A doc comment here would become help text.
#[derive(Clone, Copy, Debug, Default, PartialEq, clap::Args, Deserialize, Serialize)]
pub(super) struct SamplingOverrides {
    /// Divide the logits by this; 0 always takes the likeliest token [default: 0, and 1 for serve]
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub temperature: Option<f32>,
    /// Draw from this many of the likeliest tokens [default: 0, which keeps all]
    #[arg(long, value_name = "K")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top_k: Option<usize>,
    /// Draw from the fewest tokens whose probabilities add up to this [default: 1]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top_p: Option<f32>,
    /// Draw from the tokens with at least this share of the highest probability [default: 0]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_p: Option<f32>,
    /// Scale down the logit of each token that the prompt or the answer has by this [default: 1]
    #[arg(long, alias = "repetition-penalty", value_name = "X", allow_negative_numbers = true)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repeat_penalty: Option<f32>,
    /// Subtract this from the logit of each token that the answer has [default: 0]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub presence_penalty: Option<f32>,
    /// Subtract this from a token's logit for each time that the answer has it [default: 0]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub frequency_penalty: Option<f32>,
    /// Make the draws repeatable
    #[arg(long)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seed: Option<u64>,
}

impl SamplingOverrides {
    pub fn over(self, base: Sampling) -> Sampling {
        Sampling {
            temperature: self.temperature.unwrap_or(base.temperature),
            top_k: self.top_k.unwrap_or(base.top_k),
            top_p: self.top_p.unwrap_or(base.top_p),
            min_p: self.min_p.unwrap_or(base.min_p),
            repetition_penalty: self.repeat_penalty.unwrap_or(base.repetition_penalty),
            presence_penalty: self.presence_penalty.unwrap_or(base.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(base.frequency_penalty),
            seed: self.seed.or(base.seed),
            ..base
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum SamplingSource {
    Publisher,
    Builtin,
}

#[derive(Debug, clap::Args)]
pub(super) struct SamplingFlags {
    /// Whose settings apply where no flag says: the checkpoint's own, or the defaults below
    /// [default: builtin, and publisher for chat at a terminal]
    #[arg(long = "sampling", value_name = "SOURCE")]
    sampling_source: Option<SamplingSource>,
    #[command(flatten)]
    overrides: SamplingOverrides,
}

impl SamplingFlags {
    /// Refuses a value without a meaning, before a model is downloaded.
    pub fn check(&self) -> Result<(), Error> {
        self.overrides.over(Sampling::default()).check()
    }

    /// The flags, over the publisher's settings if those apply, over the command's `builtin` ones.
    /// `default` is the source unless `--sampling` names one.
    pub fn resolve(
        &self,
        model: &Model,
        builtin: Sampling,
        default: SamplingSource,
    ) -> Result<Sampling, Error> {
        let plain = self.overrides.over(builtin);
        let advised = model.publisher_sampling(builtin).map(|it| self.overrides.over(it));
        let is_chosen = self.sampling_source.is_some();
        match (self.sampling_source.unwrap_or(default), advised) {
            (SamplingSource::Publisher, Ok(advised)) => {
                let unsupported = sampling_advice(model.checkpoint())?.unsupported.join(", ");
                if !unsupported.is_empty() {
                    note(format_args!("note: the publisher's {unsupported} cannot be applied"));
                }
                return advised.check().map(|()| advised);
            }
            (SamplingSource::Publisher, Err(error)) if is_chosen => return Err(error),
            (SamplingSource::Publisher, Err(error)) => {
                let error = error.to_string();
                let cause = error.lines().next().unwrap_or_default();
                note(format_args!("note: the publisher's sampling is not used: {cause}"));
            }
            (_, Ok(advised)) if !is_chosen && described(advised) != described(plain) => {
                note(format_args!(
                    "note: the publisher advises other sampling; --sampling publisher gives {}",
                    described(advised)
                ));
            }
            _ => {}
        }
        Ok(plain)
    }
}

/// The settings that have an effect, by the names of their flags.
pub(super) fn described(sampling: Sampling) -> String {
    let Sampling { temperature, top_k, top_p, min_p, seed, .. } = sampling;
    let Sampling { repetition_penalty, presence_penalty, frequency_penalty, .. } = sampling;
    let draws = temperature > 0.0;
    let repeats = repetition_penalty != 1.0 && sampling.repetition_window > 0;
    let parts = [
        Some(format!("temperature {temperature}{}", if draws { "" } else { " (greedy)" })),
        (draws && top_k > 0).then(|| format!("top-k {top_k}")),
        (draws && top_p < 1.0).then(|| format!("top-p {top_p}")),
        (draws && min_p > 0.0).then(|| format!("min-p {min_p}")),
        repeats.then(|| format!("repeat-penalty {repetition_penalty}")),
        (presence_penalty != 0.0).then(|| format!("presence-penalty {presence_penalty}")),
        (frequency_penalty != 0.0).then(|| format!("frequency-penalty {frequency_penalty}")),
        seed.filter(|_| draws).map(|seed| format!("seed {seed}")),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

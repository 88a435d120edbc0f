//! The fields of a batch's line.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Error;
use crate::chat::ChatMessage;
use crate::cli::constraints::{Constraints, Format};
use crate::cli::sampling_flags::SamplingOverrides;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Fields {
    pub id: Option<Value>,
    pub prompt: Option<String>,
    pub messages: Option<Vec<ChatMessage>>,
    pub tokens: Option<Vec<u32>>,
    pub raw: Option<bool>,
    pub system: Option<String>,
    thinking: Option<Value>,
    max_tokens: Option<usize>,
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    #[serde(alias = "repetition_penalty")]
    repeat_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    seed: Option<u64>,
    stop: Option<Value>,
    logit_bias: Option<BTreeMap<u32, f32>>,
    json_schema: Option<Value>,
    grammar: Option<String>,
}

/// A line's own settings, as far as they have a fixed size.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct Overrides {
    pub max_tokens: Option<usize>,
    pub sampling: SamplingOverrides,
}

/// An id as JSON. The keys of an object are in the order of their names, so that an id is the same
/// however its line orders them.
pub(super) fn id_text(mut id: Value) -> String {
    id.sort_all_objects();
    id.to_string()
}

impl Fields {
    pub fn parse(line: &[u8]) -> Result<Self, String> {
        // A list would be taken for the fields in their order.
        if !line.trim_ascii_start().starts_with(b"{") {
            return Err("it is not a JSON object".to_owned());
        }
        serde_json::from_slice(line)
            .map_err(|it| it.to_string().replace("at line 1 column", "at column"))
    }

    pub fn overrides(&self) -> Overrides {
        let &Self { max_tokens, temperature, top_k, top_p, min_p, seed, .. } = self;
        let &Self { repeat_penalty, presence_penalty, frequency_penalty, .. } = self;
        let sampling = SamplingOverrides {
            temperature,
            top_k,
            top_p,
            min_p,
            repeat_penalty,
            presence_penalty,
            frequency_penalty,
            seed,
        };
        Overrides { max_tokens, sampling }
    }

    pub fn thinking(&self) -> Result<Option<bool>, Error> {
        let read = |value: &Value| match (value.as_bool(), value.as_str()) {
            (Some(is_on), _) => Ok(is_on),
            (_, Some(word @ ("on" | "off"))) => Ok(word == "on"),
            _ => Err(Error::usage("its `thinking` has no meaning\ngive true or false")),
        };
        self.thinking.as_ref().map(read).transpose()
    }

    /// Whether it holds the answer's text to anything.
    pub fn constrains_text(&self) -> bool {
        self.stop.is_some() || self.json_schema.is_some() || self.grammar.is_some()
    }

    pub fn has_constraints(&self) -> bool {
        self.constrains_text() || self.logit_bias.is_some()
    }

    /// Each kind that the line has replaces that of the `flags`.
    pub fn take_constraints(&mut self, flags: &Constraints) -> Result<Constraints, Error> {
        let stops = match self.stop.take() {
            None => flags.stops.clone(),
            Some(Value::String(stop)) => vec![stop],
            Some(list) => serde_json::from_value(list).map_err(|_| {
                Error::usage("its `stop` has no meaning\ngive a string, or a list of strings")
            })?,
        };
        let format = |is_schema, source| Some(Format { is_schema, source, path: None });
        let format = match (self.json_schema.take(), self.grammar.take()) {
            (None, None) => flags.format.clone(),
            (Some(schema), None) => format(true, schema.to_string()),
            (None, Some(grammar)) => format(false, grammar),
            (Some(_), Some(_)) => {
                return Err(Error::usage("it has both json_schema and grammar\ngive one of them"));
            }
        };
        let logit_bias = self.logit_bias.take().map(Vec::from_iter);
        let logit_bias = logit_bias.unwrap_or_else(|| flags.logit_bias.clone());
        Ok(Constraints { stops, logit_bias, format })
    }
}

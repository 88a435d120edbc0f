//! Reads a batch, and tokenizes all of it before the board starts. So a bad line is found
//! before any work is done, and the tokenizer takes no memory from the weights.

use std::collections::BTreeMap;
use std::path::Path;

use forebay_text::has_tokenizer;
use serde::Deserialize;
use serde_json::Value;

use super::key::result_key;
use crate::cli::identity::identity;
use crate::cli::prompt_file::PromptFile;
use crate::cli::run_flags::RunFlags;
use crate::conversation::{ChatCodec, ChatMessage, Conversation, Limits};
use crate::scheduler::Request;
use crate::{Decoder, Error, Model};

/// An entry's own fields, and the heap's overhead for its lists.
const ENTRY_BYTES: u64 = 512;

/// A field that is left out follows the command line.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields {
    id: Option<Value>,
    prompt: Option<String>,
    messages: Option<Vec<ChatMessage>>,
    tokens: Option<Vec<u32>>,
    raw: Option<bool>,
    max_tokens: Option<usize>,
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    seed: Option<u64>,
}

pub(super) struct Line {
    number: usize,
    bytes: usize,
    fields: Fields,
}

/// A line as a request.
pub(super) struct Entry {
    pub line: usize,
    pub id: Value,
    /// A hash of the model and the whole request.
    pub key: String,
    pub request: Request,
    /// `None` for a model without a tokenizer.
    pub decoder: Option<Decoder>,
}

impl Entry {
    pub fn bytes(&self) -> u64 {
        ENTRY_BYTES + 4 * self.request.prompt.capacity() as u64
    }
}

pub(super) struct Batch {
    pub entries: Vec<Entry>,
    pub longest_line_bytes: u64,
}

pub(super) fn line_error(path: &Path, line: usize, cause: impl std::fmt::Display) -> Error {
    Error::file("use", path)(std::io::Error::other(format!("line {line}: {cause}")))
}

/// Each line that is not blank.
pub(super) fn read(path: &Path) -> Result<Vec<Line>, Error> {
    let text = PromptFile::open(path)?.collect::<Result<String, _>>()?;
    let lines = (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty());
    let parse = |(number, text): (usize, &str)| {
        // A list would be taken for the fields in their order.
        let fields = serde_json::from_str::<serde_json::Map<_, _>>(text)
            .and_then(|_| serde_json::from_str(text));
        let fields = fields.map_err(|error| {
            let cause = error.to_string().replace("at line 1 column", "at column");
            line_error(
                path,
                number,
                format_args!(
                    "{cause}\nwrite one object on each line, such as {{\"prompt\": \"Hi\"}}"
                ),
            )
        })?;
        Ok(Line { number, bytes: text.len(), fields })
    };
    let lines: Vec<_> = lines.map(parse).collect::<Result<_, Error>>()?;
    if lines.is_empty() {
        return Err(Error::file("use", path)(std::io::Error::other("it has no prompts")));
    }
    Ok(lines)
}

pub(super) fn encode(
    path: &Path,
    lines: Vec<Line>,
    args: &RunFlags,
    model: &Model,
) -> Result<Batch, Error> {
    let has_text = lines.iter().any(|line| line.fields.tokens.is_none());
    let tokenizer =
        (has_text || has_tokenizer(model.checkpoint())).then(|| model.tokenizer()).transpose()?;
    let vocabulary = tokenizer.as_ref().map(|tokenizer| tokenizer.vocabulary());
    let model_stops = &model.description().stop_tokens;
    let codec = tokenizer.map(|tokenizer| ChatCodec::new(tokenizer, model_stops));
    let stop_tokens = codec.as_ref().map_or(model_stops, |codec| &codec.stop_tokens);
    let identity = identity(model)?;
    let defaults = args.answer.sampling()?;

    let mut entries = Vec::new();
    let mut ids = BTreeMap::new();
    let mut longest_line_bytes = 0;
    for Line { number, bytes, fields: mut line } in lines {
        let id = line.id.take().unwrap_or(number.into());
        if let Some(first) = ids.insert(id.to_string(), number) {
            return Err(line_error(
                path,
                number,
                format_args!("line {first} has the id {id} too\ngive each its own"),
            ));
        }
        let mut sampling = line.temperature.map_or(defaults, |it| defaults.temperature(it));
        sampling = line.top_k.map_or(sampling, |it| sampling.top_k(it));
        sampling = line.top_p.map_or(sampling, |it| sampling.top_p(it));
        sampling = line.seed.map_or(sampling, |it| sampling.seed(it));
        let max_tokens = line.max_tokens.or(args.answer.max_tokens).unwrap_or(usize::MAX);
        let limits = Limits { tokens: model.description().max_positions, ..Limits::NONE };
        let (prompt, is_chat) = line
            .prompt(codec.as_ref(), args.prompt.raw, limits)
            .map_err(|error| line_error(path, number, error))?;

        let stop_tokens = if args.ignore_eos { Vec::new() } else { stop_tokens.clone() };
        let request = Request { prompt, sampling, stop_tokens, max_tokens };
        let key = result_key(&identity, model.kv_type(), &request);
        let decoder = vocabulary
            .as_ref()
            .map(|it| if is_chat { it.decoder() } else { it.continuing_decoder() });
        entries.push(Entry { line: number, id, key, request, decoder });
        longest_line_bytes = longest_line_bytes.max(bytes as u64);
    }
    Ok(Batch { entries, longest_line_bytes })
}

impl Fields {
    /// The tokens, and whether they came through the chat template.
    fn prompt(
        self,
        codec: Option<&ChatCodec>,
        is_raw: bool,
        limits: Limits,
    ) -> Result<(Vec<u32>, bool), Error> {
        let is_raw = |codec: &ChatCodec| self.raw.unwrap_or(is_raw) || !codec.has_chat_template();
        let (messages, codec) = match (self.tokens, self.prompt, self.messages, codec) {
            (Some(tokens), None, None, _) => return Ok((tokens, false)),
            (None, Some(text), None, Some(codec)) if is_raw(codec) => {
                return Ok((codec.encode_raw(&text, limits)?, false));
            }
            (None, Some(text), None, Some(codec)) => (vec![ChatMessage::new("user", text)], codec),
            (None, None, Some(messages), Some(codec)) => (messages, codec),
            _ => return Err(Error::usage("give exactly one of prompt, messages and tokens")),
        };
        Ok((codec.encode(&Conversation { messages, ..Conversation::default() }, limits)?.0, true))
    }
}

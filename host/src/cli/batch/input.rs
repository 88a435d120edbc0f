//! Reads a batch line by line, and tokenizes all of it into a [`Queue`] before the board starts. So a
//! bad line is found before any work is done, and the tokenizer takes no memory from the weights.
//!
//! The lines pass twice: their syntax is checked before a model is downloaded or opened. A pipe
//! cannot be read again, so the second pass reads a [`Spool`].

use std::fmt::Display;
use std::io::{self, BufRead, Read, Write};
use std::path::Path;

use forebay_shared::size::Size;
use forebay_text::has_tokenizer;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::key::result_key;
use super::queue::{Entry, Queue, QueueWriter};
use super::spool::{Spool, SpoolSpace};
use super::{sort, spool};
use crate::chat::{ChatCodec, ChatMessage, Conversation, Limits, parsed_bytes};
use crate::cli::flags::check_fits;
use crate::cli::run_flags::RunFlags;
use crate::cli::text_file::TextFile;
use crate::cli::text_room::with_template;
use crate::scheduler::{ModelLimits, Request};
use crate::session::budget::text_room;
use crate::session::identity::identity;
use crate::{Decoder, Error, Model, Options, Sampling, Vocabulary};

/// Some millions of tokens.
const MAX_LINE_BYTES: usize = 16 << 20;
/// As JSON.
pub(super) const MAX_ID_BYTES: usize = 16 << 10;
/// What the queue and its index take while they are written.
const QUEUE_BYTES: usize = sort::RUN_BYTES + 2 * spool::BUFFER_BYTES;
/// A budget with less room is too small for the model too, and the planner says so better.
const MIN_ROOM_BYTES: usize = 256 << 10;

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

/// A line's own settings.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct Overrides {
    max_tokens: Option<usize>,
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    seed: Option<u64>,
}

/// What all lines share. The command line gives the settings that a line leaves out.
pub(super) struct Defaults {
    sampling: Sampling,
    max_tokens: usize,
    stop_tokens: Vec<u32>,
    /// `None` for a model without a tokenizer.
    vocabulary: Option<Vocabulary>,
}

impl Defaults {
    pub fn request(&self, prompt: Vec<u32>, line: Overrides) -> Request {
        let mut sampling = self.sampling;
        sampling = line.temperature.map_or(sampling, |it| sampling.temperature(it));
        sampling = line.top_k.map_or(sampling, |it| sampling.top_k(it));
        sampling = line.top_p.map_or(sampling, |it| sampling.top_p(it));
        sampling = line.seed.map_or(sampling, |it| sampling.seed(it));
        let max_tokens = line.max_tokens.unwrap_or(self.max_tokens);
        Request::new(prompt).sampling(sampling).stop_at(&self.stop_tokens).max_tokens(max_tokens)
    }

    pub fn decoder(&self, is_chat: bool) -> Option<Decoder> {
        let vocabulary = self.vocabulary.as_ref()?;
        Some(if is_chat { vocabulary.decoder() } else { vocabulary.continuing_decoder() })
    }
}

pub(super) fn line_error(path: &Path, line: usize, cause: impl Display) -> Error {
    Error::file("use", path)(io::Error::other(format!("line {line}: {cause}")))
}

/// A line that is not blank.
struct Line {
    number: usize,
    fields: Fields,
    /// The memory that is left beside it.
    room: usize,
}

/// Parses each line of `text` within `room` bytes, less what the spools of `space` take meanwhile, and
/// hands it to `visit`. All the text goes to `copy`.
fn for_each_line(
    path: &Path,
    mut text: impl BufRead,
    mut copy: impl Write,
    space: &SpoolSpace,
    room: usize,
    mut visit: impl FnMut(Line) -> Result<(), Error>,
) -> Result<(), Error> {
    let with_spools = room + space.held_bytes();
    let room = || with_spools.saturating_sub(space.held_bytes());
    for number in 1.. {
        // A line's fields take up to three times its size while they are parsed.
        let max_bytes = MAX_LINE_BYTES.min(room() / 4);
        let refuse = |cause: &dyn Display| line_error(path, number, cause);
        let mut line = Vec::new();
        let read = text.by_ref().take(max_bytes as u64 + 1).read_until(b'\n', &mut line);
        if read.map_err(Error::file("read", path))? == 0 {
            break;
        }
        copy.write_all(&line).map_err(Error::file("use", path))?;
        line.pop_if(|last| *last == b'\n');
        if line.len() > max_bytes {
            let advice = if max_bytes < MAX_LINE_BYTES { ", or raise --memory" } else { "" };
            let limit = Size(max_bytes as u64);
            return Err(refuse(&format_args!("it is longer than {limit}\nshorten it{advice}")));
        }
        if String::from_utf8_lossy(&line).trim().is_empty() {
            continue;
        }
        let parsed = parsed_bytes(&line);
        line.shrink_to_fit();
        if line.len() + parsed > room() {
            return Err(refuse(
                &"its values do not fit in the budget\nshorten it, or raise --memory",
            ));
        }
        let fields = parse(&line).map_err(|cause| {
            let example = r#"{"prompt": "Hi"}"#;
            refuse(&format_args!("{cause}\nwrite one object on each line, such as {example}"))
        })?;
        drop(line);
        visit(Line { number, fields, room: room() - parsed })?;
    }
    Ok(())
}

fn parse(line: &[u8]) -> Result<Fields, String> {
    // A list would be taken for the fields in their order.
    if !line.trim_ascii_start().starts_with(b"{") {
        return Err("it is not a JSON object".to_owned());
    }
    serde_json::from_slice(line)
        .map_err(|it| it.to_string().replace("at line 1 column", "at column"))
}

/// The memory for one line, beside what is in use now.
fn line_room(args: &RunFlags) -> Result<usize, Error> {
    Ok(text_room(args.model.options().memory)?.saturating_sub(QUEUE_BYTES).max(MIN_ROOM_BYTES))
}

/// A batch whose syntax is right.
pub(super) struct Lines<'a> {
    path: &'a Path,
    space: &'a SpoolSpace,
    text: Spool<'a>,
    /// Whether any line needs the tokenizer.
    has_text: bool,
}

impl<'a> Lines<'a> {
    pub fn read(path: &'a Path, space: &'a SpoolSpace, args: &RunFlags) -> Result<Self, Error> {
        let file = TextFile::open(path).map_err(Error::file("read", path))?;
        let mut text = Spool::new(space);
        let mut has_text = false;
        let mut is_empty = true;
        for_each_line(path, file, &mut text, space, line_room(args)?, |line| {
            has_text |= line.fields.tokens.is_none();
            is_empty = false;
            Ok(())
        })?;
        if is_empty {
            return Err(Error::file("use", path)(io::Error::other("it has no prompts")));
        }
        text.sync().map_err(Error::file("use", path))?;
        Ok(Self { path, space, text, has_text })
    }

    pub fn encode(self, args: &RunFlags, model: &Model) -> Result<(Queue<'a>, Defaults), Error> {
        let Self { path, space, text, has_text } = self;
        let reserved_bytes = space.held_bytes() as u64;
        let least = Options { reserved_bytes, ..args.model.least_options() };
        if reserved_bytes > 0 {
            // The tokenizer loads beside the lines.
            check_fits(model, &least)?;
        }
        let tokenizer = has_text || has_tokenizer(model.checkpoint());
        let tokenizer = tokenizer.then(|| model.tokenizer()).transpose()?;
        let vocabulary = tokenizer.as_ref().map(|tokenizer| tokenizer.vocabulary());
        let model_stops = &model.description().stop_tokens;
        let codec = tokenizer.map(|tokenizer| ChatCodec::new(tokenizer, model_stops));
        let stop_tokens = codec.as_ref().map_or(&model_stops[..], ChatCodec::stop_tokens);
        let defaults = Defaults {
            sampling: args.answer.sampling()?,
            max_tokens: args.answer.max_tokens.unwrap_or(usize::MAX),
            stop_tokens: if args.ignore_eos { Vec::new() } else { stop_tokens.to_vec() },
            vocabulary,
        };
        let template_bytes =
            codec.as_ref().filter(|_| has_text).map_or(0, ChatCodec::template_bytes);
        let room = with_template(model, &least, template_bytes + QUEUE_BYTES)? - QUEUE_BYTES;
        let identity = identity(model)?;
        let context = model.description().max_positions;

        let mut queue = QueueWriter::new(space);
        let add = |Line { number, mut fields, room }| {
            let id = fields.id.take().unwrap_or(number.into()).to_string();
            if id.len() > MAX_ID_BYTES {
                let limit = Size(MAX_ID_BYTES as u64);
                let cause = format_args!("its id is longer than {limit}\nshorten it");
                return Err(line_error(path, number, cause));
            }
            let refuse = |error| line_error(path, number, error);
            let Fields { max_tokens, temperature, top_k, top_p, seed, .. } = fields;
            let overrides = Overrides { max_tokens, temperature, top_k, top_p, seed };
            let limits = Limits { tokens: context, bytes: room };
            let (prompt, is_chat) =
                fields.prompt(codec.as_ref(), args.prompt.raw, limits).map_err(refuse)?;
            let request = defaults.request(prompt, overrides);
            request
                .check(ModelLimits { context, vocabulary: model.vocabulary_size() })
                .map_err(refuse)?;
            let key = result_key(&identity, model.kv_type(), &request);
            let entry = Entry { line: number, id, key, prompt: request.prompt, is_chat, overrides };
            queue.push(&entry).map_err(Error::file("use", path))
        };
        for_each_line(path, text.reader(0), io::sink(), space, room, add)?;
        drop((codec, text));

        let queue = queue.finish().map_err(Error::file("use", path))?;
        if let Some([first, second]) = queue.repeated_id().map_err(Error::file("use", path))? {
            let Entry { line, id, .. } = first;
            let cause = format_args!("line {line} has the id {id} too\ngive each its own");
            return Err(line_error(path, second.line, cause));
        }
        Ok((queue, defaults))
    }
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
            (None, Some(text), None, Some(codec)) => (vec![ChatMessage::user(text)], codec),
            (None, None, Some(messages), Some(codec)) => (messages, codec),
            _ => return Err(Error::usage("give exactly one of prompt, messages and tokens")),
        };
        Ok((codec.encode(&Conversation::new(messages), limits)?.prompt, true))
    }
}

//! Reads the prompt of `run`, and makes its request. The tokenizer is dropped before the board starts.

use std::iter;
use std::path::PathBuf;

use forebay_text::{Limits, Overflow, TextError, has_tokenizer};

use super::answer_text::AnswerText;
use super::console::note;
use super::constraints::{Constraints, grammar_options};
use super::prompt_file::PromptFile;
use super::run_flags::RunFlags;
use super::text_room::with_template;
use crate::chat::{ChatCodec, ChatMessage, Conversation, Encoded};
use crate::{Error, ErrorKind, Model, Request};

/// A message may take the room for text divided by this. Most templates copy it so often that they
/// allow less.
const MESSAGE_SHARE: usize = 4;

/// A prompt's text, piece by piece.
type Text = Box<dyn Iterator<Item = Result<String, Error>>>;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Prompt")]
#[command(group = clap::ArgGroup::new("source").required(true).multiple(true))]
pub(super) struct PromptFlags {
    /// The prompt
    #[arg(short, long, value_name = "TEXT", group = "source", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Read the prompt from a file; - is stdin. With -p, it follows that text after a blank line
    #[arg(long, value_name = "FILE", group = "source")]
    pub prompt_file: Option<PathBuf>,
    /// The prompt as token ids, which need no tokenizer
    #[arg(long, value_name = "1,2,3", group = "source", value_delimiter = ',', value_parser = token_id)]
    #[arg(conflicts_with_all = ["prompt", "prompt_file", "system", "system_file", "thinking"])]
    #[arg(hide_short_help = true)]
    tokens: Option<Vec<u32>>,
    /// Send the prompt as it is, without the chat template
    #[arg(long, conflicts_with_all = ["system", "system_file", "thinking"])]
    pub raw: bool,
}

pub(super) fn token_id(text: &str) -> Result<u32, std::num::ParseIntError> {
    text.trim().parse()
}

impl PromptFlags {
    /// The text, unless the prompt is token ids.
    fn text(&self) -> Result<Option<Text>, Error> {
        let Some(path) = &self.prompt_file else {
            return Ok(self.prompt.clone().map(|text| Box::new(iter::once(Ok(text))) as Text));
        };
        let mut file = PromptFile::open(path)?.peekable();
        let separator = if file.peek().is_some() { "\n\n" } else { "" };
        let start = self.prompt.clone().filter(|text| !text.is_empty());
        Ok(Some(Box::new(start.map(|text| Ok(text + separator)).into_iter().chain(file))))
    }
}

/// What the flags and their files ask for, before there is a model.
pub(super) struct Prompt<'a> {
    args: &'a RunFlags,
    text: Option<Text>,
    system: Option<String>,
    constraints: Constraints,
}

pub(super) struct Prepared {
    /// Without its sampling and its length.
    pub request: Request,
    pub text: AnswerText,
    /// What the two hold beside the session.
    pub reserved_bytes: u64,
}

impl<'a> Prompt<'a> {
    pub fn read(args: &'a RunFlags) -> Result<Self, Error> {
        let memory = args.model.options().memory;
        let system = args.system.read(memory)?;
        let constraints = args.constraints.read(memory)?;
        Ok(Self { args, text: args.prompt.text()?, system, constraints })
    }

    pub fn needs_tokenizer(&self) -> bool {
        self.text.is_some() || self.constraints.are_on_text()
    }

    /// `None` where token ids go in and out.
    fn codec(&self, model: &Model) -> Result<Option<ChatCodec>, Error> {
        let tokenizer = match self.needs_tokenizer() {
            true => Some(model.tokenizer()?),
            false if !has_tokenizer(model.checkpoint()) => None,
            false => model.tokenizer().inspect_err(note_token_ids).ok(),
        };
        Ok(tokenizer.map(|it| ChatCodec::new(it, &model.description().stop_tokens)))
    }

    /// Stops at the model's context, and at what the budget leaves beside the tokenizer.
    pub fn prepare(self, model: &Model) -> Result<Prepared, Error> {
        let codec = self.codec(model)?;
        let Self { args, text, system, constraints } = self;
        let stop_tokens = match &codec {
            _ if args.ignore_eos => &[],
            Some(codec) => codec.stop_tokens(),
            None => model.description().stop_tokens.as_slice(),
        };
        let request = |prompt| {
            Request::new(prompt)
                .stop_at(stop_tokens)
                .logit_bias(constraints.logit_bias.iter().copied())
        };
        let given_tokens = args.prompt.tokens.clone().unwrap_or_default();
        let mut reserved_bytes = 2 * constraints.held_bytes() as u64;
        let Some(codec) = &codec else {
            return Ok(Prepared {
                request: request(given_tokens),
                text: AnswerText::None,
                reserved_bytes,
            });
        };

        let is_chat = text.is_some() && !args.prompt.raw && codec.has_chat_template();
        if !is_chat && (system.is_some() || args.answer.thinking().is_some()) {
            return Err(needs_template(model));
        }
        let minimal = args.model.minimal_options();
        let bytes =
            with_template(model, &minimal, if is_chat { codec.template_bytes() } else { 0 })?;
        let limits = Limits::new(model.description().max_positions, bytes);
        let tokenizer = codec.tokenizer();
        let (prompt, reply, grammar) = match text {
            Some(text) if is_chat => {
                let mut conversation =
                    Conversation::new(Vec::from_iter(system.map(ChatMessage::system)));
                conversation.thinking = args.answer.thinking();
                conversation.format = constraints.grammar();
                let encoded =
                    encode_message(codec, conversation, text, limits).map_err(as_usage)?;
                (encoded.prompt, encoded.reply, encoded.grammar)
            }
            Some(text) => {
                let prompt = tokenizer.0.encode_stream(text, limits, Overflow::Refuse);
                (prompt.map_err(as_usage)?, codec.raw_reply(), constraints.grammar())
            }
            None => (given_tokens, codec.raw_reply(), constraints.grammar()),
        };

        let mut request = request(prompt);
        if let Some(grammar) = grammar {
            let tokens = args.model.longest_answer(model, args.answer.max_tokens);
            let bytes = constraints.matcher_bytes(&grammar, tokenizer, tokens, minimal.memory)?;
            let options = grammar_options(stop_tokens, bytes, !is_chat);
            request = request.processor(constraints.matcher(&grammar, tokenizer, &options)?);
            reserved_bytes += bytes as u64;
        }
        let text = match constraints.are_on_text() {
            true => AnswerText::parsed(reply, &constraints.stops),
            false => AnswerText::decoded(&tokenizer.vocabulary(), is_chat),
        };
        Ok(Prepared { request, text, reserved_bytes })
    }
}

fn note_token_ids(error: &Error) {
    let error = error.to_string();
    note(format_args!("printing token ids: {}", error.lines().next().unwrap_or("")));
}

pub(super) fn needs_template(model: &Model) -> Error {
    Error::usage(format!(
        "{} has no chat template, and so takes no --system or --thinking\nleave them out",
        model.name()
    ))
}

/// The status for "does not fit" comes with a budget that would do, and text that was refused half
/// way cannot name one.
pub(super) fn as_usage(error: Error) -> Error {
    if error.kind() == ErrorKind::DoesNotFit { Error::usage(error.to_string()) } else { error }
}

/// A template needs the whole text. If that does not fit in memory, its start may show that no
/// memory would help, since it does not fit in the context either.
fn encode_message(
    codec: &ChatCodec,
    mut conversation: Conversation,
    mut text: Text,
    limits: Limits,
) -> Result<Encoded, Error> {
    let mut content = String::new();
    let mut is_whole = true;
    while is_whole && let Some(piece) = text.next().transpose()? {
        content += &piece;
        is_whole = content.len() <= limits.bytes / MESSAGE_SHARE;
    }
    content.shrink_to_fit();
    let limits = limits.less(content.len(), "the prompt")?;
    let index = conversation.messages.len();
    conversation.messages.push(ChatMessage::user(content));
    let encoded = match is_whole {
        true => codec.encode(&conversation, limits),
        false => Err(TextError::NoRoom { what: "the prompt" }.into()),
    };
    encoded.map_err(|error| {
        let content = &conversation.messages[index].content;
        let start = || codec.tokenizer().0.encode_bare(content, limits).err().map(Error::from);
        let of_start = (error.kind() == ErrorKind::DoesNotFit).then(start).flatten();
        of_start.filter(Error::is_too_many_tokens).unwrap_or(error)
    })
}

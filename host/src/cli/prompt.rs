//! Reads and tokenizes a prompt. The tokenizer is dropped before the board starts.

use std::iter;
use std::path::PathBuf;

use forebay_text::{Limits, Overflow, TextError, has_tokenizer};

use super::console::note;
use super::prompt_file::PromptFile;
use super::text_room::with_template;
use crate::{Decoder, Error, ErrorKind, Message, Model, Options, Tokenizer};

/// A message may be one part in this many of the room. The template copies it several times.
const MESSAGE_SHARE: usize = 4;

/// A prompt's text, piece by piece.
pub(super) type Text = Box<dyn Iterator<Item = Result<String, Error>>>;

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
    #[arg(conflicts_with_all = ["prompt", "prompt_file"], hide_short_help = true)]
    tokens: Option<Vec<u32>>,
    /// Send the prompt as it is, without the chat template
    #[arg(long)]
    pub raw: bool,
}

pub(super) fn token_id(text: &str) -> Result<u32, std::num::ParseIntError> {
    text.trim().parse()
}

pub(super) struct Prompt {
    pub tokens: Vec<u32>,
    /// `None` for a model without a tokenizer.
    pub decoder: Option<Decoder>,
    pub stop_tokens: Vec<u32>,
}

impl PromptFlags {
    /// The text, unless the prompt is token ids.
    pub fn text(&self) -> Result<Option<Text>, Error> {
        let Some(path) = &self.prompt_file else {
            return Ok(self.prompt.clone().map(|text| Box::new(iter::once(Ok(text))) as Text));
        };
        let mut file = PromptFile::open(path)?.peekable();
        let separator = if file.peek().is_some() { "\n\n" } else { "" };
        let start = self.prompt.clone().filter(|text| !text.is_empty());
        Ok(Some(Box::new(start.map(|text| Ok(text + separator)).into_iter().chain(file))))
    }

    /// Stops at the model's context, and at what the memory of `least` options leaves beside the tokenizer.
    pub fn encode(
        &self,
        text: Option<Text>,
        model: &Model,
        least: &Options,
    ) -> Result<Prompt, Error> {
        let mut prompt = Prompt {
            tokens: self.tokens.clone().unwrap_or_default(),
            decoder: None,
            stop_tokens: model.description().stop_tokens.clone(),
        };
        let tokenizer = match text {
            Some(_) => model.tokenizer()?,
            None if !has_tokenizer(model.checkpoint()) => return Ok(prompt),
            None => match model.tokenizer() {
                Ok(tokenizer) => tokenizer,
                Err(error) => {
                    let error = error.to_string();
                    note(format_args!(
                        "printing token ids: {}",
                        error.lines().next().unwrap_or("")
                    ));
                    return Ok(prompt);
                }
            },
        };
        let template = tokenizer.0.chat_template().ok().filter(|_| text.is_some() && !self.raw);
        let bytes = with_template(model, least, template.map_or(0, |it| it.compiled_bytes()))?;
        let limits = Limits { tokens: model.description().max_positions, bytes };
        let mut decoder = tokenizer.vocabulary().continuing_decoder();
        match text {
            Some(text) if self.raw || !tokenizer.has_chat_template() => {
                prompt.tokens =
                    tokenizer.0.encode_stream(text, limits, Overflow::Refuse).map_err(as_usage)?;
            }
            Some(text) => {
                prompt.tokens = encode_message(&tokenizer, text, limits).map_err(as_usage)?;
                decoder = tokenizer.vocabulary().decoder();
            }
            None => {}
        }
        prompt.stop_tokens.extend(tokenizer.0.stop_tokens());
        Ok(Prompt { decoder: Some(decoder), ..prompt })
    }
}

/// The status for "does not fit" comes with a budget that would do, and text that was refused half
/// way cannot name one.
pub(super) fn as_usage(error: Error) -> Error {
    if error.kind() == ErrorKind::DoesNotFit { Error::usage(error.to_string()) } else { error }
}

/// A template needs the whole text. If that does not fit in memory, its start may show that no
/// memory would help, since it does not fit in the context either.
fn encode_message(
    tokenizer: &Tokenizer,
    mut text: Text,
    limits: Limits,
) -> Result<Vec<u32>, Error> {
    let mut content = String::new();
    let mut is_whole = true;
    while is_whole && let Some(piece) = text.next().transpose()? {
        content += &piece;
        is_whole = content.len() <= limits.bytes / MESSAGE_SHARE;
    }
    content.shrink_to_fit();
    let limits = limits.less(content.len(), "the prompt")?;
    let message = [Message::user(content)];
    let encoded = match is_whole {
        true => tokenizer.0.encode_chat_within(&message, limits),
        false => Err(TextError::NoRoom { what: "the prompt" }),
    };
    encoded.map_err(Error::from).map_err(|error| {
        let start = || tokenizer.0.encode_bare(message[0].content(), limits).err().map(Error::from);
        let of_start = (error.kind() == ErrorKind::DoesNotFit).then(start).flatten();
        of_start.filter(Error::is_too_many_tokens).unwrap_or(error)
    })
}

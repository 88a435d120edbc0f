//! Reads and tokenizes a prompt. The tokenizer is dropped before the board starts.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use forebay_shared::size::{MIB, Size};
use forebay_text::has_tokenizer;

use super::console::note;
use crate::{Decoder, Error, Message, Model, Tokenizer};

/// Some millions of tokens.
const MAX_PROMPT_BYTES: u64 = 16 * MIB;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Prompt")]
#[command(group = clap::ArgGroup::new("source").required(true))]
pub(super) struct PromptFlags {
    /// The prompt
    #[arg(short, long, value_name = "TEXT", group = "source", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Read the prompt from a file; - is stdin
    #[arg(long, value_name = "FILE", group = "source")]
    prompt_file: Option<PathBuf>,
    /// The prompt as token ids, which need no tokenizer
    #[arg(long, value_name = "1,2,3", group = "source", value_delimiter = ',', value_parser = token_id)]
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
    /// The size of the text that was tokenized.
    pub text_bytes: u64,
}

impl PromptFlags {
    /// The text, unless the prompt is token ids.
    pub fn text(&self) -> Result<Option<String>, Error> {
        self.prompt_file
            .as_deref()
            .map_or(Ok(self.prompt.clone()), |path| read_text(path).map(Some))
    }

    pub fn encode(&self, text: Option<String>, model: &Model) -> Result<Prompt, Error> {
        let mut prompt = Prompt {
            tokens: self.tokens.clone().unwrap_or_default(),
            decoder: None,
            stop_tokens: model.description().stop_tokens.clone(),
            text_bytes: text.as_ref().map_or(0, String::len) as u64,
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
        let context = model.description().max_positions;
        refuse_far_too_long(&tokenizer, text.as_deref().unwrap_or_default(), context)?;
        let mut decoder = tokenizer.vocabulary().continuing_decoder();
        match text {
            Some(text) if self.raw || !tokenizer.has_chat_template() => {
                prompt.tokens = tokenizer.encode(&text)?;
            }
            Some(text) => {
                prompt.tokens = tokenizer.encode_chat(&[Message::user(text)])?;
                decoder = tokenizer.vocabulary().decoder();
            }
            None => {}
        }
        prompt.stop_tokens.extend(tokenizer.0.stop_tokens());
        Ok(Prompt { decoder: Some(decoder), ..prompt })
    }
}

/// Refuses a text that is far longer than `context` tokens, from its start alone: tokenizing takes
/// a hundred times the size of a text.
pub(super) fn refuse_far_too_long(
    tokenizer: &Tokenizer,
    text: &str,
    context: usize,
) -> Result<(), Error> {
    /// A shorter start saves too little.
    const FIRST_BYTES: usize = 64 << 10;
    /// A word that is cut may take more tokens than the whole of it.
    const CUT_TOKENS: usize = 1024;
    let mut end = FIRST_BYTES.max(context);
    while end <= text.len() / 2 {
        let tokens = tokenizer.0.encode_bare(&text[..text.floor_char_boundary(end)])?.len();
        if tokens > context + CUT_TOKENS {
            return Err(Error::usage(format!(
                "the prompt's first {end} bytes are {tokens} tokens, which do not fit in the \
                 model's context of {context}\nshorten the prompt"
            )));
        }
        end *= 2;
    }
    Ok(())
}

/// The same text however an editor saved it: UTF-8 or UTF-16, with any line endings, and with or
/// without one after the last.
pub(super) fn read_text(path: &Path) -> Result<String, Error> {
    let read = || {
        let file: Box<dyn Read> =
            if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
        let mut bytes = Vec::new();
        if file.take(MAX_PROMPT_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_PROMPT_BYTES {
            return Err(io::Error::other(format!("it is longer than {}", Size(MAX_PROMPT_BYTES))));
        }
        let utf16 = |unit: fn([u8; 2]) -> u16| match bytes.as_chunks() {
            (units, []) => {
                String::from_utf16(&units.iter().copied().map(unit).collect::<Vec<_>>()).ok()
            }
            _ => None,
        };
        let text = match bytes[..] {
            [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
            [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
            _ => String::from_utf8(bytes).ok(),
        };
        text.ok_or_else(|| io::Error::other("it is not UTF-8 text\nsave it as UTF-8"))
    };
    let text = read().map_err(Error::file("read", path))?;
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    Ok(text.trim_end_matches('\n').to_owned())
}

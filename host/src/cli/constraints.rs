//! What an answer is held to beside its sampling: stop strings, logit bias, and a JSON schema or a
//! grammar.

use std::io;
use std::path::PathBuf;

use clap::builder::NonEmptyStringValueParser;

use super::stdin::FileFlag;
use super::text_room::read_file;
use crate::session::budget::text_room;
use crate::{Error, ErrorKind, Grammar, GrammarMatcher, GrammarOptions, Tokenizer};

/// A matcher gets this much whatever the budget. The plan then refuses one without room for it, and
/// names one that has.
const MIN_MATCHER_BYTES: usize = 4 << 20;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Answer")]
pub(super) struct ConstraintFlags {
    /// End the answer before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    stop: Vec<String>,
    /// Answer in JSON that the schema in this file allows
    #[arg(long, value_name = "FILE")]
    json_schema: Option<PathBuf>,
    /// Answer in text that the GBNF grammar in this file allows
    #[arg(long, value_name = "FILE", conflicts_with = "json_schema")]
    grammar: Option<PathBuf>,
    /// Add to a token's logit, as in 15=2.5; 15=-inf bans it. May be repeated
    #[arg(long, value_name = "ID=BIAS", value_delimiter = ',', value_parser = token_bias)]
    logit_bias: Vec<(u32, f32)>,
}

/// Takes llama.cpp's `15+1` and `15-inf` too.
fn token_bias(text: &str) -> Result<(u32, f32), &'static str> {
    let parse = || {
        let (token, bias) = text.split_at(text.find(['=', '+', '-'])?);
        Some((token.trim().parse().ok()?, bias.trim_start_matches('=').trim().parse().ok()?))
    };
    parse().ok_or("give a token's id and a number, as in 15=2.5")
}

#[derive(Clone, Debug, Default)]
pub(super) struct Constraints {
    pub stops: Vec<String>,
    pub logit_bias: Vec<(u32, f32)>,
    pub format: Option<Format>,
}

/// A schema or a grammar, as the user gave it.
#[derive(Clone, Debug)]
pub(super) struct Format {
    pub is_schema: bool,
    pub source: String,
    /// `None` for a field of a batch's line.
    pub path: Option<PathBuf>,
}

impl ConstraintFlags {
    pub fn files(&self) -> [FileFlag<'_>; 2] {
        [("--json-schema", self.json_schema.as_deref()), ("--grammar", self.grammar.as_deref())]
    }

    /// Refuses a bad file before a model is downloaded. `memory` is the budget.
    pub fn read(&self, memory: Option<u64>) -> Result<Constraints, Error> {
        let read = |path: &PathBuf| {
            let source = read_file(path, memory)?;
            let is_schema = self.json_schema.is_some();
            let format = Format { is_schema, source, path: Some(path.clone()) };
            match format.grammar().check(text_room(memory)?) {
                // The model may show that the budget is too small, and name a better one.
                Err(error) if error.kind() != ErrorKind::DoesNotFit => Err(format.blame(error)),
                _ => Ok(format),
            }
        };
        let format = self.json_schema.as_ref().or(self.grammar.as_ref()).map(read).transpose()?;
        Ok(Constraints { stops: self.stop.clone(), logit_bias: self.logit_bias.clone(), format })
    }
}

impl Constraints {
    /// Whether they apply to the answer's text, and so need the tokenizer.
    pub fn are_on_text(&self) -> bool {
        !self.stops.is_empty() || self.format.is_some()
    }

    pub fn grammar(&self) -> Option<Grammar> {
        self.format.as_ref().map(Format::grammar)
    }

    /// An upper bound on its heap.
    pub fn held_bytes(&self) -> usize {
        let stops: usize = self.stops.iter().map(|stop| 64 + stop.len()).sum();
        let source = self.format.as_ref().map_or(0, |format| format.source.len());
        stops + 2 * size_of_val(self.logit_bias.as_slice()) + source
    }

    /// The memory for a matcher of `grammar`, which holds their format, over `answer_tokens`. It is
    /// found before the board starts, within the budget `memory`.
    pub fn matcher_bytes(
        &self,
        grammar: &Grammar,
        tokenizer: &Tokenizer,
        answer_tokens: usize,
        memory: Option<u64>,
    ) -> Result<usize, Error> {
        let room = text_room(memory)?.max(MIN_MATCHER_BYTES);
        grammar.memory(tokenizer, answer_tokens, room).map_err(|error| self.blame(error))
    }

    pub fn matcher(
        &self,
        grammar: &Grammar,
        tokenizer: &Tokenizer,
        options: &GrammarOptions,
    ) -> Result<GrammarMatcher, Error> {
        grammar.compile(tokenizer, options).map_err(|error| self.blame(error))
    }

    fn blame(&self, error: Error) -> Error {
        match &self.format {
            Some(format) => format.blame(error),
            None => error,
        }
    }
}

impl Format {
    fn grammar(&self) -> Grammar {
        if self.is_schema {
            Grammar::json_schema(&self.source)
        } else {
            Grammar::gbnf(&self.source)
        }
    }

    /// Names its file in an error of its own.
    fn blame(&self, error: Error) -> Error {
        match &self.path {
            Some(path) => Error::file("use", path)(io::Error::other(error.to_string())),
            None => error,
        }
    }
}

/// `continues_text` is for an answer that goes on from a raw prompt.
pub(super) fn grammar_options(
    stop_tokens: &[u32],
    max_bytes: usize,
    continues_text: bool,
) -> GrammarOptions {
    let mut options = GrammarOptions::default();
    options.stop_tokens = stop_tokens.to_vec();
    options.max_bytes = max_bytes;
    options.continues_text = continues_text;
    options
}

#[cfg(test)]
mod tests {
    use super::token_bias;

    #[test]
    fn a_bias_is_read_in_our_form_and_in_that_of_llama_cpp() {
        assert_eq!(token_bias("15=2.5"), Ok((15, 2.5)));
        assert_eq!(token_bias("15=-1e-1"), Ok((15, -0.1)));
        assert_eq!(token_bias("15+1"), Ok((15, 1.0)));
        assert_eq!(token_bias("15-inf"), Ok((15, f32::NEG_INFINITY)));
        assert!(["15", "=1", "a=1", "15=", "-1=1"].iter().all(|it| token_bias(it).is_err()));
    }
}

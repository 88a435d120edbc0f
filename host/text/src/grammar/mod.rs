//! Constrained decoding: which tokens may come next under a JSON schema or a grammar.
//!
//! ```text
//! Grammar ─► lower ─► compile ─► Matcher ─► a mask, or forced tokens
//! ```
//!
//! | modules | do |
//! |---|---|
//! | [`schema`], [`gbnf`], [`lark`], [`pattern`], [`token_set`] | check a source, and rewrite it for llguidance |
//! | [`options`], [`lower`], [`lexeme_size`], [`compile`] | hold that, and llguidance's compiler, to a number of bytes |
//! | [`parser`] | llguidance's Earley parser and lazy lexer, within limits of work and memory |
//! | [`trie`], [`mask`], [`forced`], [`matcher`] | turn the bytes that it allows into tokens |
//!
//! The token trie is ours. llguidance's holds over a dozen copies of the vocabulary's tables.

mod compile;
mod forced;
mod gbnf;
mod lark;
mod lexeme_size;
mod lower;
mod mask;
mod matcher;
mod options;
mod parser;
mod pattern;
mod schema;
#[cfg(test)]
mod tests;
mod token_set;
mod trie;

use std::fmt::Display;
use std::sync::Arc;

pub use matcher::Matcher;
pub use options::GrammarOptions;
pub(crate) use trie::TokenTrie;

/// An error quotes no more of a source than this.
const MAX_REASON_CHARS: usize = 400;

/// The source of a grammar. It is read only when it is checked or compiled.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Grammar {
    syntax: Syntax,
    text: Arc<str>,
    /// What `@name` stands for in Lark.
    parts: Vec<(Arc<str>, Grammar)>,
}

/// The language of a [`Grammar`]'s source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Syntax {
    /// A keyword that cannot be enforced is an error.
    JsonSchema,
    /// A keyword that cannot be enforced is left out.
    LenientJsonSchema,
    /// llama.cpp's.
    Gbnf,
    /// It matches the whole answer.
    Regex,
    /// llguidance's dialect.
    Lark,
}

impl Grammar {
    /// A byte-order mark is no part of `text`.
    pub fn new(syntax: Syntax, text: &str) -> Self {
        Self { syntax, text: text.trim_start_matches('\u{feff}').into(), parts: Vec::new() }
    }

    /// Exactly one of `texts`.
    pub fn choice(texts: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let literals: Vec<_> = texts.into_iter().map(|it| lark::literal(it.as_ref())).collect();
        match literals.is_empty() {
            true => Self::new(Syntax::Lark, "start: start"),
            false => Self::new(Syntax::Lark, &format!("start: TEXT\nTEXT: {}", literals.join("|"))),
        }
    }

    /// Defines `@name`.
    pub fn with(mut self, name: &str, part: Self) -> Self {
        self.parts.retain(|(other, _)| **other != *name);
        self.parts.push((name.into(), part));
        self
    }
}

/// Why a grammar cannot be compiled, or cannot go on.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum GrammarError {
    #[error("the JSON schema cannot be enforced: {0}")]
    Schema(String),
    #[error("the grammar cannot be enforced: {0}")]
    Invalid(String),
    #[error(
        "the grammar or schema needs more memory than is left for it\n  \
         simplify it, or raise --memory"
    )]
    NoRoom,
    #[error("the grammar or schema takes too much work for one token\n  make it less ambiguous")]
    TooComplex,
    #[error("the grammar or schema allows no token of this model here")]
    DeadEnd,
    #[error("the grammar or schema has met a bug in its parser\n  write it in another way")]
    Panicked,
}

impl GrammarError {
    fn invalid(reason: impl Display) -> Self {
        Self::Invalid(shortened(reason))
    }

    fn schema(reason: impl Display) -> Self {
        Self::Schema(shortened(reason))
    }
}

/// The start of the first line. llguidance's further lines quote a source that the user never saw.
fn shortened(reason: impl Display) -> String {
    format!("{reason:#}").chars().take_while(|&it| it != '\n').take(MAX_REASON_CHARS).collect()
}

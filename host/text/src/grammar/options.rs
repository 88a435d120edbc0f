//! What a caller gives a grammar: the answer's stop tokens, and its memory.

use super::compile::compile;
use super::matcher::CACHE_BYTES;
use super::{Grammar, GrammarError, Matcher, TokenTrie};
use crate::tokenizer::Tokenizer;

/// The most that one grammar may take, however much is free.
const MAX_GRAMMAR_BYTES: usize = 64 << 20;
/// The lexer's state for a character that a lexeme counts, and those in a token of prose.
const COUNTED_CHARACTER_BYTES: usize = 1280;
const TOKEN_CHARACTERS: usize = 5;
/// The parser's history of a token.
const ANSWER_TOKEN_BYTES: usize = 512;
/// What [`Grammar::memory`] tries first, beside the trie. It leaves a step enough fuel.
const MIN_BYTES: usize = 2 << 20;

/// How a grammar is compiled.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GrammarOptions {
    /// The tokens that end the answer. They are allowed only where the grammar may end.
    pub stop_tokens: Vec<u32>,
    /// All the heap that compiling and matching may take, with the token trie. The default, 64 MiB,
    /// is also the most.
    pub max_bytes: usize,
    /// The answer goes on from a raw prompt or a prefill, so that a first space is part of it.
    pub continues_text: bool,
}

impl Default for GrammarOptions {
    fn default() -> Self {
        Self { stop_tokens: Vec::new(), max_bytes: MAX_GRAMMAR_BYTES, continues_text: false }
    }
}

impl Grammar {
    /// Whether it can be enforced, as far as that does not depend on a tokenizer.
    pub fn check(&self, max_bytes: usize) -> Result<(), GrammarError> {
        compile(self, None, max_bytes.min(MAX_GRAMMAR_BYTES)).map(drop)
    }

    /// Builds the tokenizer's trie, if this is its first grammar.
    pub fn compile(
        &self,
        tokenizer: &Tokenizer,
        options: &GrammarOptions,
    ) -> Result<Matcher, GrammarError> {
        let max_bytes =
            options.max_bytes.min(MAX_GRAMMAR_BYTES).checked_sub(TokenTrie::bytes_for(tokenizer));
        let max_bytes = max_bytes.ok_or(GrammarError::NoRoom)?;
        Matcher::new(compile(self, Some(tokenizer), max_bytes)?, tokenizer, options, max_bytes)
    }

    /// A [`max_bytes`](GrammarOptions::max_bytes) for this grammar and an answer of so many tokens.
    /// Finding it takes no more than `room`.
    pub fn memory(
        &self,
        tokenizer: &Tokenizer,
        answer_tokens: usize,
        room: usize,
    ) -> Result<usize, GrammarError> {
        let trie_bytes = TokenTrie::bytes_for(tokenizer);
        let room = room.min(MAX_GRAMMAR_BYTES).saturating_sub(trie_bytes);
        let mut max_bytes = room.min(MIN_BYTES);
        let compiled = loop {
            match compile(self, Some(tokenizer), max_bytes) {
                Err(GrammarError::NoRoom | GrammarError::TooComplex) if max_bytes < room => {
                    max_bytes = room.min(2 * max_bytes);
                }
                outcome => break outcome?,
            }
        };
        // No more would fit, and the sums below cannot overflow.
        let tokens = answer_tokens.min(MAX_GRAMMAR_BYTES / ANSWER_TOKEN_BYTES);
        let counted = compiled.counted_characters.min(tokens * TOKEN_CHARACTERS);
        let held = compiled.bytes + compiled.parser.lexer_bytes() + CACHE_BYTES;
        let matching = held + tokens * ANSWER_TOKEN_BYTES + counted * COUNTED_CHARACTER_BYTES;
        // A quarter of the whole is kept for one step.
        Ok((trie_bytes + max_bytes.max(matching / 3 * 4)).min(MAX_GRAMMAR_BYTES))
    }
}

//! `text_offset`: where each token starts in a choice's text, counted in characters.

use std::sync::Arc;

use crate::{Decoder, Token, TokenKind, Vocabulary};

pub(super) struct Offsets {
    vocabulary: Vocabulary,
    /// The text before the answer. Empty unless the prompt is echoed.
    echo: Arc<str>,
    /// How far the prompt's tokens have come in it. That may be inside a character.
    matched_bytes: usize,
    matched_characters: usize,
    answer: Decoder,
    /// The characters of the echo, and of the answer so far.
    characters: usize,
}

impl Offsets {
    pub fn new(vocabulary: Vocabulary, echo: Arc<str>) -> Self {
        Self {
            answer: vocabulary.continuing_decoder(),
            characters: echo.chars().count(),
            matched_bytes: 0,
            matched_characters: 0,
            vocabulary,
            echo,
        }
    }

    pub fn of(&mut self, token: &Token) -> usize {
        if token.kind == TokenKind::Prompt {
            return self.of_prompt_token(token.id);
        }
        let offset = self.characters;
        self.characters += self.answer.push(token.id).chars().count();
        offset
    }

    /// The echo is the client's own text. It lacks what the tokenizer added: BOS, or a first space.
    pub fn of_prompt_token(&mut self, id: u32) -> usize {
        let rest = &self.echo.as_bytes()[self.matched_bytes..];
        let spelling = self.vocabulary.spelling(id);
        let unspaced = spelling.strip_prefix(b" ").unwrap_or(spelling);
        let length = match [spelling, unspaced].into_iter().find(|it| rest.starts_with(it)) {
            Some(found) => found.len(),
            // A special token prints nothing. Any other has been changed by a normalizer.
            None => self.vocabulary.continuing_decoder().push(id).len().min(rest.len()),
        };
        let offset = self.matched_characters;
        let ends = self.matched_bytes + 1..=self.matched_bytes + length;
        self.matched_characters += ends.filter(|&end| self.echo.is_char_boundary(end)).count();
        self.matched_bytes += length;
        offset
    }
}

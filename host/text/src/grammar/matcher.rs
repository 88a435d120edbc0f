//! Holds one answer to a grammar, token by token and within a number of bytes.
//!
//! Where the grammar forces text, the mask leaves only the next token of one spelling of it. So
//! those tokens can be taken without their logits, and the answer is the same as if each were drawn.

use std::collections::VecDeque;
use std::fmt;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use llguidance::toktrie::SimpleVob;

use super::compile::Compiled;
use super::parser::{Next, Parser, TOKEN_MARKER};
use super::trie::TokenTrie;
use super::{GrammarError, GrammarOptions, forced, mask};
use crate::tokenizer::Tokenizer;

/// A JSON number takes no more digits in a row, or a small model might never end it.
const MAX_DIGITS: usize = 20;
/// The lexer's cache is dropped once it has grown by this much, and has doubled.
pub(super) const CACHE_BYTES: usize = 512 << 10;
/// What a shared heap must have free for a step.
const MIN_SHARED_ROOM: usize = 256 << 10;
/// The sets of tokens that are live at once: the named ones, the slices, a mask, and the last one.
const TOKEN_SETS: usize = 4;

/// A compiled grammar, and how far an answer has come in it.
#[derive(Clone)]
pub struct Matcher {
    parser: Parser,
    trie: Arc<TokenTrie>,
    stop_tokens: Vec<u32>,
    /// The tokens that never match as text. `None` if no rule matches a whole token.
    named_tokens: Option<SimpleVob>,
    has_schema: bool,
    /// The next token that prints will lose its first space.
    strips_space: bool,
    /// Those that the answer ends in.
    digits: usize,
    forced: VecDeque<u32>,
    is_finished: bool,
    fixed_bytes: usize,
    /// The lexer's bytes when its cache was last empty.
    compacted_bytes: usize,
    /// The most that [`heap_bytes`](Self::heap_bytes) may be before a step.
    max_bytes: usize,
    shared_room: Option<Arc<dyn Fn() -> usize + Send + Sync>>,
}

impl Matcher {
    /// `max_bytes` is without the trie.
    pub(super) fn new(
        compiled: Compiled,
        tokenizer: &Tokenizer,
        options: &GrammarOptions,
        max_bytes: usize,
    ) -> Result<Self, GrammarError> {
        let vocabulary = tokenizer.vocabulary();
        let count = vocabulary.token_count();
        let Compiled { parser, bytes, step_bytes, has_schema, named_tokens, .. } = compiled;
        let named_tokens = named_tokens.map(|ranges| {
            let mut named = SimpleVob::alloc(count);
            ranges.into_iter().for_each(|range| named.allow_range(range.start..=range.end - 1));
            named
        });
        let mut matcher = Self {
            compacted_bytes: parser.lexer_bytes(),
            parser,
            trie: Arc::clone(tokenizer.trie()),
            stop_tokens: options.stop_tokens.clone(),
            named_tokens,
            has_schema,
            strips_space: vocabulary.strips_space() && !options.continues_text,
            digits: 0,
            forced: VecDeque::new(),
            is_finished: false,
            fixed_bytes: bytes + TOKEN_SETS * count / 8,
            max_bytes: max_bytes - step_bytes,
            shared_room: None,
        };
        matcher.guarded(Self::advance)?;
        Ok(matcher)
    }

    /// Also fails the answer rather than grow in a shared heap that has no `room` left.
    pub fn within(self, room: impl Fn() -> usize + Send + Sync + 'static) -> Self {
        Self { shared_room: Some(Arc::new(room)), ..self }
    }

    /// About what it holds at present, without the trie that it shares.
    pub fn heap_bytes(&self) -> usize {
        self.fixed_bytes + self.parser.lexer_bytes() + self.parser.history_bytes()
    }

    /// The next tokens, for each of which the mask leaves no other.
    pub fn forced_tokens(&self) -> impl Iterator<Item = u32> {
        self.forced.iter().copied()
    }

    /// Whether the answer is complete, and nothing can follow.
    pub fn is_finished(&self) -> bool {
        self.is_finished
    }

    /// Sets the logit of each token that may not come next to minus infinity.
    pub fn mask(&mut self, logits: &mut [f32]) -> Result<(), GrammarError> {
        self.guarded(|matcher| matcher.mask_logits(logits))
    }

    /// How many of these draft tokens could come next, or more.
    pub fn allowed_prefix(&mut self, draft: &[u32]) -> usize {
        self.guarded(|matcher| Ok(matcher.count_allowed(draft))).unwrap_or_default()
    }

    /// Takes the next token of the answer, which the mask has allowed.
    pub fn accept(&mut self, token: u32) -> Result<(), GrammarError> {
        self.guarded(|matcher| matcher.take(token))
    }

    /// llguidance asserts its invariants, and a grammar that breaks one must end only its own
    /// answer. Its lock is poisoned then, so every later call fails too.
    fn guarded<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, GrammarError>,
    ) -> Result<T, GrammarError> {
        panic::catch_unwind(AssertUnwindSafe(|| work(self))).unwrap_or(Err(GrammarError::Panicked))
    }

    fn mask_logits(&mut self, logits: &mut [f32]) -> Result<(), GrammarError> {
        if let Some(&token) = self.forced.front() {
            let logit = *logits.get(token as usize).ok_or(GrammarError::DeadEnd)?;
            logits.fill(f32::NEG_INFINITY);
            logits[token as usize] = logit;
            return Ok(());
        }
        let mut tokens = self.allowed_tokens()?;
        let may_end = self.parser.may_end();
        for token in self.stop_tokens.clone().into_iter().filter(|&it| (it as usize) < logits.len())
        {
            tokens.resize(tokens.len().max(token as usize + 1));
            let ends = may_end || (tokens.is_allowed(token) && self.ends_with(token)?);
            tokens.set(token as usize, ends);
        }
        if tokens.is_zero() {
            return Err(GrammarError::DeadEnd);
        }
        mask::apply(&tokens, logits);
        Ok(())
    }

    fn count_allowed(&mut self, draft: &[u32]) -> usize {
        let Self { parser, trie, stop_tokens, named_tokens, strips_space, .. } = self;
        if named_tokens.is_some() || *strips_space {
            return draft.len();
        }
        parser.refuel();
        let count = parser.look_ahead(|cursor| {
            let is_allowed = |&&token: &&u32| {
                stop_tokens.contains(&token) || trie.bytes(token).iter().all(|&it| cursor.push(it))
            };
            draft.iter().take_while(is_allowed).count()
        });
        if count.is_err() {
            // The draft has spoilt the lexer, and the answer may never go there. If this fails
            // too, so will the next step.
            let _ = self.compact();
        }
        count.unwrap_or_default()
    }

    fn take(&mut self, token: u32) -> Result<(), GrammarError> {
        if self.forced.pop_front().is_some_and(|forced| forced != token) {
            return Err(GrammarError::DeadEnd);
        }
        let mut text = self.trie.vocabulary.printed(token);
        if !text.is_empty() && std::mem::take(&mut self.strips_space) {
            text = text.strip_prefix(b" ").unwrap_or(text);
            self.parser.forget_allowed_tokens();
        }
        let digits = text.iter().rev().take_while(|byte| byte.is_ascii_digit()).count();
        self.digits = digits + if digits == text.len() { self.digits } else { 0 };

        self.parser.refuel();
        let marker = self.named_tokens.is_some().then(|| marker(token));
        match marker {
            Some(marker) if self.parser.look_ahead(|it| it.allows(&marker))? => {
                self.parser.take(&marker)?
            }
            _ => self.parser.take(text)?,
        }
        if self.forced.is_empty() { self.advance() } else { Ok(()) }
    }

    /// Finds out whether the grammar has ended, or forces the next tokens.
    fn advance(&mut self) -> Result<(), GrammarError> {
        self.make_room()?;
        self.parser.refuel();
        let may_end = self.parser.may_end();
        match self.parser.look_ahead(|cursor| cursor.next_bytes())? {
            Next::None => self.is_finished = may_end,
            _ if may_end => {}
            Next::Only(TOKEN_MARKER) => {
                let tokens = self.rule_tokens()?;
                let only = tokens.first_bit_set().filter(|_| tokens.num_set() == 1);
                self.forced
                    .extend(only.map(|it| it as u32).filter(|it| !self.stop_tokens.contains(it)));
            }
            Next::Only(_) => {
                let tokens = forced::text_tokens(&self.trie, &mut self.parser, self.strips_space)?;
                let is_named = |&token: &u32| {
                    self.named_tokens.as_ref().is_some_and(|it| it.is_allowed(token))
                };
                let is_text = |token: &u32| !is_named(token) && !self.stop_tokens.contains(token);
                self.forced = tokens.into_iter().take_while(is_text).collect();
            }
            Next::Several => {}
        }
        Ok(())
    }

    fn allowed_tokens(&mut self) -> Result<SimpleVob, GrammarError> {
        let Self { parser, trie, named_tokens, strips_space, .. } = self;
        let mut tokens = parser.allowed_tokens(|cursor| {
            let mut tokens = mask::text_tokens(trie, cursor, *strips_space);
            named_tokens.iter().for_each(|named| tokens.sub(named));
            tokens
        })?;
        // A string cannot end before its quote, and free text can go on with one.
        let is_long_number = self.has_schema
            && self.digits >= MAX_DIGITS
            && parser.look_ahead(|cursor| cursor.lexeme_may_end() && !cursor.allows(b"\""))?;
        if is_long_number {
            (b'0'..=b'9').for_each(|digit| mask::remove_starting_with(trie, digit, &mut tokens));
        }
        Ok(tokens)
    }

    /// The tokens that a rule matches whole, where no text can come next.
    fn rule_tokens(&mut self) -> Result<SimpleVob, GrammarError> {
        let count = self.trie.vocabulary.token_count();
        self.parser.allowed_tokens(|_| SimpleVob::alloc(count))
    }

    /// Whether a rule matches `token`, and the grammar may end after it.
    fn ends_with(&mut self, token: u32) -> Result<bool, GrammarError> {
        let marker = marker(token);
        if !self.parser.look_ahead(|cursor| cursor.allows(&marker))? {
            return Ok(false);
        }
        self.parser.push(&marker)?;
        let may_end = self.parser.may_end();
        self.parser.pop(marker.len()).map(|()| may_end)
    }

    /// Makes sure of the memory for one more step, by dropping the lexer's cache if need be.
    fn make_room(&mut self) -> Result<(), GrammarError> {
        let cache_bytes = self.parser.lexer_bytes().saturating_sub(self.compacted_bytes);
        // Replaying the answer must be paid for by the steps since the last time.
        let min_cache_bytes = if self.has_room() {
            CACHE_BYTES.max(self.compacted_bytes)
        } else {
            self.compacted_bytes / 4
        };
        if cache_bytes > min_cache_bytes {
            self.compact()?;
        }
        if self.has_room() { Ok(()) } else { Err(GrammarError::NoRoom) }
    }

    fn compact(&mut self) -> Result<(), GrammarError> {
        self.parser.compact(self.max_bytes.saturating_sub(self.fixed_bytes))?;
        self.compacted_bytes = self.parser.lexer_bytes();
        Ok(())
    }

    fn has_room(&self) -> bool {
        let has_shared_room =
            self.shared_room.as_ref().is_none_or(|room| room() >= MIN_SHARED_ROOM);
        has_shared_room && self.heap_bytes() <= self.max_bytes
    }
}

impl fmt::Debug for Matcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Matcher").field("is_finished", &self.is_finished).finish_non_exhaustive()
    }
}

/// The bytes by which the parser knows a token that a rule matches whole.
fn marker(token: u32) -> Vec<u8> {
    [&[TOKEN_MARKER], format!("[{token}]").as_bytes()].concat()
}

//! llguidance's parser, byte by byte, with a bound on its work and a count of its memory.
//!
//! It is an Earley parser over lexemes. The lexer builds its automaton as it goes, and that is a
//! cache: [`Parser::compact`] throws it away.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use llguidance::api::ParserLimits;
use llguidance::derivre::NextByte;
use llguidance::earley::{self, BiasComputer, CGrammar, ParserRecognizer};
use llguidance::toktrie::{
    ApproximateTokEnv, INVALID_TOKEN, Recognizer, SimpleVob, TokEnv, TokRxInfo, TokTrie,
};

use super::GrammarError;

/// Starts the bytes that stand for a whole token, `\xFF[id]`. UTF-8 never has it.
pub(super) const TOKEN_MARKER: u8 = TokTrie::SPECIAL_TOKEN_MARKER;
/// For one look at the bytes ahead, in Earley items.
const MAX_WORK: usize = 1 << 22;
/// What the parser keeps of a byte, an Earley row and an item, in lists that double as they grow.
const BYTE_BYTES: usize = 40;
const ROW_BYTES: usize = 256;
const ITEM_BYTES: usize = 16;
/// So many bytes get the lexer's fuel for one step.
const REPLAY_BYTES: usize = 64;

/// llguidance wants a trie of its own, and needs no token in it.
static NO_TOKENS: LazyLock<TokEnv> = LazyLock::new(|| {
    let trie = TokTrie::from(&TokRxInfo::new(1, INVALID_TOKEN), &[Vec::new()]);
    Arc::new(ApproximateTokEnv::new(trie))
});

/// The bytes that the parser takes next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Next {
    None,
    Only(u8),
    Several,
}

pub(super) struct Parser {
    earley: earley::Parser,
    grammar: Arc<CGrammar>,
    limits: ParserLimits,
    history_bytes: usize,
    failure: Option<GrammarError>,
}

impl Clone for Parser {
    fn clone(&self) -> Self {
        Self {
            earley: self.earley.deep_clone(),
            grammar: Arc::clone(&self.grammar),
            limits: self.limits.clone(),
            history_bytes: self.history_bytes,
            failure: self.failure.clone(),
        }
    }
}

impl Parser {
    pub fn new(grammar: Arc<CGrammar>, limits: ParserLimits) -> Result<Self, GrammarError> {
        let tokens = Arc::clone(&NO_TOKENS);
        let earley =
            earley::Parser::new(tokens, Arc::clone(&grammar), limits.clone(), Arc::default());
        // Nothing but the lexer's fuel can run out here.
        let earley = earley.map_err(|_| GrammarError::NoRoom)?;
        let mut parser = Self { earley, grammar, limits, history_bytes: 0, failure: None };
        parser.refuel();
        Ok(parser)
    }

    /// Takes the next bytes of the answer.
    pub fn take(&mut self, bytes: &[u8]) -> Result<(), GrammarError> {
        let before = self.earley.stats().clone();
        self.push(bytes)?;
        let added = self.earley.stats().delta(&before);
        self.history_bytes +=
            bytes.len() * BYTE_BYTES + added.rows * ROW_BYTES + added.all_items * ITEM_BYTES;
        Ok(())
    }

    /// Takes bytes that [`pop`](Self::pop) will give back.
    pub fn push(&mut self, bytes: &[u8]) -> Result<(), GrammarError> {
        if bytes.is_empty() {
            return Ok(());
        }
        let outcome = self.earley.apply_token(bytes, INVALID_TOKEN);
        self.check()?;
        outcome.map(drop).map_err(|_| GrammarError::DeadEnd)
    }

    pub fn pop(&mut self, count: usize) -> Result<(), GrammarError> {
        self.earley.rollback(count).map_err(|_| GrammarError::TooComplex)
    }

    pub fn may_end(&mut self) -> bool {
        self.earley.is_accepting()
    }

    /// Lets `look` try bytes, and then takes them back.
    pub fn look_ahead<T>(
        &mut self,
        look: impl FnOnce(&mut Cursor<'_, '_>) -> T,
    ) -> Result<T, GrammarError> {
        let seen = self.earley.with_recognizer(|recognizer| Cursor::with(recognizer, look));
        self.check()?;
        seen.ok_or(GrammarError::TooComplex)
    }

    /// The tokens that `walk` finds, and those that token rules allow. While the lexer stays in
    /// one state, as inside a string, llguidance gives the last set again.
    pub fn allowed_tokens(
        &mut self,
        walk: impl Fn(&mut Cursor<'_, '_>) -> SimpleVob + Send + Sync,
    ) -> Result<SimpleVob, GrammarError> {
        let walker = Walker { walk: Box::new(walk), has_work_left: AtomicBool::new(true) };
        let tokens = self.earley.compute_bias(&walker, &[]);
        self.check()?;
        walker.has_work_left.into_inner().then_some(tokens).ok_or(GrammarError::TooComplex)
    }

    pub fn forget_allowed_tokens(&mut self) {
        self.earley.invalidate_bias_cache();
    }

    /// Gives the lexer its fuel for one step, which only the start of a mask does. With a prefix,
    /// that does nothing else.
    pub fn refuel(&mut self) {
        let walker = Walker { walk: Box::new(|_| SimpleVob::new()), has_work_left: true.into() };
        self.earley.compute_bias(&walker, b" ");
    }

    /// The lexer's tables, which double as they grow.
    pub fn lexer_bytes(&self) -> usize {
        let stats = self.earley.lexer_stats();
        2 * stats.num_bytes + stats.num_states * (64 + stats.num_regexps / 8)
    }

    pub fn history_bytes(&self) -> usize {
        self.history_bytes
    }

    /// Starts again and replays the answer, which leaves the lexer only the states on its path.
    /// If that fails, so does every later call.
    pub fn compact(&mut self, max_bytes: usize) -> Result<(), GrammarError> {
        self.failure = self.replay(max_bytes).err();
        self.check()
    }

    fn replay(&mut self, max_bytes: usize) -> Result<(), GrammarError> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let answer = self.earley.get_bytes().to_vec();
        *self = Self::new(Arc::clone(&self.grammar), self.limits.clone())?;
        for bytes in answer.chunks(REPLAY_BYTES) {
            self.refuel();
            self.take(bytes)?;
            if self.lexer_bytes() + self.history_bytes > max_bytes {
                return Err(GrammarError::NoRoom);
            }
        }
        Ok(())
    }

    /// A lexer that is out of fuel refuses every byte.
    fn check(&self) -> Result<(), GrammarError> {
        let is_out_of_fuel = self.earley.get_error().map(|_| GrammarError::TooComplex);
        self.failure.clone().or(is_out_of_fuel).map_or(Ok(()), Err)
    }
}

struct Walker<'a> {
    #[allow(clippy::type_complexity, reason = "it is named nowhere else")]
    walk: Box<dyn Fn(&mut Cursor<'_, '_>) -> SimpleVob + Send + Sync + 'a>,
    has_work_left: AtomicBool,
}

impl BiasComputer for Walker<'_> {
    fn compute_bias(&self, recognizer: &mut ParserRecognizer<'_>, _: &[u8]) -> SimpleVob {
        let mut tokens = SimpleVob::new();
        let outcome = Cursor::with(recognizer, |cursor| tokens = (self.walk)(cursor));
        self.has_work_left.store(outcome.is_some(), Relaxed);
        tokens
    }

    fn trie(&self) -> &TokTrie {
        NO_TOKENS.tok_trie()
    }
}

/// A stack of bytes that are being tried after the answer so far.
pub(super) struct Cursor<'a, 'b> {
    recognizer: &'a mut ParserRecognizer<'b>,
    depth: usize,
    /// The parser's count of Earley items, when it was last read.
    items: usize,
    work: usize,
}

impl<'a, 'b> Cursor<'a, 'b> {
    /// `None` if `look` took too much work.
    fn with<T>(
        recognizer: &'a mut ParserRecognizer<'b>,
        look: impl FnOnce(&mut Self) -> T,
    ) -> Option<T> {
        recognizer.trie_started("");
        let items = recognizer.stats_mut().all_items;
        let mut cursor = Self { recognizer, depth: 0, items, work: 0 };
        let seen = look(&mut cursor);
        cursor.recognizer.trie_finished();
        (cursor.work <= MAX_WORK).then_some(seen)
    }

    #[inline]
    pub fn push(&mut self, byte: u8) -> bool {
        let is_taken = self.work <= MAX_WORK && self.recognizer.try_push_byte(byte);
        self.depth += usize::from(is_taken);
        let items = self.recognizer.stats_mut().all_items;
        if items != self.items {
            // Filling a row takes quadratic time, and cubic if the grammar is ambiguous.
            let row = (items - std::mem::replace(&mut self.items, items)).min(1 << 16);
            self.work += row + row.pow(2) / 32 + row.saturating_pow(3) / 8192;
        }
        is_taken
    }

    #[inline]
    pub fn truncate(&mut self, depth: usize) {
        self.recognizer.pop_bytes(self.depth - depth);
        self.depth = depth;
    }

    /// Whether the parser would take `bytes` next.
    pub fn allows(&mut self, bytes: &[u8]) -> bool {
        let depth = self.depth;
        let is_allowed = bytes.iter().all(|&byte| self.push(byte));
        self.truncate(depth);
        is_allowed
    }

    pub fn next_bytes(&mut self) -> Next {
        let state = self.recognizer.lexer_state();
        let hint =
            (!state.has_lowest_match()).then(|| self.recognizer.lexer_mut().next_byte(state));
        if let Some(NextByte::ForcedByte(byte)) = hint {
            return Next::Only(byte);
        }
        let mut allowed = (b' '..=u8::MAX).chain(0..b' ').filter(|&byte| self.allows(&[byte]));
        match (allowed.next(), allowed.next()) {
            (None, _) => Next::None,
            (Some(byte), None) => Next::Only(byte),
            _ => Next::Several,
        }
    }

    pub fn lexeme_may_end(&mut self) -> bool {
        let state = self.recognizer.lexer_state();
        !self.recognizer.lexer_mut().try_lexeme_end(state).is_error()
    }

    /// Whether the lexeme at hand can go on with any text of a slice. It may miss that it can.
    pub fn covers_slice(&mut self, slice: usize) -> bool {
        /// llguidance's own budget for this proof.
        const FUEL: u64 = 1000;
        let state = self.recognizer.lexer_state();
        let lexer = self.recognizer.lexer_mut();
        lexer.subsume_possible(state)
            && lexer.check_subsume(state, slice, FUEL, None).unwrap_or(false)
    }
}

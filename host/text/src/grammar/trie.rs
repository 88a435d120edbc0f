//! The token trie, as the tokens' ids in the order of their bytes.
//!
//! Each id comes with the length of the prefix that it shares with the one before, so a walk steps
//! through the parser as it would through a trie's nodes, and skips a subtree by scanning those
//! lengths. The bytes stay in the [`Vocabulary`]. That makes 6.5 bytes a token, and no more while
//! it is built.

use std::cmp::Reverse;
use std::ops::{ControlFlow, Range};

use llguidance::toktrie::SimpleVob;

use super::parser::{Cursor, TOKEN_MARKER};
use crate::tokenizer::Tokenizer;
use crate::vocabulary::Vocabulary;

/// A slice is the tokens of up to so many characters of one class. Where the lexer allows any such
/// text, those tokens need no walk. The first class is that of *plain* tokens, which a JSON string
/// holds without an escape. Words are most of those, and serve narrower patterns.
const PLAIN_LENGTHS: [usize; 8] = [2, 4, 6, 8, 11, 16, 32, usize::MAX];
const WORD_LENGTHS: [usize; 4] = [4, 8, 16, usize::MAX];
pub(super) const PLAIN_SLICES: Range<usize> = 0..PLAIN_LENGTHS.len();
pub(super) const WORD_SLICES: Range<usize> =
    PLAIN_SLICES.end..PLAIN_SLICES.end + WORD_LENGTHS.len();

/// The regex of each slice.
pub(super) fn slice_patterns() -> Vec<String> {
    let count = |length| if length == usize::MAX { "+".into() } else { format!("{{1,{length}}}") };
    let plain = PLAIN_LENGTHS.map(|length| format!(r#"[^"\\\x00-\x1F\x7F]{}"#, count(length)));
    let words = WORD_LENGTHS.map(|length| format!("[A-Za-z ]{}", count(length)));
    plain.into_iter().chain(words).collect()
}

/// The characters of a plain token.
fn plain_length(bytes: &[u8]) -> Option<usize> {
    let is_plain = !bytes.iter().any(|&it| it == b'"' || it == b'\\' || it.is_ascii_control());
    str::from_utf8(bytes).ok().filter(|_| is_plain).map(|text| text.chars().count())
}

/// The tokens that print, as two tries: the plain ones and the rest.
pub(crate) struct TokenTrie {
    pub(super) vocabulary: Vocabulary,
    /// Of tokens with the same bytes the highest id is first, since byte fallback has the low ones.
    ids: Vec<u32>,
    /// Up to 255. A walk only takes longer for a length that is too small.
    shared_bytes: Vec<u8>,
    plain_count: usize,
    pub(super) slices: Vec<SimpleVob>,
    /// The tokens that are cut out of a text before any merging.
    pub(super) added: Vec<u32>,
}

/// Tokens that start alike.
#[derive(Clone)]
pub(super) struct Subtree {
    entries: Range<usize>,
    /// The bytes of the common start, which a walk does not push.
    depth: usize,
}

impl TokenTrie {
    /// No less than the trie of `tokenizer` takes, built or being built.
    pub(super) fn bytes_for(tokenizer: &Tokenizer) -> usize {
        let bits = u32::BITS as usize + u8::BITS as usize + WORD_SLICES.end;
        let added = size_of_val(tokenizer.added_text_tokens());
        tokenizer.vocabulary().token_count() * bits / 8 + added + 1024
    }

    pub(crate) fn new(vocabulary: Vocabulary, added: &[u32]) -> Self {
        let count = vocabulary.token_count();
        let mut slices = vec![SimpleVob::alloc(count); WORD_SLICES.end];
        let mut ids = Vec::with_capacity(count);
        for id in 0..count as u32 {
            let bytes = vocabulary.printed(id);
            if bytes.is_empty() || bytes.contains(&TOKEN_MARKER) {
                continue;
            }
            ids.push(id);
            let is_word = bytes.iter().all(|&it| it.is_ascii_alphabetic() || it == b' ');
            let length = plain_length(bytes);
            let plain = PLAIN_LENGTHS.map(|max| length.is_some_and(|it| it <= max));
            let words = WORD_LENGTHS.map(|max| is_word && bytes.len() <= max);
            for (slice, is_member) in slices.iter_mut().zip(plain.into_iter().chain(words)) {
                slice.set(id as usize, is_member);
            }
        }
        let plain = &slices[PLAIN_SLICES.end - 1];
        ids.sort_unstable_by_key(|&id| {
            (!plain.is_allowed(id), vocabulary.printed(id), Reverse(id))
        });

        let mut before: &[u8] = &[];
        let shared_bytes = ids.iter().map(|&id| {
            let bytes = vocabulary.printed(id);
            let pairs = std::mem::replace(&mut before, bytes).iter().zip(bytes);
            pairs.take(u8::MAX.into()).take_while(|(a, b)| a == b).count() as u8
        });
        let shared_bytes = shared_bytes.collect();
        let plain_count = plain.num_set();
        Self { vocabulary, ids, shared_bytes, plain_count, slices, added: added.into() }
    }

    /// The plain tokens that start with `prefix`, and the others.
    pub(super) fn subtrees(&self, prefix: &[u8]) -> [Subtree; 2] {
        [0..self.plain_count, self.plain_count..self.ids.len()].map(|all| {
            let ids = &self.ids[all.clone()];
            let start = ids.partition_point(|&id| self.bytes(id) < prefix);
            let count = ids[start..].partition_point(|&id| self.bytes(id).starts_with(prefix));
            Subtree { entries: all.start + start..all.start + start + count, depth: prefix.len() }
        })
    }

    pub(super) fn tokens_of(&self, subtree: &Subtree) -> &[u32] {
        &self.ids[subtree.entries.clone()]
    }

    pub(super) fn bytes(&self, token: u32) -> &[u8] {
        self.vocabulary.printed(token)
    }

    /// The token that prints exactly `bytes`.
    pub(super) fn id(&self, bytes: &[u8]) -> Option<u32> {
        let (plain, rest) = self.ids.split_at(self.plain_count);
        let ids = if plain_length(bytes).is_some() { plain } else { rest };
        let first = ids.get(ids.partition_point(|&id| self.bytes(id) < bytes));
        first.copied().filter(|&id| self.bytes(id) == bytes)
    }

    /// Shows `found` each token of `subtree` whose further bytes the parser takes, except those in
    /// `skipped`, until it breaks.
    pub(super) fn walk(
        &self,
        subtree: &Subtree,
        skipped: Option<&SimpleVob>,
        cursor: &mut Cursor<'_, '_>,
        mut found: impl FnMut(u32) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        let ids = self.tokens_of(subtree);
        let shared_bytes = &self.shared_bytes[subtree.entries.clone()];
        // Of the token at hand, the bytes that are common or in the parser.
        let mut matched = subtree.depth;
        let mut next = 0;
        let mut outcome = ControlFlow::Continue(());
        while next < ids.len() && outcome.is_continue() {
            let id = ids[next];
            matched = matched.min(shared_bytes[next].into()).max(subtree.depth);
            next += 1;
            if skipped.is_some_and(|skipped| skipped.is_allowed(id)) {
                continue;
            }
            cursor.truncate(matched - subtree.depth);
            let bytes = self.bytes(id);
            matched += bytes[matched..].iter().take_while(|&&byte| cursor.push(byte)).count();
            if matched == bytes.len() {
                outcome = found(id);
            } else {
                let shares_refused_byte = |&&shared: &&u8| usize::from(shared) > matched;
                next += shared_bytes[next..].iter().take_while(shares_refused_byte).count();
            }
        }
        cursor.truncate(0);
        outcome
    }
}

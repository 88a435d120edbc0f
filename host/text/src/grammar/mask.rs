//! The set of tokens whose text may come next, and what it does to logits.

use std::ops::ControlFlow;

use llguidance::toktrie::SimpleVob;

use super::parser::Cursor;
use super::trie::{PLAIN_SLICES, TokenTrie, WORD_SLICES};

/// The tokens whose bytes the parser takes. With `strips_space`, a token's first space is not
/// printed, and so is not matched.
pub(super) fn text_tokens(
    trie: &TokenTrie,
    cursor: &mut Cursor<'_, '_>,
    strips_space: bool,
) -> SimpleVob {
    let mut sliced = SimpleVob::alloc(trie.vocabulary.token_count());
    let plain = PLAIN_SLICES.rev().find(|&slice| cursor.covers_slice(slice));
    let has_all_plain = plain == PLAIN_SLICES.last();
    let words = WORD_SLICES.rev().find(|&slice| !has_all_plain && cursor.covers_slice(slice));
    plain.into_iter().chain(words).for_each(|slice| sliced.or(&trie.slices[slice]));

    let mut tokens = sliced.clone();
    for subtree in &trie.subtrees(b"")[usize::from(has_all_plain)..] {
        let _ = trie.walk(subtree, Some(&sliced), cursor, |token| allow(&mut tokens, token));
    }
    if strips_space {
        remove_starting_with(trie, b' ', &mut tokens);
        for subtree in &trie.subtrees(b" ") {
            let _ = trie.walk(subtree, None, cursor, |token| allow(&mut tokens, token));
        }
    }
    tokens
}

fn allow(tokens: &mut SimpleVob, token: u32) -> ControlFlow<()> {
    tokens.allow_token(token);
    ControlFlow::Continue(())
}

pub(super) fn remove_starting_with(trie: &TokenTrie, byte: u8, tokens: &mut SimpleVob) {
    for subtree in &trie.subtrees(&[byte]) {
        trie.tokens_of(subtree).iter().for_each(|&token| tokens.disallow_token(token));
    }
}

/// Sets the logit of every other token to minus infinity, also of those that the tokenizer lacks.
pub(super) fn apply(tokens: &SimpleVob, logits: &mut [f32]) {
    let words = tokens.as_slice().iter().copied().chain(std::iter::repeat(0));
    for (logits, word) in logits.chunks_mut(u32::BITS as usize).zip(words) {
        match word {
            u32::MAX => {}
            0 => logits.fill(f32::NEG_INFINITY),
            _ => {
                for (bit, logit) in logits.iter_mut().enumerate() {
                    *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
                }
            }
        }
    }
}

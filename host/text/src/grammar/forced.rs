//! Jump-forward decoding: spells the text that a grammar forces in the tokens that the model has
//! most likely seen it in.
//!
//! The merges are gone once a prompt is encoded. But BPE numbers its tokens in the order in which
//! they were merged, so joining the pair with the lowest id first gives nearly the same tokens.

use std::ops::ControlFlow;

use super::GrammarError;
use super::parser::{Next, Parser, TOKEN_MARKER};
use super::trie::TokenTrie;

/// Longer text is spelled in parts.
const MAX_TEXT_BYTES: usize = 256;
/// So many of the last tokens are tried for being the start of a longer one.
const HEALED_TOKENS: usize = 4;

/// The tokens of the text that must come next. With `strips_space`, the first starts with a space
/// that is not printed.
pub(super) fn text_tokens(
    trie: &TokenTrie,
    parser: &mut Parser,
    strips_space: bool,
) -> Result<Vec<u32>, GrammarError> {
    let mut text = if strips_space { vec![b' '] } else { Vec::new() };
    let unprinted = text.len();
    while text.len() < MAX_TEXT_BYTES && !parser.may_end() {
        match parser.look_ahead(|cursor| cursor.next_bytes())? {
            Next::Only(byte) if byte != TOKEN_MARKER => {
                parser.push(&[byte])?;
                text.push(byte);
            }
            _ => break,
        }
    }
    if text.len() == unprinted {
        return Ok(Vec::new());
    }
    let mut tokens = spell(trie, &text);

    // Token healing: `"` is left to the model where it may want `",` or `"}`.
    let mut start = 0;
    let mut kept = tokens.len();
    for (index, &token) in tokens.iter().enumerate() {
        let tail = &text[start..];
        // Added tokens are long, and DeepSeek's markers start alike.
        let is_tried = index + HEALED_TOKENS >= tokens.len()
            || trie.added.iter().any(|&added| trie.bytes(added).starts_with(tail));
        if is_tried && has_longer_token(trie, parser, tail)? {
            kept = index;
            break;
        }
        start += trie.bytes(token).len();
    }
    tokens.truncate(kept);
    parser.pop(text.len() - unprinted)?;
    Ok(tokens)
}

/// Whether a token starts with `tail`, which the parser has taken, and goes on as it allows.
fn has_longer_token(
    trie: &TokenTrie,
    parser: &mut Parser,
    tail: &[u8],
) -> Result<bool, GrammarError> {
    let stop_at_longer = |token| match trie.bytes(token).len() > tail.len() {
        true => ControlFlow::Break(()),
        false => ControlFlow::Continue(()),
    };
    let subtrees = trie.subtrees(tail);
    parser.look_ahead(|cursor| {
        subtrees.iter().any(|it| trie.walk(it, None, cursor, stop_at_longer).is_break())
    })
}

/// The tokens of `text`, up to its first byte that has none.
fn spell(trie: &TokenTrie, text: &[u8]) -> Vec<u32> {
    let mut tokens = Vec::new();
    let mut start = 0;
    let mut at = 0;
    while at < text.len() {
        let added = trie.added.iter().filter(|&&token| text[at..].starts_with(trie.bytes(token)));
        match added.max_by_key(|&&token| trie.bytes(token).len()) {
            Some(&token) => {
                tokens.extend(merge(trie, &text[start..at]));
                tokens.push(Some(token));
                at += trie.bytes(token).len();
                start = at;
            }
            None => at += 1,
        }
    }
    tokens.extend(merge(trie, &text[start..]));
    tokens.into_iter().map_while(|token| token).collect()
}

fn merge(trie: &TokenTrie, text: &[u8]) -> Vec<Option<u32>> {
    // SentencePiece starts from characters, and falls back to bytes.
    let mut edges = vec![0];
    while let Some(&start) = edges.last().filter(|&&start| start < text.len()) {
        let length = (text[start].leading_ones() as usize).max(1);
        let is_token = text.get(start..start + length).is_some_and(|it| trie.id(it).is_some());
        edges.push(start + if is_token { length } else { 1 });
    }
    let joined =
        |edges: &[usize], piece: usize| trie.id(&text[edges[piece]..*edges.get(piece + 2)?]);
    let mut ranks: Vec<_> = (0..edges.len() - 1).map(|piece| joined(&edges, piece)).collect();
    while let Some((_, piece)) = ranks.iter().zip(0..).filter_map(|(&id, at)| Some((id?, at))).min()
    {
        edges.remove(piece + 1);
        ranks.remove(piece + 1);
        for (piece, rank) in ranks.iter_mut().enumerate().skip(piece.saturating_sub(1)).take(2) {
            *rank = joined(&edges, piece);
        }
    }
    edges.windows(2).map(|piece| trie.id(&text[piece[0]..piece[1]])).collect()
}

//! Byte-pair encoding (BPE) of one word, over flat tables.
//!
//! The `tokenizers` crate normalizes text and splits it into words. Its own BPE model keeps two
//! `String`s for each token and cannot rank by score as SentencePiece does, so this one replaces
//! it.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::{BuildHasher, RandomState};

use hashbrown::HashTable;

use crate::strings::Strings;

/// Which pairs of tokens merge, and which first.
pub(crate) enum MergeRule {
    /// Left and right halves in turn, the first pair merging first.
    Listed(Strings),
    /// SentencePiece: any pair that spells a token merges, by that token's rank, lowest first.
    Ranked(Vec<Option<u32>>),
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Options {
    /// Stands for a character that has no token. Without it such a character is dropped.
    pub unknown: Option<u32>,
    pub fuse_unknown: bool,
    /// Encodes a character that has no token with the tokens `<0x00>` to `<0xFF>`.
    pub byte_fallback: bool,
    /// A word that is a token is taken whole, whatever the merges would make of it.
    pub ignore_merges: bool,
}

pub(crate) struct Merge {
    pair: (u32, u32),
    rank: u32,
    token: u32,
}

enum Merges {
    /// Sorted by pair.
    Listed(Vec<Merge>),
    Ranked(Vec<Option<u32>>),
}

pub(crate) struct Bpe {
    pieces: Strings,
    /// Token ids, hashed by their pieces.
    index: HashTable<u32>,
    hasher: RandomState,
    merges: Merges,
    options: Options,
}

/// A token of the word being merged, linked to its neighbours that are left.
#[derive(Clone, Copy)]
struct Symbol {
    token: u32,
    previous: usize,
    next: usize,
}

/// An index past every word.
const NOWHERE: usize = usize::MAX;

impl Bpe {
    /// Fails with a description of the first merge that involves something other than tokens.
    pub fn new(pieces: Strings, rule: MergeRule, options: Options) -> Result<Self, String> {
        let index = HashTable::with_capacity(pieces.len());
        let hasher = RandomState::new();
        let mut bpe = Self { pieces, index, hasher, merges: Merges::Listed(Vec::new()), options };
        for (token, piece) in (0..).zip(bpe.pieces.iter()) {
            let hash = |&token: &u32| bpe.hasher.hash_one(bpe.pieces.get(token));
            if !piece.is_empty() && bpe.token(piece).is_none() {
                bpe.index.insert_unique(hash(&token), token, hash);
            }
        }
        bpe.merges = match rule {
            MergeRule::Listed(halves) => Merges::Listed(bpe.resolve(&halves)?),
            MergeRule::Ranked(ranks) => Merges::Ranked(ranks),
        };
        Ok(bpe)
    }

    pub fn token(&self, piece: &[u8]) -> Option<u32> {
        let is_it = |&token: &u32| self.pieces.get(token) == piece;
        self.index.find(self.hasher.hash_one(piece), is_it).copied()
    }

    pub fn piece(&self, token: u32) -> &[u8] {
        self.pieces.get(token)
    }

    /// Appends the tokens of `word`.
    pub fn encode(&self, word: &str, tokens: &mut Vec<u32>) {
        if let Some(token) = self.token(word.as_bytes()).filter(|_| self.options.ignore_merges) {
            return tokens.push(token);
        }
        let link = |(at, token): (usize, u32)| Symbol {
            token,
            previous: at.checked_sub(1).unwrap_or(NOWHERE),
            next: at + 1,
        };
        let mut symbols: Vec<_> =
            self.initial_tokens(word).into_iter().enumerate().map(link).collect();
        let merge_at = |symbols: &[Symbol], at: usize| {
            let left = symbols.get(at)?;
            let (rank, token) = self.merge(left.token, symbols.get(left.next)?.token)?;
            Some(Reverse((rank, at, token)))
        };

        let mut queue: BinaryHeap<_> =
            (0..symbols.len()).filter_map(|at| merge_at(&symbols, at)).collect();
        while let Some(queued @ Reverse((_, at, token))) = queue.pop() {
            if merge_at(&symbols, at) != Some(queued) {
                continue; // An earlier merge took one of its halves.
            }
            let Symbol { previous, next: absorbed, .. } = symbols[at];
            let next = std::mem::replace(&mut symbols[absorbed].next, NOWHERE);
            symbols[at] = Symbol { token, previous, next };
            if let Some(next) = symbols.get_mut(next) {
                next.previous = at;
            }
            queue.extend([previous, at].into_iter().filter_map(|at| merge_at(&symbols, at)));
        }
        let remaining = std::iter::successors(symbols.first(), |symbol| symbols.get(symbol.next));
        tokens.extend(remaining.map(|symbol| symbol.token));
    }

    /// The word's tokens before any merge.
    fn initial_tokens(&self, word: &str) -> Vec<u32> {
        let Options { unknown, fuse_unknown, byte_fallback, .. } = self.options;
        let mut tokens = Vec::with_capacity(word.len());
        for character in word.split_inclusive(|_| true) {
            let as_bytes = || -> Option<Vec<u32>> {
                let byte_token = |byte| self.token(format!("<0x{byte:02X}>").as_bytes());
                byte_fallback.then(|| character.bytes().map(byte_token).collect())?
            };
            if let Some(token) = self.token(character.as_bytes()) {
                tokens.push(token);
            } else if let Some(bytes) = as_bytes() {
                tokens.extend(bytes);
            } else if !(fuse_unknown && tokens.last() == unknown.as_ref()) {
                tokens.extend(unknown);
            }
        }
        tokens
    }

    /// The rank of the merge of two tokens, and the token that it makes.
    fn merge(&self, left: u32, right: u32) -> Option<(u32, u32)> {
        match &self.merges {
            Merges::Listed(merges) => {
                let at = merges.binary_search_by_key(&(left, right), |merge| merge.pair).ok()?;
                Some((merges[at].rank, merges[at].token))
            }
            Merges::Ranked(ranks) => {
                let token = self.token(&[self.piece(left), self.piece(right)].concat())?;
                Some(((*ranks.get(token as usize)?)?, token))
            }
        }
    }

    fn resolve(&self, halves: &Strings) -> Result<Vec<Merge>, String> {
        let mut merges = Vec::with_capacity(halves.len() / 2);
        for rank in 0..halves.len() as u32 / 2 {
            let find = |piece: &[u8]| {
                self.token(piece).ok_or_else(|| {
                    format!("merge {rank} needs the token {:?}", String::from_utf8_lossy(piece))
                })
            };
            let left = halves.get(2 * rank);
            let right = halves.get(2 * rank + 1);
            let token = find(&[left, right].concat())?;
            merges.push(Merge { pair: (find(left)?, find(right)?), rank, token });
        }
        // Of a pair that is listed twice the later rank counts, as in the `tokenizers` crate.
        merges.sort_unstable_by_key(|merge| (merge.pair, Reverse(merge.rank)));
        merges.dedup_by_key(|merge| merge.pair);
        Ok(merges)
    }
}

//! Byte-pair encoding (BPE) of one word, over flat tables.
//!
//! The BPE model of the `tokenizers` crate keeps two `String`s for each token and cannot rank by
//! score as SentencePiece does, so this one replaces it.

use std::cmp::Reverse;
use std::hash::{BuildHasher, RandomState};
use std::sync::OnceLock;

use hashbrown::HashTable;

use crate::cuts::Cuts;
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
    longest_bytes: usize,
    /// Built for the first long word.
    cuts: OnceLock<Cuts>,
}

/// Stands where a symbol has merged into its left neighbour.
const ABSORBED: u32 = u32::MAX;
/// The rank of a pair that does not merge.
const NEVER: u32 = u32::MAX;

impl Bpe {
    /// Fails with a description of the first merge that involves something other than tokens.
    pub fn new(pieces: Strings, rule: MergeRule, options: Options) -> Result<Self, String> {
        let index = HashTable::with_capacity(pieces.len());
        let hasher = RandomState::new();
        let longest_bytes = pieces.iter().map(<[u8]>::len).max().unwrap_or(0).max(1);
        let merges = Merges::Listed(Vec::new());
        let mut bpe =
            Self { pieces, index, hasher, merges, options, longest_bytes, cuts: OnceLock::new() };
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

    /// Whether a word that is a token is taken whole.
    pub fn ignores_merges(&self) -> bool {
        self.options.ignore_merges
    }

    /// The length of the longest piece, and so a bound on the symbols that one token covers.
    pub fn longest_bytes(&self) -> usize {
        self.longest_bytes
    }

    /// Whether the symbols on either side of these two neighbours merge as they would alone.
    pub fn can_cut(&self, left: u32, right: u32) -> bool {
        let cuts = self.cuts.get_or_init(|| Cuts::new(&self.pieces));
        cuts.is_between(self.piece(left), self.piece(right))
    }

    /// A character's tokens before any merge. `previous` is the symbol before it in its word.
    pub fn symbols(&self, character: char, previous: Option<u32>) -> [Option<u32>; 4] {
        let Options { unknown, fuse_unknown, byte_fallback, .. } = self.options;
        let mut buffer = [0; 4];
        let bytes = character.encode_utf8(&mut buffer).as_bytes();
        let mut symbols = [self.token(bytes), None, None, None];
        if symbols[0].is_none() && byte_fallback {
            for (symbol, byte) in symbols.iter_mut().zip(bytes) {
                *symbol = self.token(format!("<0x{byte:02X}>").as_bytes());
            }
            if symbols[..bytes.len()].contains(&None) {
                symbols = [None; 4];
            }
        }
        if symbols[0].is_none() && !(fuse_unknown && previous == unknown) {
            symbols[0] = unknown;
        }
        symbols
    }

    /// The capacity that [`merge_all`](Self::merge_all) needs of its scratch. `None` if the symbols
    /// are too many to number.
    pub fn scratch_words(symbols: usize) -> Option<usize> {
        u32::try_from(symbols).ok().and(symbols.checked_mul(2))
    }

    /// Merges until no pair does: the lowest rank first, and of equal ranks the leftmost.
    pub fn merge_all(&self, symbols: &mut Vec<u32>, scratch: &mut Vec<u32>) {
        let count = symbols.len();
        if count < 2 {
            return;
        }
        let next = |symbols: &[u32], at: usize| (at + 1..count).find(|&it| symbols[it] != ABSORBED);
        let rank = |symbols: &[u32], at: usize| {
            let merge = next(symbols, at).and_then(|next| self.merge(symbols[at], symbols[next]));
            merge.map_or(NEVER, |(rank, _)| rank)
        };
        scratch.clear();
        scratch.extend((0..count).map(|at| rank(symbols, at)));
        scratch.resize(2 * count, 0);
        let mut queue = Tournament::new(scratch);
        while let Some(at) = queue.first()
            && let Some(absorbed) = next(symbols, at)
            && let Some((_, token)) = self.merge(symbols[at], symbols[absorbed])
        {
            symbols[at] = token;
            symbols[absorbed] = ABSORBED;
            queue.set(absorbed, NEVER);
            queue.set(at, rank(symbols, at));
            if let Some(previous) = symbols[..at].iter().rposition(|&it| it != ABSORBED) {
                queue.set(previous, rank(symbols, previous));
            }
        }
        symbols.retain(|&symbol| symbol != ABSORBED);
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

/// A tournament tree over the rank of each symbol's pair with its next. Unlike a heap it holds no
/// stale entries, so it takes two words a symbol.
struct Tournament<'a> {
    ranks: &'a mut [u32],
    /// The best symbol below each node. The root is 1, and the leaves follow the last node.
    winners: &'a mut [u32],
}

impl<'a> Tournament<'a> {
    /// The first half of `words` holds two ranks or more.
    fn new(words: &'a mut [u32]) -> Self {
        let (ranks, winners) = words.split_at_mut(words.len() / 2);
        let mut tree = Self { ranks, winners };
        (1..tree.ranks.len()).rev().for_each(|node| tree.play(node));
        tree
    }

    fn first(&self) -> Option<usize> {
        Some(self.winners[1] as usize).filter(|&at| self.ranks[at] != NEVER)
    }

    fn set(&mut self, at: usize, rank: u32) {
        self.ranks[at] = rank;
        let mut node = (self.ranks.len() + at) / 2;
        while node > 0 {
            self.play(node);
            node /= 2;
        }
    }

    fn play(&mut self, node: usize) {
        let entry = |child: usize| {
            let leaves = self.ranks.len();
            let at = if child < leaves { self.winners[child] as usize } else { child - leaves };
            u64::from(self.ranks[at]) << 32 | at as u64
        };
        self.winners[node] = entry(2 * node).min(entry(2 * node + 1)) as u32;
    }
}

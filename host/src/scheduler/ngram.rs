//! N-gram speculation (prompt lookup decoding): finds the sequence's last n-gram earlier in the
//! same sequence, and proposes the tokens that followed it there.
//!
//! A search takes a bounded time. It scans the most recent tokens, and reaches the older ones through
//! hash chains of their trigrams.

use std::iter::successors;

use forebay_planner::OptionalCapacity;

/// A longer match says no more about the next token.
pub(super) const MAX_NGRAM: usize = 8;
/// The most recent tokens, which are scanned.
pub(crate) const SCANNED_TOKENS: u32 = 4096;
/// The tokens that a hash chain is keyed by. A shorter match that is older than the scan says little.
const KEY_TOKENS: usize = 3;
/// The most older places that a search tries.
const MAX_PROBES: usize = 256;
/// The mean length of a chain, once the context is full.
const TOKENS_PER_CHAIN: usize = 4;

const _: () = assert!(4 + 4 / TOKENS_PER_CHAIN as u64 <= OptionalCapacity::NGRAM_INDEX_BYTES);

/// An earlier occurrence of the sequence's last `length` tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct NgramMatch {
    /// Where the tokens that followed it start.
    next: usize,
    pub length: usize,
}

impl NgramMatch {
    fn at(tokens: &[u32], next: usize) -> Self {
        let pairs = tokens[..next].iter().rev().zip(tokens.iter().rev()).take(MAX_NGRAM);
        Self { next, length: pairs.take_while(|(earlier, last)| earlier == last).count() }
    }

    /// The tokens that followed, repeated without end, each with the length of the match by then.
    pub fn continuation(self, tokens: &[u32]) -> impl Iterator<Item = (u32, usize)> {
        let lengths = (self.length..).map(|length| length.min(MAX_NGRAM));
        tokens[self.next..].iter().copied().cycle().zip(lengths)
    }
}

/// The search of one sequence, which may only grow. It takes no memory until that outgrows the scan.
#[derive(Debug)]
pub(super) struct NgramIndex {
    /// The most tokens in the chains.
    capacity: usize,
    /// For each chain, its latest place: the end of a trigram. 0 ends a chain.
    heads: Vec<u32>,
    /// At `place - 1`, the place before it in its chain.
    earlier: Vec<u32>,
}

impl NgramIndex {
    /// For a sequence of up to `context` tokens. With 0 it only scans.
    pub fn new(context: usize) -> Self {
        let capacity = context.saturating_sub(SCANNED_TOKENS as usize);
        Self { capacity, heads: Vec::new(), earlier: Vec::new() }
    }

    pub fn heap_bytes(&self) -> usize {
        size_of::<u32>() * (self.heads.capacity() + self.earlier.capacity())
    }

    /// The latest of the longest matches among the places that it tries.
    pub fn find(&mut self, tokens: &[u32]) -> Option<NgramMatch> {
        let mut best = NgramMatch { next: 0, length: 0 };
        for next in self.places(tokens).filter(|&next| tokens.get(next - 1) == tokens.last()) {
            let found = NgramMatch::at(tokens, next);
            if found.length > best.length {
                best = found;
            }
            if best.length == MAX_NGRAM {
                break;
            }
        }
        (best.length > 0).then_some(best)
    }

    /// Where a match may end, the latest first.
    fn places(&mut self, tokens: &[u32]) -> impl Iterator<Item = usize> {
        let older = tokens.len().saturating_sub(SCANNED_TOKENS as usize);
        self.insert(&tokens[..older.min(self.capacity)]);
        let head = (!self.heads.is_empty()).then(|| self.heads[self.chain(tokens)] as usize);
        let is_place = |place: &usize| *place > 0;
        let earlier = move |place: &usize| Some(self.earlier[place - 1] as usize).filter(is_place);
        let chain = successors(head.filter(is_place), earlier);
        (older + 1..tokens.len()).rev().chain(chain.take(MAX_PROBES))
    }

    /// Adds what the chains lack of `tokens`.
    fn insert(&mut self, tokens: &[u32]) {
        if self.heads.is_empty() && !tokens.is_empty() {
            self.heads = vec![0; self.capacity.div_ceil(TOKENS_PER_CHAIN)];
            self.earlier.reserve_exact(self.capacity);
        }
        for place in self.earlier.len() + 1..=tokens.len() {
            let chain = self.chain(&tokens[..place]);
            self.earlier.push(std::mem::replace(&mut self.heads[chain], place as u32));
        }
    }

    /// The chain of the trigram with which `tokens` end.
    fn chain(&self, tokens: &[u32]) -> usize {
        let mix = |hash: u64, &token| (hash ^ u64::from(token)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let hash = tokens.iter().rev().take(KEY_TOKENS).fold(0, mix);
        (hash >> 32) as usize % self.heads.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draft_tokens(tokens: &[u32]) -> Option<Vec<(u32, usize)>> {
        let found = NgramIndex::new(tokens.len()).find(tokens);
        found.map(|found| found.continuation(tokens).take(3).collect())
    }

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        assert_eq!(draft_tokens(&[1, 2, 3, 4, 2, 5, 1, 2]), Some(vec![(3, 2), (4, 3), (2, 4)]));
        assert_eq!(draft_tokens(&[2, 3, 2, 5, 6, 2]), Some(vec![(5, 1), (6, 2), (2, 3)]));
        assert_eq!(draft_tokens(&[1, 2, 3]), None);
    }

    #[test]
    fn a_repetition_continues_past_the_end() {
        assert_eq!(draft_tokens(&[7, 8, 7]), Some(vec![(8, 1), (7, 2), (8, 3)]));
    }

    #[test]
    fn a_passage_is_found_at_any_distance_in_the_memory_that_is_budgeted() {
        const CONTEXT: usize = 120_000;
        let scanned = SCANNED_TOKENS as usize;
        let text = Vec::from_iter(0..CONTEXT as u32 - 3);
        let mut index = NgramIndex::new(CONTEXT);
        assert_eq!((index.find(&text[..scanned]), index.earlier.capacity()), (None, 0));
        // The edge of the scan is among them.
        for start in [0, 50_000].into_iter().chain(CONTEXT - scanned - 5..CONTEXT - scanned + 2) {
            let tokens = [&text, &text[start..start + 3]].concat();
            assert_eq!(index.find(&tokens), Some(NgramMatch { next: start + 3, length: 3 }));
        }
        let bytes = index.heap_bytes() as u64;
        assert!(bytes <= OptionalCapacity::NGRAM_INDEX_BYTES * (CONTEXT - scanned) as u64);
    }

    #[test]
    fn a_search_tries_as_many_places_after_120_000_tokens_as_after_12_000() {
        // Every trigram is in one chain.
        let tokens = vec![7; 120_000];
        let mut index = NgramIndex::new(tokens.len());
        let tried = [12_000, 120_000].map(|length| index.places(&tokens[..length]).count());
        assert_eq!(tried, [4095 + 256; 2]);
    }
}

//! N-gram speculation (prompt lookup decoding): finds the sequence's last n-gram earlier in the
//! same sequence, and proposes the tokens that followed it there.

/// A longer match says no more about the next token.
pub(super) const MAX_NGRAM: usize = 8;

/// An earlier occurrence of the sequence's last `length` tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct NgramMatch {
    /// Where the tokens that followed it start.
    next: usize,
    pub length: usize,
}

impl NgramMatch {
    /// The latest of the longest matches. A scan costs nothing beside a forward pass.
    pub fn find(tokens: &[u32]) -> Option<Self> {
        let at = |next: usize| {
            let pairs = tokens[..next].iter().rev().zip(tokens.iter().rev()).take(MAX_NGRAM);
            Self { next, length: pairs.take_while(|(earlier, last)| earlier == last).count() }
        };
        (1..tokens.len()).map(at).filter(|found| found.length > 0).max_by_key(|found| found.length)
    }

    /// The tokens that followed, repeated without end, each with the length of the match by then.
    pub fn continuation(self, tokens: &[u32]) -> impl Iterator<Item = (u32, usize)> {
        let lengths = (self.length..).map(|length| length.min(MAX_NGRAM));
        tokens[self.next..].iter().copied().cycle().zip(lengths)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draft_tokens(tokens: &[u32]) -> Option<Vec<(u32, usize)>> {
        NgramMatch::find(tokens).map(|found| found.continuation(tokens).take(3).collect())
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
}

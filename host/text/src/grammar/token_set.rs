//! Rules that match a whole token: `<[1,5-9]>`, `<[^1]>`, `<[*]>` or `<name>`.

use std::ops::Range;

use crate::limits::Limits;
use crate::tokenizer::Tokenizer;

/// The size of the vocabulary when there is no tokenizer: every id that one may have.
const MAX_TOKENS: u32 = 1 << 22;
const NAME_LIMITS: Limits = Limits { tokens: 1, bytes: 64 << 10 };

/// Ranges of ids, in the order of their starts.
pub(super) type TokenSet = Vec<Range<u32>>;

pub(super) struct TokenNames<'a> {
    tokenizer: Option<&'a Tokenizer>,
    /// The tokens that rules have named, also to exclude them. These never match as text.
    pub named: TokenSet,
    pub has_rules: bool,
}

impl<'a> TokenNames<'a> {
    pub fn new(tokenizer: Option<&'a Tokenizer>) -> Self {
        Self { tokenizer, named: Vec::new(), has_rules: false }
    }

    /// The tokens that `rule` matches, which has its angle brackets.
    pub fn resolve(&mut self, rule: &str, is_negated: bool) -> Result<TokenSet, String> {
        self.has_rules = true;
        let list = rule.strip_prefix("<[").and_then(|rest| rest.strip_suffix("]>"));
        let (mut set, is_negated) = match list {
            Some("*") => (Vec::new(), !is_negated),
            Some(list) => match list.strip_prefix('^') {
                Some(list) => (self.ranges(list)?, !is_negated),
                None => (self.ranges(list)?, is_negated),
            },
            None => (self.id(rule).map(|id| id..id + 1).into_iter().collect(), is_negated),
        };
        if list.is_none() && set.is_empty() {
            return Err(format!("{rule} is not one token of this model"));
        }
        set.sort_by_key(|range| range.start);
        self.named.extend_from_slice(&set);
        let set = if is_negated { self.complement(&set) } else { set };
        if set.is_empty() { Err(format!("{rule} leaves no token")) } else { Ok(set) }
    }

    fn count(&self) -> u32 {
        self.tokenizer.map_or(MAX_TOKENS, |it| it.vocabulary().token_count() as u32)
    }

    fn ranges(&self, list: &str) -> Result<TokenSet, String> {
        let count = self.count();
        let id = |text: &str| text.trim().parse::<u32>().ok().filter(|&id| id < count);
        let range = |text: &str| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            let range = id(first).zip(id(last)).map(|(first, last)| first..last + 1);
            let range = range.filter(|range| !range.is_empty());
            range.ok_or_else(|| format!("{text:?} is no id, or range of ids, below {count}"))
        };
        list.split(',').map(range).collect()
    }

    fn id(&self, name: &str) -> Option<u32> {
        let Some(tokenizer) = self.tokenizer else { return Some(0) };
        let ids = tokenizer.encode_bare(name, NAME_LIMITS).unwrap_or_default();
        let spells_name = |&id: &u32| tokenizer.vocabulary().spelling(id) == name.as_bytes();
        ids.into_iter().find(spells_name).or_else(|| tokenizer.trie().id(name.as_bytes()))
    }

    fn complement(&self, set: &TokenSet) -> TokenSet {
        let mut gaps = Vec::new();
        let mut start = 0;
        for range in set {
            gaps.push(start..range.start);
            start = start.max(range.end);
        }
        gaps.push(start..self.count());
        gaps.retain(|gap| !gap.is_empty());
        gaps
    }
}

/// The rule for `set` in Lark.
pub(super) fn to_lark(set: &[Range<u32>]) -> String {
    let ranges: Vec<_> = set.iter().map(|it| format!("{}-{}", it.start, it.end - 1)).collect();
    format!("<[{}]>", ranges.join(","))
}

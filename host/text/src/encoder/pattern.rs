//! Matches a pre-tokenizer's regular expression with a lazy DFA, whose memory is fixed and which
//! can tell when a match depends on text that has not come yet.

use std::sync::Mutex;

use regex_automata::Anchored;
use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::hybrid::{CacheError, LazyStateID};
use regex_automata::nfa::thompson::{self, WhichCaptures};
use regex_automata::util::start;

/// How every pattern since GPT-2's ends: white space leaves its last character to the word that
/// follows. A DFA has no look-ahead, so this is matched as `\s+` and then shortened.
const SPACE_TAIL: &str = r"|\s+(?!\S)|\s+";
/// A full cache starts again, which costs only time.
const CACHE_BYTES: usize = 320 << 10;
const MAX_NFA_BYTES: usize = 4 << 20;

/// What is at the start of a text.
pub(super) enum Found {
    Match {
        bytes: usize,
    },
    /// No match starts within these bytes.
    Nothing {
        bytes: usize,
    },
    /// It depends on what follows the text.
    Undecided,
}

pub(crate) struct Regex {
    dfa: DFA,
    /// The states that earlier texts reached.
    spare_cache: Mutex<Option<Cache>>,
}

impl Regex {
    /// `None` for a pattern that needs backtracking, looks around or matches the empty text.
    pub(super) fn new(pattern: &str) -> Option<Self> {
        let patterns = match pattern.strip_suffix(SPACE_TAIL) {
            Some(head) => vec![head, r"\s+"],
            None => vec![pattern],
        };
        let nfa = thompson::Config::new()
            .which_captures(WhichCaptures::None)
            .nfa_size_limit(Some(MAX_NFA_BYTES));
        let config = DFA::config().cache_capacity(CACHE_BYTES).skip_cache_capacity_check(true);
        let dfa = DFA::builder().configure(config).thompson(nfa).build_many(&patterns).ok()?;
        let nfa = dfa.get_nfa();
        (!nfa.has_empty() && nfa.look_set_any().is_empty() && !may_be_possessive(pattern))
            .then(|| Self { dfa, spare_cache: Mutex::new(None) })
    }

    pub(super) fn searcher(&self) -> Searcher<'_> {
        let spare = self.spare_cache.lock().ok().and_then(|mut spare| spare.take());
        Searcher { regex: self, cache: spare }
    }
}

/// The DFA's parser would take `a?+` for `(a?)+`.
fn may_be_possessive(pattern: &str) -> bool {
    let follows_count = |(at, _)| pattern[..at].ends_with(|it: char| matches!(it, '0'..='9' | ','));
    ["?+", "*+", "++"].iter().any(|it| pattern.contains(it))
        || pattern.match_indices("}+").any(follows_count)
}

pub(super) struct Searcher<'a> {
    regex: &'a Regex,
    cache: Option<Cache>,
}

impl Searcher<'_> {
    /// If `ends`, nothing follows `text`.
    pub fn match_start(&mut self, text: &str, ends: bool) -> Found {
        self.walk(text, ends).expect("the DFA is set never to give up on its cache")
    }

    fn walk(&mut self, text: &str, ends: bool) -> Result<Found, CacheError> {
        let dfa = &self.regex.dfa;
        let cache = self.cache.get_or_insert_with(|| dfa.create_cache());
        let anchored = start::Config::new().anchored(Anchored::Yes);
        let mut state = dfa.start_state(cache, &anchored).expect("no pattern looks behind");
        let is_space =
            |cache: &Cache, state: LazyStateID| dfa.match_pattern(cache, state, 0).as_usize() == 1;
        // A state tells of a match one byte after its end.
        let mut last_match = None;
        for (at, &byte) in text.as_bytes().iter().enumerate() {
            state = dfa.next_state(cache, state, byte)?;
            if state.is_match() {
                last_match = Some((at, is_space(cache, state)));
            } else if state.is_dead() {
                break;
            }
        }
        if !state.is_dead() {
            if !ends {
                return Ok(Found::Undecided);
            }
            if dfa.next_eoi_state(cache, state)?.is_match() {
                return Ok(Found::Match { bytes: text.len() });
            }
        }
        Ok(match last_match {
            None => Found::Nothing { bytes: 1 },
            Some((bytes, false)) => Found::Match { bytes },
            Some((bytes, true)) => match text.floor_char_boundary(bytes - 1) {
                0 => Found::Match { bytes },
                shorter => Found::Match { bytes: shorter },
            },
        })
    }
}

impl Drop for Searcher<'_> {
    fn drop(&mut self) {
        if let Ok(mut spare) = self.regex.spare_cache.lock() {
            *spare = self.cache.take();
        }
    }
}

use regex_automata::hybrid::dfa::DFA;
use regex_automata::{Anchored, Input, MatchKind};

use super::*;
use crate::tests::TOKENIZERS;

/// Whether `text` is the start of a match, and whether it is a match.
fn judge(dfa: &DFA, cache: &mut regex_automata::hybrid::dfa::Cache, text: &[u8]) -> (bool, bool) {
    let start = dfa.start_state_forward(cache, &Input::new("").anchored(Anchored::Yes)).unwrap();
    let end = text.iter().fold(start, |state, &byte| dfa.next_state(cache, state, byte).unwrap());
    (!end.is_dead(), dfa.next_eoi_state(cache, end).unwrap().is_match())
}

#[test]
fn a_mask_has_exactly_the_tokens_whose_printed_text_can_go_on() {
    let regexes = [
        r#"[^"\\\x00-\x1f]{3,13}"x?"#,
        r" ?[a-z日本]{1,5}( [0-9]{2})?",
        r"[A-Za-z ,]{9,11}\.",
        r" the (é|è)\n.{0,4}",
    ];
    let mut rng = fastrand::Rng::with_seed(1);
    for (name, continues_text) in
        TOKENIZERS.map(|it| (it, false)).into_iter().chain([("sentencepiece", true)])
    {
        let tokenizer = tokenizer(name);
        let vocabulary = tokenizer.vocabulary();
        let is_stripped = name == "sentencepiece" && !continues_text;
        let printed = |tokens: &[u32]| {
            let bytes: Vec<_> =
                tokens.iter().flat_map(|&it| vocabulary.printed(it)).copied().collect();
            bytes.strip_prefix(b" ").filter(|_| is_stripped).unwrap_or(&bytes).to_vec()
        };
        for regex in regexes {
            let config = DFA::config().match_kind(MatchKind::All);
            let dfa = DFA::builder().configure(config).build(&format!("(?:{regex})$")).unwrap();
            let mut cache = dfa.create_cache();
            let options = GrammarOptions { continues_text, ..options() };
            let mut matcher =
                Grammar::new(Syntax::Regex, regex).compile(&tokenizer, &options).unwrap();
            let mut answer = Vec::new();
            loop {
                let mut may_follow = |token| match token {
                    STOP => judge(&dfa, &mut cache, &printed(&answer)).1,
                    _ if vocabulary.printed(token).is_empty() => false,
                    _ => judge(&dfa, &mut cache, &printed(&[&answer[..], &[token]].concat())).0,
                };
                let mut expected: Vec<_> =
                    (0..LOGITS as u32).filter(|&it| may_follow(it)).collect();
                if let Some(forced) = matcher.forced_tokens().next() {
                    assert!(!expected.contains(&STOP));
                    expected.retain(|&token| token == forced);
                }
                assert_eq!(allowed(&mut matcher), expected, "{name} {regex} {answer:?}");
                assert_eq!(matcher.is_finished(), expected == [STOP]);
                match rng.choice(expected).unwrap() {
                    STOP => break,
                    token => answer.push(token),
                }
                matcher.accept(answer[answer.len() - 1]).unwrap();
            }
        }
    }
}

#[test]
fn forced_text_has_the_tokens_that_the_tokenizer_gives_it() {
    for (name, text) in
        [("sentencepiece", "the Derivative Works 日本語 🦀"), ("qwen2", "Derivative<think>License")]
    {
        let tokenizer = tokenizer(name);
        let matcher = Grammar::choice([text]).compile(&tokenizer, &options()).unwrap();
        let expected = tokenizer.encode_bare(text, crate::Limits::NONE).unwrap();
        assert_eq!(Vec::from_iter(matcher.forced_tokens()), expected, "{name}");
    }
}

#[test]
fn text_is_not_forced_past_a_possible_end_or_into_a_longer_token() {
    let forced = |regex| {
        let tokens = Vec::from_iter(compiled(Syntax::Regex, regex).forced_tokens());
        let mut decoder = BYTE_LEVEL.vocabulary().decoder();
        tokens.into_iter().map(|token| decoder.push(token)).collect::<String>()
    };
    assert_eq!(forced("#=(#=)?"), "#=");
    // `work` is a token, and `wor#` is none.
    assert_eq!([forced("#=wor(k|#)"), forced("#=wor(=|#)")], ["#=", "#=wor"]);
}

#[test]
fn a_stop_token_that_prints_or_that_the_tokenizer_lacks_comes_only_at_an_end() {
    let x = BYTE_LEVEL.trie().id(b"x").unwrap();
    let options = GrammarOptions { stop_tokens: vec![x, 599, 7000], ..options() };
    let mut matcher = Grammar::new(Syntax::Regex, "[#x]#?").compile(&BYTE_LEVEL, &options).unwrap();
    let hash = BYTE_LEVEL.trie().id(b"#").unwrap();
    assert_eq!(allowed(&mut matcher), [hash]);
    matcher.accept(hash).unwrap();
    assert_eq!(allowed(&mut matcher), [hash, x, 599]);
}

#[test]
fn only_draft_tokens_that_can_follow_are_kept() {
    let mut matcher = compiled(Syntax::Regex, "[#=]{0,3}");
    let [hash, x] = [b"#", b"x"].map(|bytes| BYTE_LEVEL.trie().id(bytes).unwrap());
    let drafts: [&[u32]; 3] = [&[hash; 5], &[hash, x, hash], &[x]];
    assert_eq!(drafts.map(|draft| matcher.allowed_prefix(draft)), [3, 1, 0]);
}

#[test]
fn dropping_the_lexers_cache_changes_no_mask() {
    let schema = r#"{"type": "array", "items": {"type": "string", "maxLength": 300}}"#;
    let mut matcher = compiled(Syntax::JsonSchema, schema);
    let mut sizes = Vec::new();
    assert!(follow(&mut matcher, r#"["x",""#));
    for _ in 0..30 {
        assert!(follow(&mut matcher, r"0é2\n456789"));
        sizes.push(matcher.heap_bytes());
    }
    assert!(!sizes.is_sorted(), "{sizes:?}");
    assert_language(&matcher, &[r#""]"#], &[r#"x"]"#]);
}

#[test]
fn the_memory_named_for_an_answer_holds_a_long_counted_string() {
    let grammar = Grammar::new(Syntax::JsonSchema, r#"{"type": "string", "maxLength": 4000}"#);
    let [quote, work] = [&b"\""[..], b"work"].map(|bytes| BYTE_LEVEL.trie().id(bytes).unwrap());
    let answer = |tokens| {
        let max_bytes = grammar.memory(&BYTE_LEVEL, tokens, usize::MAX)?;
        let mut matcher =
            grammar.compile(&BYTE_LEVEL, &GrammarOptions { max_bytes, ..options() })?;
        [quote].into_iter().chain([work; 1000]).try_for_each(|token| matcher.accept(token))
    };
    assert_eq!([answer(1001), answer(10)], [Ok(()), Err(GrammarError::NoRoom)]);
}

#[test]
fn a_full_shared_heap_fails_the_answer() {
    let mut matcher = compiled(Syntax::Regex, ".*").within(|| 1000);
    assert_eq!(matcher.accept(THINK), Err(GrammarError::NoRoom));
}

//! Masks are held to regex-automata, and GBNF to an enumeration of each grammar's language.

mod gbnf;
mod masks;
mod schemas;

use std::sync::LazyLock;

use super::*;
use crate::Tokenizer;
use crate::tests::{fixture, load};

/// `</s>` in every fixture.
const STOP: u32 = 2;
/// `<think>`, an added token that prints.
const THINK: u32 = 560;
/// A model's vocabulary, which is wider than the fixtures' tokenizers.
const LOGITS: usize = 600;

/// It has a token for every byte.
static BYTE_LEVEL: LazyLock<Tokenizer> = LazyLock::new(|| tokenizer("smollm"));

fn tokenizer(name: &str) -> Tokenizer {
    load(&fixture(name).join("model.safetensors")).unwrap()
}

fn options() -> GrammarOptions {
    GrammarOptions { stop_tokens: vec![STOP], ..GrammarOptions::default() }
}

fn compiled(syntax: Syntax, text: &str) -> Matcher {
    let matcher = Grammar::new(syntax, text).compile(&BYTE_LEVEL, &options());
    matcher.unwrap_or_else(|error| panic!("{text}: {error}"))
}

fn refusal(syntax: Syntax, text: &str) -> String {
    Grammar::new(syntax, text).compile(&BYTE_LEVEL, &options()).expect_err(text).to_string()
}

fn allowed(matcher: &mut Matcher) -> Vec<u32> {
    let mut logits = [1.0; LOGITS];
    matcher.mask(&mut logits).unwrap();
    assert!(logits.iter().all(|&logit| logit == 1.0 || logit == f32::NEG_INFINITY));
    (0..).zip(logits).filter(|&(_, logit)| logit == 1.0).map(|(token, _)| token).collect()
}

/// Goes on by `text`, in the longest tokens that the masks allow.
fn follow(matcher: &mut Matcher, text: &str) -> bool {
    let vocabulary = BYTE_LEVEL.vocabulary();
    let mut rest = text.as_bytes();
    while !rest.is_empty() {
        let tokens = allowed(matcher).into_iter().map(|it| (vocabulary.printed(it), it));
        let fitting = tokens.filter(|(bytes, _)| !bytes.is_empty() && rest.starts_with(bytes));
        let Some((bytes, token)) = fitting.max() else { return false };
        matcher.accept(token).unwrap();
        rest = &rest[bytes.len()..];
    }
    true
}

fn accepts(fresh: &Matcher, text: &str) -> bool {
    let mut matcher = fresh.clone();
    follow(&mut matcher, text) && allowed(&mut matcher).contains(&STOP)
}

#[track_caller]
fn assert_language(matcher: &Matcher, inside: &[&str], outside: &[&str]) {
    for text in inside.iter().chain(outside) {
        assert_eq!(accepts(matcher, text), inside.contains(text), "{text:?}");
    }
}

#[test]
fn a_choice_is_one_of_its_texts_as_they_are() {
    let texts = ["a", "ab", "", "\"/\\x41.*\n\x01", "日本"];
    let matcher = Grammar::choice(texts).compile(&BYTE_LEVEL, &options()).unwrap();
    assert_language(&matcher, &texts, &["b", "abc", "\"/A.*\n\x01", "日"]);
    assert_eq!(Grammar::choice(["\x7f"]).check(usize::MAX), Ok(()));
    assert!(Grammar::choice([""; 0]).check(usize::MAX).is_err());
}

#[test]
fn lark_holds_tokens_schemas_and_grammars_of_any_kind() {
    let lark = r#"
        start: text <s> @code "," %json {"type": "integer", "maximum": 5} </s> // @not <read>
        text[lazy]: /(.|\n)*/ "</think>"
    "#;
    let code = Grammar::new(Syntax::Gbnf, r#"root ::= [a-z]+ "x""#);
    let grammar = Grammar::new(Syntax::Lark, lark).with("code", code);
    let mut matcher = grammar.compile(&BYTE_LEVEL, &options()).unwrap();
    assert!(follow(&mut matcher, "Hm.\n</think>"));
    assert_eq!(Vec::from_iter(matcher.forced_tokens()), [1]);
    matcher.accept(1).unwrap();
    assert_language(&matcher, &["axx,5"], &["axx,6", "axx,", "a,5"]);

    for (lark, named) in [
        ("start: @other", "line 1: @other is not defined"),
        ("\nstart: <|nothing|>", "line 2: <|nothing|> is not one token"),
        ("start: <[561]>", "below 561"),
        (r#"start: %json {"not": {"type": "null"}}"#, "`not`"),
        ("start: a\na[stop=\"x\"]: /.*/", "only attributes"),
        ("start: a\na[capture]: /.*/", "only attributes"),
        ("start: a::0\na::_: \"x\"", "line 1: :: is not supported"),
        ("start: missing", "missing"),
    ] {
        let refusal = refusal(Syntax::Lark, lark);
        assert!(refusal.contains(named), "{refusal}");
    }
}

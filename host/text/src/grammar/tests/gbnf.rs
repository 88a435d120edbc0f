use std::collections::BTreeSet;

use super::*;

const MAX_LENGTH: usize = 4;
const RULES: [&str; 3] = ["root", "x", "y"];

type Language = BTreeSet<String>;

enum Expression {
    Texts(&'static str, &'static [&'static str]),
    Rule(usize),
    Sequence(Box<[Expression; 2]>),
    Choice(Box<[Expression; 2]>),
    Repeat(Box<Expression>, &'static str, usize, usize),
}

impl Expression {
    fn random(rng: &mut fastrand::Rng, depth: usize) -> Self {
        const TEXTS: [(&str, &[&str]); 7] = [
            ("\"#\"", &["#"]),
            ("\"=\"", &["="]),
            ("\"~\"", &["~"]),
            ("\"#=\"", &["#="]),
            ("\"~#\"", &["~#"]),
            ("[#=]", &["#", "="]),
            ("\"\"", &[""]),
        ];
        const REPEATS: [(&str, usize, usize); 7] = [
            ("*", 0, 9),
            ("+", 1, 9),
            ("?", 0, 1),
            ("{2}", 2, 2),
            ("{1,2}", 1, 2),
            ("{2,}", 2, 9),
            ("{0}", 0, 0),
        ];
        let kind = rng.u8(if depth == 0 { 0..4 } else { 2..11 });
        let (text, texts) = TEXTS[rng.usize(..TEXTS.len())];
        let (operator, min, max) = REPEATS[rng.usize(..REPEATS.len())];
        let rule = rng.usize(..RULES.len());
        let mut inner = || Self::random(rng, depth - 1);
        match kind {
            0..3 => Self::Texts(text, texts),
            3 => Self::Rule(rule),
            4..8 => Self::Sequence([inner(), inner()].into()),
            8 => Self::Choice([inner(), inner()].into()),
            _ => Self::Repeat(inner().into(), operator, min, max),
        }
    }

    fn source(&self) -> String {
        match self {
            Self::Texts(source, _) => (*source).into(),
            Self::Rule(rule) => RULES[*rule].into(),
            Self::Sequence(items) => format!("({} {})", items[0].source(), items[1].source()),
            Self::Choice(items) => format!("({} | {})", items[0].source(), items[1].source()),
            Self::Repeat(item, operator, ..) => item.source() + operator,
        }
    }

    /// Its texts of up to [`MAX_LENGTH`], given those of the rules.
    fn language(&self, rules: &[Language]) -> Language {
        let joined = |starts: &Language, ends: &Language| -> Language {
            let all =
                starts.iter().flat_map(|start| ends.iter().map(move |end| format!("{start}{end}")));
            all.filter(|text| text.len() <= MAX_LENGTH).collect()
        };
        match self {
            Self::Texts(_, texts) => texts.iter().map(|&text| text.into()).collect(),
            Self::Rule(rule) => rules[*rule].clone(),
            Self::Sequence(items) => joined(&items[0].language(rules), &items[1].language(rules)),
            Self::Choice(items) => &items[0].language(rules) | &items[1].language(rules),
            Self::Repeat(item, _, min, max) => {
                let item = item.language(rules);
                let powers = std::iter::successors(Some([String::new()].into()), |it| {
                    Some(joined(it, &item))
                });
                powers.take(MAX_LENGTH.min(*max) + 1).skip(*min).flatten().collect()
            }
        }
    }
}

/// The texts that the parser takes, without forced tokens in the way.
fn parsed_language(parser: &mut parser::Parser, text: &str, language: &mut Language) {
    language.extend(parser.may_end().then(|| text.to_owned()));
    for byte in [b'#', b'=', b'~'].into_iter().filter(|_| text.len() < MAX_LENGTH) {
        if parser.look_ahead(|cursor| cursor.allows(&[byte])).unwrap() {
            parser.push(&[byte]).unwrap();
            parsed_language(parser, &format!("{text}{}", char::from(byte)), language);
            parser.pop(1).unwrap();
        }
    }
}

/// `FOREBAY_EDITS=N` tries N times as many grammars.
#[test]
fn a_random_grammar_keeps_its_language() {
    let scale = std::env::var("FOREBAY_EDITS").map_or(1, |scale| scale.parse().unwrap());
    let mut compiled = 0;
    for seed in 0..40 * scale {
        let mut rng = fastrand::Rng::with_seed(seed);
        let rules = RULES.map(|_| Expression::random(&mut rng, 2));
        let lines =
            RULES.iter().zip(&rules).map(|(name, it)| format!("{name} ::= {}\n", it.source()));
        let source: String = lines.collect();
        let mut expected = RULES.map(|_| Language::new());
        loop {
            let grown = rules.each_ref().map(|rule| rule.language(&expected));
            if std::mem::replace(&mut expected, grown) == expected {
                break;
            }
        }
        match compile::compile(&Grammar::new(Syntax::Gbnf, &source), None, 8 << 20) {
            Ok(mut grammar) => {
                let mut language = Language::new();
                parsed_language(&mut grammar.parser, "", &mut language);
                assert_eq!(language, expected[0], "{source}");
                compiled += 1;
            }
            Err(error) => assert!(error.to_string().contains("only to itself"), "{source}{error}"),
        }
    }
    assert!(compiled > 20 * scale);
}

#[test]
fn every_form_of_the_syntax_is_read() {
    let gbnf = r#"
# A comment, and a rule that goes on after a bar and inside parentheses.
root ::= greeting-1 ( # here too
    " " name
  ){1, 2} end? |
  "\x41\u00e9\U0001F980\t\"\\\[\]"
greeting-1 ::=
  [hH] "i"{2,}
name ::= [^ a-y\x00-\x1F\]-]{2} | [ぁ-ゟ]+ | "<" . ">"
end ::= | "!" | [\uD800-\uE000]
"#;
    let inside = ["Hii zz", "hiii あい <\n>!", "Aé🦀\t\"\\[]", "hii 12\u{e000}"];
    let outside = ["Hi zz", "Hii z", "Hii z-", "Hii az", "Hii zz zz zz", "Hii <ab>"];
    for source in [gbnf.to_owned(), format!("\u{feff}{}", gbnf.replace('\n', "\r\n"))] {
        assert_language(&compiled(Syntax::Gbnf, &source), &inside, &outside);
    }
}

#[test]
fn regular_rules_become_lexemes_only_where_the_next_character_ends_them() {
    let list = |item: &str| {
        let source = format!("root ::= \"(\" root \")\" | {item}\nword ::= [a-z]+");
        let lowering = lower::Lowering::of(&Grammar::new(Syntax::Gbnf, &source), None, usize::MAX);
        let lark = lowering.unwrap().grammars.remove(0).lark_grammar.unwrap();
        (compiled(Syntax::Gbnf, &source), lark.contains("\nN"))
    };
    let (matcher, has_lexemes) = list(r#"word ("," root)?"#);
    assert!(has_lexemes && accepts(&matcher, "(ax,(b))"));
    let (matcher, has_lexemes) = list(r#"word ("x," root)?"#);
    assert!(!has_lexemes && accepts(&matcher, "(ax,(b))"));
}

#[test]
fn a_token_rule_matches_whole_tokens_and_takes_them_from_text() {
    let mut matcher = compiled(Syntax::Gbnf, "root ::= <think> !<[0,2-4]>* <[4,1]> .*");
    assert_eq!(allowed(&mut matcher), [THINK]);
    matcher.accept(THINK).unwrap();
    assert_eq!(allowed(&mut matcher), Vec::from_iter([1].into_iter().chain(4..=THINK)));
    // Token 1 may be the last of the run, or the one after it.
    [THINK, 1, 300].into_iter().for_each(|token| matcher.accept(token).unwrap());
    assert!(allowed(&mut matcher).contains(&4));
    matcher.accept(4).unwrap();
    let text = allowed(&mut matcher);
    assert!(text.contains(&STOP) && text.len() > 400 && !text.contains(&THINK));
}

#[test]
fn a_mistake_is_named_with_its_line() {
    for (gbnf, named) in [
        ("root ::= a\n\nb ::= \"x\"", "line 1: the rule `a` is not defined"),
        ("a ::= \"x\"", "no rule `root`"),
        ("root ::= \"a\"\nroot ::= \"b\"", "line 2: the rule `root` is defined twice"),
        ("\nroot = \"a\"", "line 2: expected `::=`, and found '='"),
        ("root ::= (\"a\"", "expected `)`, and the text ends"),
        ("root ::= \"a", "a closing"),
        ("root ::= \"\\q\"", "\\q is no escape"),
        ("root ::= [\\x1]", "2 hexadecimal digits"),
        ("root ::= [z-a]", "ends before it starts"),
        ("root ::= \"a\"{3,2}", "counts down"),
        ("root ::= \"a\"{99999999999}", "may count to"),
        ("root ::= * \"a\"", "found '*'"),
        ("root ::= <none>", "<none> is not one token"),
        ("root ::= root \"a\"", "only to itself"),
    ] {
        let refusal = refusal(Syntax::Gbnf, gbnf);
        assert!(refusal.contains(named), "{refusal}");
    }
}

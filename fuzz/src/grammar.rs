//! A grammar or a schema, through its compiler and a short answer.

use std::sync::LazyLock;

use forebay::{Grammar, GrammarOptions, LogitsProcessor, Model, Tokenizer};

use crate::{fixture, llama_with};

const MAX_BYTES: usize = 4 << 20;
const ANSWER_TOKENS: usize = 8;
/// More than the tokenizer has.
const LOGITS: usize = 600;

static TOKENIZER: LazyLock<Tokenizer> = LazyLock::new(|| {
    let tokenizer = std::fs::read(fixture("text/smollm/tokenizer.json")).unwrap();
    let folder = llama_with("tokenizer.json", &tokenizer);
    Model::open(folder.path()).unwrap().tokenizer().unwrap()
});

/// The input is a JSON schema if it starts with a brace, Lark if with `start:`, and else GBNF. Its
/// bytes also choose among the tokens that each mask leaves. It is through if it compiles.
pub fn grammar(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let grammar = match &*text {
        text if text.starts_with('{') => Grammar::json_schema(text),
        text if text.starts_with("start:") => Grammar::lark(text),
        text => Grammar::gbnf(text),
    };
    let mut options = GrammarOptions::default();
    options.max_bytes = MAX_BYTES;
    let Some(mut matcher) = accepted(grammar.compile(&TOKENIZER, &options)) else { return false };
    for &choice in input.iter().rev().take(ANSWER_TOKENS) {
        let mut logits = [0.0; LOGITS];
        if matcher.is_finished() || accepted(matcher.process(&mut logits)).is_none() {
            break;
        }
        let allowed: Vec<_> = (0..).zip(logits).filter(|&(_, logit)| logit == 0.0).collect();
        let (token, _) = allowed[usize::from(choice) * 7 % allowed.len()];
        let outcome = matcher.accept(token).inspect_err(|error| {
            assert!(!error.to_string().contains("allows no token"), "the mask allowed {token}");
        });
        if accepted(outcome).is_none() {
            break;
        }
    }
    true
}

/// A panic of the parser comes back as an error.
fn accepted<T>(outcome: Result<T, impl ToString>) -> Option<T> {
    outcome.inspect_err(|error| assert!(!error.to_string().contains("a bug"))).ok()
}

//! An answer, through the parser of reasoning, stop strings and every format of tool call.

use std::sync::LazyLock;

use forebay::cli::fuzzing::parse_reply;
use forebay::{Model, Vocabulary};

use crate::{fixture, llama_with};

/// The parser needs a decoder, though it gets text here.
static VOCABULARY: LazyLock<Vocabulary> = LazyLock::new(|| {
    let tokenizer = std::fs::read(fixture("released/tokenizer.json")).unwrap();
    let folder = llama_with("tokenizer.json", &tokenizer);
    Model::open(folder.path()).unwrap().tokenizer().unwrap().vocabulary()
});

/// The first byte sets the parser up, and the rest is the answer. It must parse alike whole, by
/// the character, and in chunks whose lengths its own bytes give. It is through if it has a call.
pub fn tool_calls(input: &[u8]) -> bool {
    let Some((&mode, text)) = input.split_first() else { return false };
    let text = String::from_utf8_lossy(text);
    let parse = |chunks: &[&str]| parse_reply(&VOCABULARY, mode, chunks);
    let whole = parse(&[&text]);
    for longest in [1, 5, 23] {
        let mut rest = &*text;
        let chunks = input.iter().rev().cycle().map_while(|&byte| {
            let end = rest.ceil_char_boundary(1 + usize::from(byte) % longest);
            let chunk;
            (chunk, rest) = rest.split_at(end);
            (end > 0).then_some(chunk)
        });
        let chunks: Vec<_> = chunks.collect();
        assert_eq!(parse(&chunks), whole, "mode {mode}, {chunks:?}");
    }
    !whole[2].is_empty()
}

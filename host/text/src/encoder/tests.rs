//! Holds the pipeline, fed in tiny pieces, against the `tokenizers` crate on the whole text.

use fastrand::Rng;
use serde_json::{Value, json};

use super::*;
use crate::formats::PreTokenizerKind;
use crate::tests::{Folder, TOKENIZERS, fixture, load};
use crate::{Limits, Tokenizer};

#[rustfmt::skip]
const ATOMS: &[&str] = &[
    " ", " ", " ", "\n", "\r\n", "\t", "\u{a0}", "\u{3000}", "the", " the", "ing", "a", "e", "er",
    "A", "The", "'s", "'LL", "'", "1", "23", "٣", "½", ",", ".", "/", "-", "!", "_", "\u{4}", "é",
    "\u{301}", "\u{323}", "\u{344}", "\u{f73}", "ᄒ", "ᅡ", "ᆫ", "한", "ﬁ", "漢", "か", "\u{3099}", "🦀",
    "\u{200d}", "▁", "<s>", "</s>", "<", "<l>", "<r>", "<r>>", "<b>", "<0x0A>",
];

fn text(rng: &mut Rng) -> String {
    let atom = |rng: &mut Rng| {
        let times = if rng.u8(..8) == 0 { rng.usize(2..12) } else { 1 };
        ATOMS[rng.usize(..ATOMS.len())].repeat(times)
    };
    (0..rng.usize(..32)).map(|_| atom(rng)).collect()
}

/// With stages that take a few bytes at a time, and a text that comes whole or in random pieces.
fn in_pieces(encoder: &Encoder, with: &Tokenizer, mut text: &str, rng: &mut Rng) -> Vec<u32> {
    let mut words = WordEncoder::new(&with.bpe, Limits::NONE, Overflow::Refuse).unwrap();
    words.piece_bytes = rng.usize(1..6);
    let mut pieces = Vec::new();
    while !text.is_empty() && rng.u8(..if pieces.is_empty() { 3 } else { 50 }) > 0 {
        let (piece, rest) = text.split_at(text.ceil_char_boundary(rng.usize(..7)));
        pieces.push(piece.to_owned());
        text = rest;
    }
    encoder.encode(pieces.into_iter(), text, &mut words).unwrap();
    words.into_ids()
}

fn assert_agrees_with_the_crate(folder: &Folder, is_streamed: bool, seed: u64) {
    let ours = folder.load().unwrap();
    assert_eq!(matches!(ours.encoder, Encoder::Streaming(_)), is_streamed, "seed {seed}");
    let reference = tokenizers::Tokenizer::from_file(folder.0.path().join("tokenizer.json"));
    let reference = reference.unwrap();
    let rng = &mut Rng::with_seed(seed);
    for _ in 0..60 {
        let text = text(rng);
        let expected = reference.encode(text.as_str(), false).unwrap();
        let found = in_pieces(&ours.encoder, &ours, &text, rng);
        assert_eq!(found, expected.get_ids(), "seed {seed}: {text:?}");
    }
}

#[test]
fn each_fixture_gives_the_same_ids_in_tiny_pieces() {
    for (seed, name) in (0..).zip(TOKENIZERS) {
        assert_agrees_with_the_crate(&Folder::of(name), true, seed);
    }
}

#[test]
fn each_pattern_of_a_gguf_splits_in_tiny_pieces_as_in_one() {
    let with = load(&fixture("qwen2/model.gguf")).unwrap();
    let kinds = "gpt-2 smollm llama-bpe qwen2 qwen35 tekken gpt-4o kimi-k2 deepseek-v3";
    for (seed, name) in (100..).zip(kinds.split(' ').chain(["deepseek-coder", "deepseek-llm"])) {
        let split = || Some(PreTokenizerKind::named(name).unwrap().build().unwrap());
        let streaming = Encoder::new(Vec::new(), None, split()).unwrap();
        assert!(matches!(streaming, Encoder::Streaming(_)), "{name}");
        let whole = Encoder::OnePiece(Box::new(OnePiece::new(Vec::new(), None, split()).unwrap()));
        let rng = &mut Rng::with_seed(seed);
        for _ in 0..60 {
            let text = text(rng);
            let [found, expected] = [&streaming, &whole].map(|it| in_pieces(it, &with, &text, rng));
            assert_eq!(found, expected, "{name}: {text:?}");
        }
    }
}

#[test]
fn merging_by_rank_gives_the_same_ids_in_tiny_pieces() {
    let ranked = load(&fixture("sentencepiece/model.gguf")).unwrap();
    let reference = tokenizers::Tokenizer::from_file(fixture("sentencepiece/tokenizer.json"));
    let reference = reference.unwrap();
    let rng = &mut Rng::with_seed(7);
    for _ in 0..200 {
        let text = text(rng);
        let expected = reference.encode(text.as_str(), false).unwrap();
        assert_eq!(in_pieces(&ranked.encoder, &ranked, &text, rng), expected.get_ids(), "{text:?}");
    }
}

fn split(pattern: Value, behavior: &str, invert: bool) -> Value {
    json!({"type": "Split", "pattern": pattern, "behavior": behavior, "invert": invert})
}

fn metaspace(scheme: &str, split: bool) -> Value {
    json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split})
}

#[test]
fn each_component_gives_the_same_ids_in_tiny_pieces() {
    let mut streamed = vec![
        json!({"type": "Digits", "individual_digits": false}),
        json!({"type": "Punctuation", "behavior": "Contiguous"}),
        split(json!({"String": "the"}), "Isolated", false),
        split(json!({"String": "e"}), "MergedWithPrevious", false),
    ];
    for scheme in ["always", "first", "never"] {
        streamed.extend([false, true].map(|split| metaspace(scheme, split)));
    }
    for behavior in ["Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"] {
        streamed.extend([false, true].map(|it| split(json!({"Regex": "h|ng?|e+r"}), behavior, it)));
    }
    let whole =
        ["t(?=h)", "h?+h|e", "^t", "e*"].map(|it| split(json!({"Regex": it}), "Isolated", false));
    let all = streamed.into_iter().map(|it| (it, true)).chain(whole.map(|it| (it, false)));
    for (seed, (pre_tokenizer, is_streamed)) in (200..).zip(all) {
        let folder = Folder::of("sentencepiece");
        let normalizer = if seed % 3 == 0 { json!({"type": "NFKC"}) } else { Value::Null };
        folder.set("tokenizer.json", "/normalizer", normalizer);
        folder.set("tokenizer.json", "/model/byte_fallback", json!(seed % 4 > 0));
        folder.set("tokenizer.json", "/pre_tokenizer", pre_tokenizer);
        assert_agrees_with_the_crate(&folder, is_streamed, seed);
    }
    let folder = Folder::of("smollm");
    folder.set("tokenizer.json", "/pre_tokenizer/pretokenizers/1/add_prefix_space", json!(true));
    assert_agrees_with_the_crate(&folder, true, 298);
    folder.set("tokenizer.json", "/normalizer", json!({"type": "Lowercase"}));
    assert_agrees_with_the_crate(&folder, false, 299);
}

#[test]
fn a_split_at_trailing_space_is_streamed() {
    let at = |pattern: &str| split(json!({"Regex": pattern}), "Isolated", false);
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true,
                       "use_regex": false});
    let alone = json!([at(r"\s+$"), bytes]);
    let as_deepseek = json!([at("[\r\n]"), at(r"\s?\p{L}+"), at(r"\s+$"), at(r"\p{N}+"), bytes]);
    for (seed, components) in (400..).zip([alone, as_deepseek]) {
        let folder = Folder::of("smollm");
        folder.set("tokenizer.json", "/pre_tokenizer/pretokenizers", components);
        assert_agrees_with_the_crate(&folder, true, seed);
    }
}

#[test]
fn added_tokens_strip_and_stand_alone_in_tiny_pieces_as_in_one() {
    for (seed, name) in (300..).zip(["qwen2", "sentencepiece"].repeat(3)) {
        let folder = Folder::of(name);
        let file = std::fs::read(fixture(name).join("tokenizer.json")).unwrap();
        let document: Value = serde_json::from_slice(&file).unwrap();
        let vocabulary = document["model"]["vocab"].as_object().unwrap();
        let rng = &mut Rng::with_seed(seed);
        let contents = ["<l>", "<r>", "<r>>", "<b>", "\n\n\n", "e\u{301}e", "ing1"];
        let added = (vocabulary.len()..).zip(contents).map(|(id, content)| {
            json!({"id": id, "content": content, "special": false, "normalized": rng.bool(),
                   "lstrip": matches!(content, "<l>" | "<b>"), "single_word": content == "<r>>",
                   "rstrip": matches!(content, "<r>" | "<b>")})
        });
        folder.set("tokenizer.json", "/added_tokens", added.collect());
        // The crate does not read the config, which would add BOS and EOS again.
        folder.write("tokenizer_config.json", "{}");
        assert_agrees_with_the_crate(&folder, true, seed);
    }
}

#[test]
fn encoding_stops_at_the_first_token_beyond_the_limit() {
    let rng = &mut Rng::with_seed(9);
    for name in ["llama-bpe", "sentencepiece"] {
        let tokenizer = load(&fixture(name).join("model.gguf")).unwrap();
        for text in [text(rng), " ".repeat(3000), "the".repeat(1000)] {
            let all = tokenizer.encode(&text).unwrap();
            let at_most = |tokens| Limits { tokens, ..Limits::NONE };
            assert_eq!(tokenizer.encode_within(&text, at_most(all.len())).unwrap(), all);
            for max in [0, 3, all.len() - 1] {
                let refusal = tokenizer.encode_within(&text, at_most(max));
                assert!(matches!(refusal, Err(TextError::TooManyTokens { .. })), "{name} {max}");
                let pieces = [Ok::<_, TextError>(text.clone())].into_iter();
                let start = tokenizer.encode_stream(pieces, at_most(max), Overflow::KeepStart);
                assert_eq!(start.unwrap(), all[..max]);
            }
        }
        let endless = std::iter::repeat_with(|| Ok::<_, TextError>("1, 2".to_owned()));
        let limits = Limits { tokens: 99, bytes: 1 << 20 };
        assert_eq!(
            tokenizer.encode_stream(endless, limits, Overflow::KeepStart).unwrap().len(),
            99
        );
    }
}

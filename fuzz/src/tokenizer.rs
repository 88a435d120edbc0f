//! A `tokenizer.json`, through loading, encoding and decoding.

use forebay::Model;

use crate::{accepted, llama_with};

const TEXT: &str = "Hello, wörld 🌊\n  12345 it's\t水\0 ";
/// So much of the input's start is encoded too, since it spells the added tokens.
const OWN_TEXT_BYTES: usize = 512;

/// Loads the input as a tokenizer, encodes some texts, and decodes those and any other ids.
pub fn tokenizer(input: &[u8]) -> bool {
    let folder = llama_with("tokenizer.json", input);
    let Some(tokenizer) = accepted(Model::open(folder.path()).unwrap().tokenizer()) else {
        return false;
    };
    let own = String::from_utf8_lossy(&input[..input.len().min(OWN_TEXT_BYTES)]);
    let encoded = ["", TEXT, &own].map(|text| accepted(tokenizer.encode(text)));
    let is_through = encoded.iter().all(Option::is_some);
    let vocabulary = tokenizer.vocabulary();
    for mut decoder in [vocabulary.decoder(), vocabulary.continuing_decoder()] {
        let tokens = encoded.iter().flatten().flatten().copied().chain(0..600).chain([u32::MAX]);
        tokens.for_each(|token| drop(decoder.push(token)));
        decoder.finish();
    }
    is_through
}

//! A GGUF file, through its header, the model that it describes and its tokenizer.

use forebay::{Message, Model};

use crate::{accepted, file};

/// The input is only the header. This much of zeros follows, which is room for tiny weights.
const FILE_BYTES: u64 = 4 << 20;

/// Opens the input as a GGUF file, and encodes and decodes a text if it has a tokenizer.
pub fn gguf(input: &[u8]) -> bool {
    let file = file(".gguf", input);
    accepted(Model::open(file.path()));
    file.as_file().set_len(FILE_BYTES).unwrap();
    let Some(model) = accepted(Model::open(file.path())) else { return false };
    if let Some(tokenizer) = accepted(model.tokenizer()) {
        let text = "Hello, wörld 🌊\n  12";
        let tokens = [tokenizer.encode(text), tokenizer.encode_chat(&[Message::user(text)])];
        let mut decoder = tokenizer.vocabulary().decoder();
        tokens.into_iter().filter_map(accepted).flatten().for_each(|it| drop(decoder.push(it)));
        decoder.finish();
    }
    true
}

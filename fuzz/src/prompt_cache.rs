//! A prompt cache, through its header, its pages, and a step that reads them.

use std::sync::LazyLock;

use forebay::cli::fuzzing::restore_prompt_cache;
use forebay::{Model, Sampling};
use ring::digest::{SHA256, SHA256_OUTPUT_LEN, digest};

use crate::{accepted, file, fixture, json_length, small_budget};

/// After the magic, and the header's length.
const HEADER_START: usize = 24;

/// It has both a KV cache and recurrent state.
static MODEL: LazyLock<Model> =
    LazyLock::new(|| Model::open(fixture("models/lfm2/model.safetensors")).unwrap());

/// Restores the input, with the header's length and the checksum that its body has, and generates a
/// token from there.
pub fn prompt_cache(input: &[u8]) -> bool {
    let mut body = input[..input.len().saturating_sub(SHA256_OUTPUT_LEN)].to_vec();
    if let Some(length) = body.get(HEADER_START..).and_then(json_length) {
        body[HEADER_START - 8..HEADER_START].copy_from_slice(&length.to_le_bytes());
    }
    let file = file(".cache", &[&body, digest(&SHA256, &body).as_ref()].concat());
    let mut session = MODEL.load(&small_budget()).unwrap();
    let mut run = || {
        let mut tokens = accepted(restore_prompt_cache(file.path(), &mut session))?;
        tokens.push(1);
        let mut generation = accepted(session.generate(&tokens, Sampling::default()))?.stop_at(&[]);
        accepted(generation.next()?).filter(|_| generation.cached_tokens() > 0)
    };
    run().is_some()
}

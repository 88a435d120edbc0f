//! A safetensors file, through its header, the model that it describes and a token of that model.

use std::fs::{self, File};

use forebay::{Model, Sampling};

use crate::{accepted, json_length, llama_with, small_budget};

const WEIGHTS: &str = "model.safetensors";
/// The size of the fixture's tensors.
const DATA_BYTES: u64 = 149_376;

/// Opens the input beside a Llama's config: as it is, and then its first JSON value as a header of
/// the right length, with zeros for weights.
pub fn safetensors(input: &[u8]) -> bool {
    let folder = llama_with(WEIGHTS, input);
    accepted(Model::open(folder.path()));

    let text = input.get(8..).unwrap_or_default();
    let Some(length) = json_length(text) else { return false };
    let path = folder.path().join(WEIGHTS);
    fs::write(&path, [&length.to_le_bytes(), &text[..length as usize]].concat()).unwrap();
    File::options().write(true).open(path).unwrap().set_len(8 + length + DATA_BYTES).unwrap();
    let run = || {
        let mut session = accepted(accepted(Model::open(folder.path()))?.load(&small_budget()))?;
        accepted(accepted(session.generate(&[1, 2], Sampling::default()))?.stop_at(&[]).next()?)
    };
    run().is_some()
}

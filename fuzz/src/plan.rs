//! A plan file: as the host reads and follows it, and as a firmware does that cannot trust its host.

use std::sync::LazyLock;

use forebay::{Model, Options, Sampling};
use forebay_shared::flash::checksum;
use forebay_shared::plan::Plan;
use forebay_shared::verify;

use crate::bench_board::{self, Script};
use crate::{accepted, file};

const HEADER_BYTES: usize = 20;

/// The checkpoint that the golden plan was made for.
static MODEL: LazyLock<Model> = LazyLock::new(|| {
    let path =
        concat!(env!("CARGO_MANIFEST_DIR"), "/../host/tests/fixtures/models/llama/model.gguf");
    Model::open(path).unwrap()
});

/// Decodes and verifies the input, and generates two tokens by it if the host lets that be.
pub fn plan(input: &[u8]) -> bool {
    accepted(Plan::decode(input));
    let fixed = fix_checksum(input);
    let run = || {
        accepted(verify::plan(accepted(Plan::decode(&fixed))?))?;
        let file = file(".plan", &fixed);
        let options = Options::default().memory(64 << 20).plan(file.path());
        let mut session = accepted(MODEL.load(&options))?;
        let generation = accepted(session.generate(&[1, 2, 3], Sampling::default()))?;
        generation.stop_at(&[]).take(2).try_for_each(|token| accepted(token).map(drop))
    };
    run().is_some()
}

/// Gives the first chip's programs to the firmware unverified, and has it run steps of each.
pub fn program(input: &[u8]) -> bool {
    let chip =
        Plan::decode(&fix_checksum(input)).ok().and_then(|plan| plan.chips.into_iter().next());
    chip.is_some_and(|chip| {
        [1, 4].iter().all(|&rows| bench_board::serve(&chip, Script::steps(&chip, rows)))
    })
}

/// The input, with the length and the checksum that its body has.
fn fix_checksum(input: &[u8]) -> Vec<u8> {
    let mut bytes = input.to_vec();
    if let Some((header, body)) = bytes.split_at_mut_checked(HEADER_BYTES) {
        let words = [body.len() as u32, checksum(body)].map(u32::to_le_bytes);
        header[HEADER_BYTES - 8..].copy_from_slice(words.as_flattened());
    }
    bytes
}

//! The fuzzers' functions, on a sound input of each kind and on a few changes of it.

use std::fs;
use std::path::{Path, PathBuf};

type Target = fn(&[u8]) -> bool;

const GOLDEN_PLAN: &str = "host/tests/fixtures/golden.plan";
/// Each with a file that it must take through all of its stages.
const TARGETS: [(&str, Target, &str); 5] = [
    ("flash", forebay_fuzz::flash, "shared/src/flash/format-1.img"),
    ("gguf", forebay_fuzz::gguf, "host/tests/fixtures/models/llama/model.gguf"),
    ("plan", forebay_fuzz::plan, GOLDEN_PLAN),
    ("program", forebay_fuzz::program, GOLDEN_PLAN),
    ("ring", forebay_fuzz::ring, "fuzz/seeds/ring"),
];

fn in_workspace(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

#[test]
fn a_sound_input_gets_through_and_its_first_bytes_do_not() {
    for (name, target, seed) in TARGETS {
        let seed = fs::read(in_workspace(seed)).unwrap();
        assert!(target(&seed) && !target(&seed[..30]), "{name}");
    }
}

#[test]
fn no_seeded_change_of_a_sound_input_panics() {
    let mut rng = fastrand::Rng::with_seed(1);
    for (name, target, seed) in TARGETS {
        let seed = fs::read(in_workspace(seed)).unwrap();
        let outcomes = (0..200).map(|_| {
            let mut input = seed[..seed.len().min(16 << 10)].to_vec();
            let at = rng.usize(..input.len().min(4 << 10));
            input[at] = rng.u8(..);
            target(&input)
        });
        assert!(outcomes.filter(|&is_through| is_through).count() > 0, "{name}: none got through");
    }
}

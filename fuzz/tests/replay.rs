//! The fuzzers' functions, on a sound input of each kind and on every input that once broke one.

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
fn no_finding_panics_again() {
    let mut count = 0;
    for finding in fs::read_dir(in_workspace("fuzz/findings")).unwrap() {
        let path = finding.unwrap().path();
        let name = path.file_name().unwrap().to_str().unwrap();
        println!("{name}");
        let (_, target, _) = TARGETS.iter().find(|(it, ..)| name.starts_with(it)).unwrap();
        target(&fs::read(&path).unwrap());
        count += 1;
    }
    assert!(count > 0);
}

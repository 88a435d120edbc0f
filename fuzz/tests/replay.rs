//! The fuzzers' functions, on a sound input of each kind and on a few changes of it.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

type Target = fn(&[u8]) -> bool;

const GOLDEN_PLAN: &str = "host/tests/fixtures/golden.plan";
const CACHE: &str = "host/tests/fixtures/released/lfm2.cache";
const SAFETENSORS: &str = "host/tests/fixtures/models/llama/model.safetensors";
/// Each with a file that it must take through all of its stages.
const TARGETS: [(&str, Target, &str); 10] = [
    ("flash", forebay_fuzz::flash, "shared/src/flash/format-1.img"),
    ("gguf", forebay_fuzz::gguf, "host/tests/fixtures/models/llama/model.gguf"),
    ("plan", forebay_fuzz::plan, GOLDEN_PLAN),
    ("program", forebay_fuzz::program, GOLDEN_PLAN),
    ("ring", forebay_fuzz::ring, "fuzz/seeds/ring"),
    ("prefix-cache", forebay_fuzz::prefix_cache, "fuzz/seeds/prefix-cache"),
    ("prompt-cache", forebay_fuzz::prompt_cache, CACHE),
    ("safetensors", forebay_fuzz::safetensors, SAFETENSORS),
    ("tokenizer", forebay_fuzz::tokenizer, "host/tests/fixtures/text/smollm/tokenizer.json"),
    ("tool-calls", forebay_fuzz::tool_calls, "fuzz/seeds/tool-calls/qwen"),
];
/// Numbers at the edges of integer types, tensor types, and the marks of JSON and of regular expressions.
const WORDS: &str = "0 1 -1 2 255 256 65536 2147483648 4294967295 4294967296 9223372036854775808 \
    18446744073709551615 1e99 F16 F32 I16 Q8_0 null true false [] {} \"\" ( [ { * + ? | \\ < > é 🌊 \n \n\n";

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

/// `file` in each folder under `folder`, or the files there.
fn seeds(folder: &str, file: Option<&str>) -> Vec<Vec<u8>> {
    let entries = fs::read_dir(in_workspace(folder)).unwrap().map(|entry| entry.unwrap().path());
    let mut paths: Vec<_> =
        entries.map(|path| file.map_or(path.clone(), |it| path.join(it))).collect();
    paths.sort();
    paths.iter().filter_map(|path| fs::read(path).ok()).collect()
}

fn is_in_word(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || *byte == b'_'
}

/// Some bytes of `text`, or a whole word.
fn piece(text: &[u8], is_word: bool, rng: &mut fastrand::Rng) -> Range<usize> {
    let at = rng.usize(..=text.len());
    // Headers come first, and so do a tokenizer's settings.
    let at = if rng.bool() { at } else { at % 2048 };
    if !is_word {
        return at..text.len().min(at + rng.usize(..40));
    }
    let at = at + text[at..].iter().take_while(|it| !is_in_word(it)).count();
    let before = text[..at].iter().rev().take_while(|it| is_in_word(it)).count();
    at - before..at + text[at..].iter().take_while(|it| is_in_word(it)).count()
}

/// Replaces a piece with nothing, one of [`WORDS`], or a piece of any seed. Most edits put a number
/// for a number or a name for a name, which leaves JSON well formed.
fn edit(input: &mut Vec<u8>, seeds: &[Vec<u8>], rng: &mut fastrand::Rng) {
    let words: Vec<_> = WORDS.split(' ').collect();
    let keeps_kind = rng.u8(..3) > 0;
    let old = piece(input, keeps_kind, rng);
    let kind = |text: &[u8]| text.first().map(|it| (it.is_ascii_digit(), it.is_ascii_uppercase()));
    let candidates = (0..100).map(|_| {
        let seed = &seeds[rng.usize(..seeds.len())];
        match rng.u8(..5) {
            0 => &[],
            1 | 2 => words[rng.usize(..words.len())].as_bytes(),
            _ => &seed[piece(seed, keeps_kind, rng)],
        }
    });
    let is_fit = |new: &&[u8]| !keeps_kind || kind(new) == kind(&input[old.clone()]);
    let new = { candidates }.find(is_fit).unwrap_or_default();
    input.splice(old, new.iter().copied());
}

/// `FOREBAY_EDITS=N` tries N times as many inputs.
fn replay_edits(target: Target, seeds: &[Vec<u8>], runs: u64) {
    let scale = std::env::var("FOREBAY_EDITS").map_or(1, |scale| scale.parse().unwrap());
    assert!(seeds.iter().all(|seed| target(seed)), "a seed does not get through");
    let outcomes = (0..runs * scale).map(|run| {
        let mut rng = fastrand::Rng::with_seed(run);
        let mut input = seeds[rng.usize(..seeds.len())].clone();
        (0..rng.u8(1..4)).for_each(|_| edit(&mut input, seeds, &mut rng));
        let outcome = std::panic::catch_unwind(|| target(&input));
        outcome.unwrap_or_else(|_| panic!("run {run} panics"))
    });
    assert!(outcomes.filter(|&is_through| is_through).count() > 0, "none got through");
}

#[test]
fn no_seeded_edit_of_a_safetensors_header_panics() {
    let mut header = fs::read(in_workspace(SAFETENSORS)).unwrap();
    header.truncate(8 + u64::from_le_bytes(header[..8].try_into().unwrap()) as usize);
    replay_edits(forebay_fuzz::safetensors, &[header], 200);
}

#[test]
fn no_seeded_edit_of_a_tokenizer_panics() {
    let tokenizers = seeds("host/tests/fixtures/text", Some("tokenizer.json"));
    replay_edits(forebay_fuzz::tokenizer, &tokenizers, 40);
}

#[test]
fn no_seeded_edit_of_a_prompt_cache_panics() {
    replay_edits(forebay_fuzz::prompt_cache, &[fs::read(in_workspace(CACHE)).unwrap()], 40);
}

#[test]
fn no_seeded_edit_of_a_tool_call_panics_or_depends_on_its_chunks() {
    replay_edits(forebay_fuzz::tool_calls, &seeds("fuzz/seeds/tool-calls", None), 300);
}

#[test]
fn no_seeded_edit_of_a_grammar_panics() {
    replay_edits(forebay_fuzz::grammar, &seeds("fuzz/seeds/grammar", None), 60);
}

//! Seeded corruption of a thousand checkpoints. Each may run or be refused, and nothing else.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use fastrand::Rng;
use serde_json::{Value, json};

use crate::fixture::{Fixture, assert_refused, forebay, scratch};
use crate::rewrite::{INDEX, shard};
use crate::seeds::{finish, tally};
use crate::talk::talker;

/// The shell caps the heap, and `--memory` all that is planned.
const CAPPED: &str = "ulimit -d 262144 && exec \"$@\" --memory 256MiB --cores 1 -n 2";

const EDGES: [u64; 12] =
    [0, 1, 2, 3, 33, 255, 4096, 65_536, 1 << 24, (1 << 32) - 1, 1 << 40, u64::MAX];

fn pick<T: Clone>(rng: &mut Rng, from: &[T]) -> T {
    from[rng.usize(..from.len())].clone()
}

/// Changes the bytes of a file's start, where its structure is, or its length.
fn damage_bytes(bytes: &mut Vec<u8>, rng: &mut Rng) {
    let header = bytes.len().min(1 << rng.u32(8..13));
    let at = rng.usize(..header);
    match rng.u8(..8) {
        0 => bytes.truncate(rng.usize(..bytes.len()) >> rng.u32(..8)),
        1 => drop(bytes.drain(at..rng.usize(at..header))),
        2 => rng.fill(&mut bytes[at..header.min(at + 32)]),
        3 => bytes[at] ^= 1 << rng.u32(..8),
        _ => {
            // GGUF's numbers follow its names.
            let is_name_end = |pair: &[u8]| pair[0].is_ascii_lowercase() && pair[1] < 16;
            let at = at + bytes[at..].windows(2).position(is_name_end).map_or(0, |end| end + 5);
            let edge = pick(rng, &EDGES).to_le_bytes().into_iter().take(4 << rng.u32(..2));
            bytes.iter_mut().skip(at).zip(edge).for_each(|(byte, new)| *byte = new);
        }
    }
}

/// Removes or replaces one value, at any depth.
fn damage_value(value: &mut Value, rng: &mut Rng) {
    match value {
        Value::Object(fields) if !fields.is_empty() => {
            let key = fields.keys().nth(rng.usize(..fields.len())).unwrap().clone();
            match rng.u8(..12) {
                0 => drop(fields.remove(&key)),
                _ => damage_value(&mut fields[&key], rng),
            }
        }
        Value::Array(items) if !items.is_empty() && rng.u8(..5) > 0 => {
            let at = rng.usize(..items.len());
            damage_value(&mut items[at], rng);
        }
        _ if rng.u8(..4) > 0 => *value = pick(rng, &EDGES).into(),
        _ => {
            *value =
                pick(rng, &[json!(null), json!(-1), json!(1e300), json!(""), json!([]), json!({})])
        }
    }
}

fn damage_json(text: &[u8], rng: &mut Rng) -> Vec<u8> {
    let mut value = serde_json::from_slice(text).unwrap();
    damage_value(&mut value, rng);
    value.to_string().into()
}

fn damage(path: &Path, rng: &mut Rng) {
    let mut bytes = fs::read(path).unwrap();
    match path.extension().unwrap().to_str().unwrap() {
        "json" if rng.u8(..8) > 0 => bytes = damage_json(&bytes, rng),
        "safetensors" if rng.bool() => {
            let (length, rest) = bytes.split_first_chunk().unwrap();
            let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
            let header = damage_json(header, rng);
            bytes = [&(header.len() as u64).to_le_bytes(), &header[..], data].concat();
        }
        _ => damage_bytes(&mut bytes, rng),
    }
    fs::write(path, bytes).unwrap();
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux's `ulimit`")]
fn no_damaged_checkpoint_panics_hangs_or_outgrows_its_cap() {
    let all = Fixture::all();
    let ggufs: Vec<PathBuf> = all.iter().filter_map(Fixture::gguf).collect();
    let outcomes = tally(1000, 3, |seed, rng| {
        let mut copy = || (0..).find_map(|_| rng.choice(&all)?.safetensors()).unwrap();
        let (folder, file) = match seed % 10 {
            0..3 => (copy(), "config.json"),
            3..5 => (copy(), "model.safetensors"),
            5 => (copy(), INDEX),
            6 => (talker("llama"), "tokenizer.json"),
            _ => (scratch(), "model.gguf"),
        };
        let path = folder.path().join(file);
        match file {
            INDEX => shard(folder.path(), 3),
            "model.gguf" => drop(fs::copy(pick(rng, &ggufs), &path).unwrap()),
            _ => {}
        }
        damage(&path, rng);

        let prompt = if file == "tokenizer.json" { "-p Hello" } else { "--tokens 1,2" };
        let run = forebay("run", folder.path(), prompt);
        let mut shell = Command::new("sh");
        shell.args(["-c", CAPPED, "sh"]).arg(run.get_program()).args(run.get_args());
        let output = finish(shell.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap());
        if output.status.success() {
            return format!("{file}: ran");
        }
        let message = assert_refused(&output, output.status.code().unwrap_or(0).clamp(1, 3), &[]);
        let is_fault = |words| message.contains(words);
        assert!(!["board native", "bug", "ulimit -d"].into_iter().any(is_fault), "{message}");
        format!("{file}: refused")
    });
    assert!(outcomes.iter().filter(|(it, _)| it.ends_with("refused")).count() == 5, "{outcomes:?}");
}

//! An entry of the prefix cache on disk, through its header, its pages, and a step that reads them.

use std::ffi::OsString;
use std::fs;
use std::ops::Range;
use std::path::Path;
use std::sync::LazyLock;

use forebay::{Model, Sampling};
use ring::digest::{Context, SHA256, SHA256_OUTPUT_LEN};

use crate::{accepted, fixture, small_budget};

const KEY: Range<usize> = 16..48;
/// The header, and a page of each layer. A checksum follows each.
const SECTIONS: [usize; 3] = [180, 4096, 4096];
const PROMPT: [u32; 8] = [3, 4, 5, 6, 7, 8, 9, 10];

static MODEL: LazyLock<Model> =
    LazyLock::new(|| Model::open(fixture("models/llama/model.safetensors")).unwrap());

/// The name and the key of the prompt's only entry.
static ENTRY: LazyLock<(OsString, Vec<u8>)> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    cached_tokens(folder.path()).unwrap();
    let mut paths = fs::read_dir(&folder).unwrap().map(|file| file.unwrap().path());
    let path = paths.find(|path| path.extension().is_some_and(|it| it == "prefix")).unwrap();
    (path.file_name().unwrap().to_owned(), fs::read(&path).unwrap()[KEY].to_vec())
});

fn cached_tokens(folder: &Path) -> Option<usize> {
    let mut session = MODEL.load(&small_budget().prefix_cache(folder).on_warning(|_| {})).unwrap();
    let mut generation = session.generate(&PROMPT, Sampling::default()).unwrap().stop_at(&[]);
    accepted(generation.next()?).map(|_| generation.cached_tokens())
}

/// Puts the input in that entry's place, with its key and the checksums that its sections have, and
/// generates a token from there.
pub fn prefix_cache(input: &[u8]) -> bool {
    let (name, key) = &*ENTRY;
    let mut entry = input.to_vec();
    entry.get_mut(KEY).into_iter().for_each(|stored| stored.copy_from_slice(key));
    let mut sum = Context::new(&SHA256);
    let mut start = 0;
    for bytes in SECTIONS {
        let end = start + bytes + SHA256_OUTPUT_LEN;
        let Some(section) = entry.get_mut(start..end) else { break };
        sum.update(&section[..bytes]);
        section[bytes..].copy_from_slice(sum.clone().finish().as_ref());
        start = end;
    }
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(name), entry).unwrap();
    cached_tokens(folder.path()).is_some_and(|tokens| tokens > 0)
}

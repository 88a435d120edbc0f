//! Names the entries, by a hash chain over the blocks of a prompt: a key covers the model, and every
//! token from the prompt's start.

use std::fmt;

use forebay_driver::engine::StatePart;
use forebay_shared::weight::KV_BLOCK_POSITIONS as BLOCK;
use ring::digest::{Context, SHA256};

/// A SHA-256.
pub(crate) type Digest = [u8; 32];

const EXTENSION: &str = ".prefix";

/// Each hash starts with one of these, which are stored.
const LINK: u8 = 0;
const FULL_ATTENTION: u8 = 1;
const SLIDING_WINDOW: u8 = 2;
const RECURRENT: u8 = 3;

/// Displays as its file's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key(pub Digest);

impl Key {
    /// `None` unless `name` is exactly one that a key has.
    pub fn from_file_name(name: &str) -> Option<Self> {
        let mut key = Self([0; 32]);
        for (index, byte) in key.0.iter_mut().enumerate() {
            *byte = u8::from_str_radix(name.get(2 * index..2 * index + 2)?, 16).ok()?;
        }
        (key.to_string() == name).then_some(key)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))?;
        f.write_str(EXTENSION)
    }
}

/// For each block of one prompt, the hash of the model's identity and of all the blocks before it.
#[derive(Debug)]
pub(super) struct Chain(Vec<Digest>);

impl Chain {
    pub fn new(identity: &Digest, prompt: &[u32]) -> Self {
        let mut links = Vec::with_capacity(prompt.len() / BLOCK + 1);
        links.push(*identity);
        for (block, tokens) in prompt.chunks_exact(BLOCK).enumerate() {
            links.push(hash(LINK, &links[block], tokens));
        }
        Self(links)
    }

    /// `prefix` is a start of the chain's prompt, and not empty.
    pub fn key(&self, part: StatePart, prefix: &[u32]) -> Key {
        let tag = match part {
            StatePart::FullAttention { .. } => FULL_ATTENTION,
            StatePart::SlidingWindow { .. } => SLIDING_WINDOW,
            StatePart::Recurrent => RECURRENT,
        };
        let block = (prefix.len() - 1) / BLOCK;
        Key(hash(tag, &self.0[block], &prefix[block * BLOCK..]))
    }
}

fn hash(tag: u8, link: &Digest, tokens: &[u32]) -> Digest {
    let mut hash = Context::new(&SHA256);
    hash.update(&[tag]);
    hash.update(link);
    hash.update(bytemuck::cast_slice(tokens));
    finish(hash)
}

pub(crate) fn finish(hash: Context) -> Digest {
    hash.finish().as_ref().try_into().expect("the hash is SHA-256")
}

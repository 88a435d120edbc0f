//! Writes a Llama of random weights as a GGUF file with no tokenizer, which Forebay and
//! `llama-bench` both run. It needs no network and no Python.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::Result;
use clap::ValueEnum;

const ALIGNMENT: u64 = 32;
const HEAD_DIM: u64 = 64;

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Shape {
    /// SmolLM2-1.7B's
    #[value(name = "1.7b")]
    Full,
    /// Four layers of hidden size 512, for a slow or a software device
    Small,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Weights {
    #[value(name = "q8_0")]
    Q8,
    #[value(name = "q4_0")]
    Q4,
    Bf16,
}

/// Multiples of 64, but for the layers.
pub struct Sizes {
    pub layers: u64,
    pub hidden: u64,
    pub feed_forward: u64,
    pub vocabulary: u64,
}

impl Shape {
    fn sizes(self) -> Sizes {
        match self {
            Self::Full => {
                Sizes { layers: 24, hidden: 2048, feed_forward: 8192, vocabulary: 49_152 }
            }
            Self::Small => Sizes { layers: 4, hidden: 512, feed_forward: 2048, vocabulary: 4096 },
        }
    }
}

impl Weights {
    /// GGML's number of the type, and the bytes of 32 weights.
    fn code_and_block_bytes(self) -> (u32, u64) {
        match self {
            Self::Q8 => (8, 34),
            Self::Q4 => (2, 18),
            Self::Bf16 => (30, 64),
        }
    }

    /// Fills 32 weights, each less than 1/16 in size.
    fn fill(self, block: &mut [u8], noise: &mut u64) {
        for bytes in block.chunks_mut(8) {
            *noise ^= *noise << 13;
            *noise ^= *noise >> 7;
            *noise ^= *noise << 17;
            bytes.copy_from_slice(&noise.to_le_bytes()[..bytes.len()]);
        }
        match self {
            // Scales of 2^-12 and 2^-8, in F16.
            Self::Q8 => block[..2].copy_from_slice(&0x0c00_u16.to_le_bytes()),
            Self::Q4 => block[..2].copy_from_slice(&0x1c00_u16.to_le_bytes()),
            Self::Bf16 => block.chunks_mut(2).for_each(|value| value[1] = value[1] & 0x80 | 0x3c),
        }
    }
}

/// Each tensor's name, and its sizes with the columns first. A norm weight has one size.
fn tensors(sizes: &Sizes) -> Vec<(String, Vec<u64>)> {
    let &Sizes { layers, hidden, feed_forward, vocabulary } = sizes;
    let mut all = vec![
        ("token_embd".to_owned(), vec![hidden, vocabulary]),
        ("output_norm".to_owned(), vec![hidden]),
    ];
    for layer in 0..layers {
        let mut add = |names: &[&str], shape: &[u64]| {
            all.extend(names.iter().map(|name| (format!("blk.{layer}.{name}"), shape.to_vec())));
        };
        add(&["attn_norm", "ffn_norm"], &[hidden]);
        add(&["attn_q", "attn_k", "attn_v", "attn_output"], &[hidden, hidden]);
        add(&["ffn_gate", "ffn_up"], &[hidden, feed_forward]);
        add(&["ffn_down"], &[feed_forward, hidden]);
    }
    all
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// A key, GGUF's number of its value's type, and the value.
pub type Entry = (&'static str, u32, Vec<u8>);

pub fn count(key: &'static str, value: u64) -> Entry {
    (key, 4, (value as u32).to_le_bytes().to_vec())
}

pub fn float(key: &'static str, value: f32) -> Entry {
    (key, 6, value.to_le_bytes().to_vec())
}

pub fn text(key: &'static str, value: &str) -> Entry {
    (key, 8, string(value))
}

fn metadata(sizes: &Sizes) -> Vec<Entry> {
    vec![
        text("general.architecture", "llama"),
        text("tokenizer.ggml.model", "none"),
        float("llama.attention.layer_norm_rms_epsilon", 1e-5),
        count("llama.context_length", 8192),
        count("llama.embedding_length", sizes.hidden),
        count("llama.feed_forward_length", sizes.feed_forward),
        count("llama.block_count", sizes.layers),
        count("llama.attention.head_count", sizes.hidden / HEAD_DIM),
        count("llama.attention.head_count_kv", sizes.hidden / HEAD_DIM),
        count("llama.vocab_size", sizes.vocabulary),
    ]
}

pub fn write(path: &Path, shape: Shape, weights: Weights) -> Result<()> {
    write_sized(path, &shape.sizes(), weights)
}

/// All that precedes the weights, and their bytes. `stored` gives GGML's number of a tensor's type,
/// and its bytes.
pub fn header(
    metadata: Vec<Entry>,
    tensors: &[(String, Vec<u64>)],
    stored: impl Fn(&str, &[u64]) -> (u32, u64),
) -> (Vec<u8>, u64) {
    let mut header = [&b"GGUF"[..], &3_u32.to_le_bytes()].concat();
    header.extend((tensors.len() as u64).to_le_bytes());
    header.extend((metadata.len() as u64).to_le_bytes());
    for (key, ty, value) in metadata {
        header.extend([string(key), ty.to_le_bytes().to_vec(), value].concat());
    }
    // Every size here makes a tensor a multiple of the alignment, so none needs padding.
    let mut offset = 0_u64;
    for (name, shape) in tensors {
        header.extend(string(&format!("{name}.weight")));
        header.extend((shape.len() as u32).to_le_bytes());
        header.extend(shape.iter().flat_map(|size| size.to_le_bytes()));
        let (code, bytes) = stored(name, shape);
        header.extend(code.to_le_bytes());
        header.extend(offset.to_le_bytes());
        offset += bytes;
    }
    header.resize(header.len().next_multiple_of(ALIGNMENT as usize), 0);
    (header, offset)
}

pub fn write_sized(path: &Path, sizes: &Sizes, weights: Weights) -> Result<()> {
    let tensors = tensors(sizes);
    let (code, block_bytes) = weights.code_and_block_bytes();
    let (header, _) = header(metadata(sizes), &tensors, |_, shape| match shape {
        [columns, rows] => (code, rows * columns / 32 * block_bytes),
        _ => (0, 4 * shape[0]),
    });

    let draft = path.with_extension("draft");
    let mut out = BufWriter::new(File::create(&draft)?);
    out.write_all(&header)?;
    // Matrices repeat one run of noise. A prime number of blocks keeps their rows apart.
    let mut pool = vec![0; 65_521 * block_bytes as usize];
    let mut noise = 1;
    pool.chunks_mut(block_bytes as usize).for_each(|block| weights.fill(block, &mut noise));
    for (_, shape) in &tensors {
        let [columns, rows] = shape[..] else {
            out.write_all(&1_f32.to_le_bytes().repeat(shape[0] as usize))?;
            continue;
        };
        let bytes = (rows * columns / 32 * block_bytes) as usize;
        for start in (0..bytes).step_by(pool.len()) {
            out.write_all(&pool[..pool.len().min(bytes - start)])?;
        }
    }
    out.flush()?;
    Ok(fs::rename(draft, path)?)
}

//! The constants of an n-gram table's hash: a multiplier for each token, and each head's rows.
//!
//! GGUF has them as keys, and safetensors as tensors. Where those are missing, or all zeros as in a
//! checkpoint of which only the headers have been downloaded, they follow from the config.

use std::slice;

use forebay_planner::graph::{NgramHash, NgramHead};
use serde_json::Value;

use crate::config::{self, Config, Key};
use crate::error::ModelError;
use crate::tensors::Tensors;

const HEADS_PER_ORDER: Key = Key("heads_per_ngram", "ple.heads_per_ngram");
const BOUNDARY: Key = Key("eos_token_id", "ple.eos_token_id");
const MAX_HEADS_PER_ORDER: u32 = 32;

#[derive(Clone)]
pub(super) struct HashSettings {
    /// The tokens of the longest n-gram.
    pub order: u32,
    /// For each order from 2 up.
    heads_per_order: u32,
    boundary: u32,
    source: Source,
}

#[derive(Clone)]
enum Source {
    Keys(Constants),
    Tensors(Derivation),
}

#[derive(Clone)]
struct Constants {
    multipliers: Vec<u64>,
    sizes: Vec<u64>,
    offsets: Vec<u64>,
}

#[derive(Clone, Copy)]
struct Derivation {
    seed: u32,
    vocabulary: u32,
    /// The heads of all tables have the consecutive primes from here on as their sizes.
    min_rows: u32,
}

impl HashSettings {
    pub fn read(config: &Config, order: u32, vocabulary: Option<u32>) -> Result<Self, ModelError> {
        let heads_per_order = config.required_count(HEADS_PER_ORDER, MAX_HEADS_PER_ORDER)?;
        let heads = (order - 1) * heads_per_order;
        let boundary = config.read(BOUNDARY, "a token id", |value| {
            config::whole(value.as_array().map_or(slice::from_ref(value), Vec::as_slice).first()?)
        })?;
        let boundary = boundary.ok_or_else(|| config.bad(BOUNDARY, "a token id"))?;
        let source = if config.is_gguf() {
            Source::Keys(Constants {
                multipliers: read_list(config, "ple.layer_multipliers", order, 0)?,
                sizes: read_list(config, "ple.head_vocab_sizes", heads, 1)?,
                offsets: read_list(config, "ple.head_offsets", heads, 0)?,
            })
        } else {
            Source::Tensors(Derivation {
                seed: config.whole(Key::json("seed"))?.unwrap_or(0),
                vocabulary: vocabulary.unwrap_or(248_320),
                min_rows: config.required_count(Key::json("ngram_vocab_size_base"), u32::MAX)?,
            })
        };
        Ok(Self { order, heads_per_order, boundary, source })
    }

    pub fn heads(&self) -> u32 {
        (self.order - 1) * self.heads_per_order
    }

    /// The hash of the model's table number `index`, whose tensors are those of `module`.
    pub fn function(
        &self,
        tensors: &mut Tensors,
        module: &str,
        index: usize,
    ) -> Result<NgramHash, ModelError> {
        let Constants { multipliers, sizes, offsets } = match &self.source {
            Source::Keys(constants) => constants.clone(),
            Source::Tensors(derivation) => {
                let heads = self.heads();
                let mut stored =
                    |name, count, min| tensors.integers(&format!("{module}.{name}"), count, min);
                let multipliers = stored("layer_multipliers", self.order, 0)?
                    .unwrap_or_else(|| derivation.multipliers(index, self.order));
                let sizes = stored("ngram_heads_vocab_sizes", heads, 1)?
                    .unwrap_or_else(|| derivation.sizes(index, heads as usize));
                let offsets =
                    stored("ngram_heads_offsets", heads, 0)?.unwrap_or_else(|| end_to_end(&sizes));
                Constants { multipliers, sizes, offsets }
            }
        };
        let heads = sizes.into_iter().zip(offsets).enumerate().map(|(head, (rows, first_row))| {
            NgramHead { order: 2 + head / self.heads_per_order as usize, first_row, rows }
        });
        Ok(NgramHash { multipliers, boundary: self.boundary, heads: heads.collect() })
    }
}

impl Derivation {
    /// Odd, and small enough that a product with a token stays within 63 bits.
    fn multipliers(self, table: usize, count: u32) -> Vec<u64> {
        const GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;
        let half_bound = i64::MAX as u64 / u64::from(self.vocabulary) / 2;
        let seed = u64::from(self.seed) + 10_007 * table as u64;
        // SplitMix64, from its second output on.
        let outputs = (2..2 + u64::from(count)).map(|step| {
            let state = seed.wrapping_add(GAMMA.wrapping_mul(step));
            let mixed = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
            mixed ^ mixed >> 31
        });
        outputs.map(|output| 2 * (output % half_bound) + 1).collect()
    }

    fn sizes(self, table: usize, heads: usize) -> Vec<u64> {
        let is_prime = |number: &u64| (2..=number.isqrt()).all(|it| !number.is_multiple_of(it));
        let primes = (u64::from(self.min_rows.max(2))..).filter(is_prime);
        primes.skip(table * heads).take(heads).collect()
    }
}

/// Where heads of these sizes start if they follow each other.
fn end_to_end(sizes: &[u64]) -> Vec<u64> {
    let starts = sizes.iter().scan(0_u64, |next, &size| {
        Some(std::mem::replace(next, next.saturating_add(size).min(i64::MAX as u64)))
    });
    starts.collect()
}

fn read_list(
    config: &Config,
    name: &'static str,
    length: u32,
    min: u64,
) -> Result<Vec<u64>, ModelError> {
    let key = Key::gguf(name);
    let items = format!("whole numbers from {min} up");
    let item = |value: &Value| value.as_u64().filter(|&it| it >= min);
    let list = config.list(key, length as usize, &items, item)?;
    list.ok_or_else(|| config.bad(key, &format!("a list of {length} {items}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The values that the published checkpoint stores, which transformers also derives.
    #[test]
    fn the_published_constants_follow_from_the_config() {
        let derivation = Derivation { seed: 1234, vocabulary: 248_320, min_rows: 20_000_000 };
        let multipliers = [23_703_573_157_769, 20_109_073_645_365, 8_052_911_324_071];
        assert_eq!(derivation.multipliers(0, 3), multipliers);
        let sizes = derivation.sizes(0, 16);
        assert_eq!([sizes[0], sizes[15]], [20_000_003, 20_000_171]);
        assert_eq!(end_to_end(&sizes)[15] + sizes[15], 320_001_446);
    }
}

//! Qwen Sparse Attention (QSA): gated GQA over the groups of positions that an indexer picks, and
//! over the group that is not yet complete.
//!
//! A group's index key is the mean of its positions' keys, normalised, and rotated as its first.

use forebay_planner::graph::{Entries, Input, SparseSource, SparseSpec, View};
use forebay_shared::weight::KV_BLOCK_POSITIONS;

use crate::block::{Output, Sublayer};
use crate::blocks::Attention;
use crate::config::{self, Config, Key, MAX_HEADS, MAX_SIZE};
use crate::context::Context;
use crate::error::ModelError;
use crate::families::qwen3_next::Hybrid;
use crate::projection::Linear;

const HEADS: Key = Key("indexer_n_heads", "attention.indexer.head_count");
const HEAD_DIM: Key = Key("indexer_head_dim", "attention.indexer.key_length");
const BUDGET: Key = Key("indexer_budget", "attention.indexer.top_k");
const RATIO: Key = Key("indexer_compress_ratio", "attention.compress_ratios");

/// The indexer's modules in GGUF: the projections of queries and keys, then their norms.
const GGUF_MODULES: [&str; 4] =
    ["indexer.q_proj", "indexer.k_proj", "indexer.q_norm", "indexer.k_norm"];

#[derive(Clone)]
pub(super) struct IndexedAttention {
    attention: Attention,
    /// Of the indexer's queries, which share one key.
    heads: u32,
    head_dim: u32,
    /// The positions that a query sees in complete groups.
    budget: u32,
    /// The positions in a group. `None` for a GGUF file that does not say, whose attention is dense.
    ratio: Option<u32>,
}

impl IndexedAttention {
    pub fn read(config: &Config, hybrid: &Hybrid) -> Result<Self, ModelError> {
        config.refuse_unless(Key::json("indexer_kv_heads"), 1)?;
        let heads = config.required_count(HEADS, MAX_HEADS)?;
        let head_dim = config.required_count(HEAD_DIM, MAX_HEADS)?;
        let rotated = 2 * hybrid.params.rope.frequencies.len() as u32;
        if head_dim < rotated {
            return Err(config.bad(HEAD_DIM, &format!("at least the {rotated} that RoPE rotates")));
        }
        let budget = config.required_count(BUDGET, MAX_SIZE)?;
        let ratio = read_ratio(config, &hybrid.is_recurrent)?;
        if ratio.is_some_and(|ratio| !KV_BLOCK_POSITIONS.is_multiple_of(ratio as usize)) {
            return Err(config.unsupported(RATIO, "groups must divide a KV block of 32 positions"));
        }
        if let Some(ratio) = ratio.filter(|&ratio| !budget.is_multiple_of(ratio)) {
            return Err(config.bad(BUDGET, &format!("a multiple of the {ratio} in a group")));
        }
        Ok(Self { attention: hybrid.attention(), heads, head_dim, budget, ratio })
    }

    /// Dense attention is the model's own for as long as the indexer would pick every group.
    pub fn max_positions(&self) -> u32 {
        if self.ratio.is_some() { u32::MAX } else { self.budget }
    }

    /// The groups of `ratio` positions that each row attends to.
    fn choose(&self, cx: &mut Context, input: &mut Input, ratio: u32) -> Result<View, ModelError> {
        let query = Linear::new("index_query", cx.hidden_size, self.heads * self.head_dim);
        let key = Linear::new("index_key", cx.hidden_size, self.head_dim);
        let [query_name, key_name, query_norm, key_norm] = GGUF_MODULES;
        let [query, key] = if cx.tensors.is_gguf() {
            [query.declare(cx, query_name)?, key.declare(cx, key_name)?]
        } else {
            Linear::declare_fused(cx, "self_attn.indexer.index_qk_proj", [query, key])?
        };
        let query = query.apply(&mut cx.graph, input);
        let key = key.apply(&mut cx.graph, input);
        let key = cx.graph.compress(key, None, ratio, false);

        let query_norm = cx.by_format("self_attn.indexer.q_layernorm", query_norm);
        let key_norm = cx.by_format("self_attn.indexer.k_layernorm", key_norm);
        for (heads, norm) in [(query, query_norm), (key, key_norm)] {
            let norm = cx.norm(self.attention.norm, norm, self.head_dim)?;
            cx.graph.normalize(heads, norm);
        }
        if let Some(rope) = &self.attention.rope {
            let table = cx.rope_table(rope)?;
            cx.graph.rope(query, table, self.head_dim, false);
            let table = cx.group_rope_table(rope, ratio);
            cx.graph.rope(key, table, self.head_dim, false);
        }
        Ok(cx.graph.index_top_k(query, None, key, self.budget / ratio, ratio))
    }
}

impl Sublayer for IndexedAttention {
    fn mixes_positions(&self) -> bool {
        true
    }

    fn build(&self, cx: &mut Context, input: &mut Input) -> Result<Output, ModelError> {
        let Some(group) = self.ratio else {
            GGUF_MODULES.iter().for_each(|module| cx.tensors.skip(&cx.weight_name(module)));
            return self.attention.build(cx, input);
        };
        let entries = Entries::Chosen { indices: self.choose(cx, input, group)?, group };
        self.attention.build_around(cx, input, |graph, [query, key, value], dense| {
            let source = SparseSource { key, value: Some(value), ratio: 1, entries };
            let spec = SparseSpec {
                key_dim: dense.head_dim,
                value_dim: dense.head_dim,
                scale: dense.scale,
                sinks: dense.sinks,
            };
            graph.sparse_attention(query, &[source], spec)
        })
    }
}

/// GGUF has a ratio for each layer. With a transformers that knows the family, the converter writes
/// 0 for all but the MTP layer, and llama.cpp then leaves the indexer out.
fn read_ratio(config: &Config, is_recurrent: &[bool]) -> Result<Option<u32>, ModelError> {
    if !config.is_gguf() {
        return config.required_count(RATIO, MAX_HEADS).map(Some);
    }
    let stated = config.read(RATIO, "one ratio for all layers with attention", |value| {
        let Some(ratios) = value.as_array() else { return config::whole(value) };
        let layers = ratios.get(..is_recurrent.len())?.iter().zip(is_recurrent);
        let mut ratios = layers.filter(|(_, is_recurrent)| !**is_recurrent).map(|(it, _)| it);
        let Some(first) = ratios.next() else { return Some(1) };
        config::whole(first).filter(|_| ratios.all(|ratio| ratio == first))
    })?;
    Ok(stated.filter(|&ratio| ratio > 0))
}

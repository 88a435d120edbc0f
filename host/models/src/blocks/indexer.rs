//! The lightning indexer of DeepSeek Sparse Attention (DSA), which picks the positions that MLA
//! attends to.
//!
//! The makers' kernels rotate its queries and keys by a Hadamard matrix and round them to FP8. Like
//! transformers this does neither: the rotation changes no dot product.

use forebay_planner::graph::{Input, View};

use crate::context::{Context, NormSpec};
use crate::error::ModelError;
use crate::projection::Linear;

/// Whatever epsilon the config gives the other norms.
const KEY_NORM: NormSpec = NormSpec { is_layer_norm: true, ..NormSpec::rms(1e-6) };

/// Each module's name in safetensors and in GGUF.
const QUERY: [&str; 2] = ["self_attn.indexer.wq_b", "indexer.attn_q_b"];
const KEY: [&str; 2] = ["self_attn.indexer.wk", "indexer.attn_k"];
const NORM: [&str; 2] = ["self_attn.indexer.k_norm", "indexer.k_norm"];
const HEAD_WEIGHTS: [&str; 2] = ["self_attn.indexer.weights_proj", "indexer.proj"];

#[derive(Clone, Copy)]
pub(crate) struct Indexer {
    /// That of MLA, whose low-rank queries it also projects.
    pub q_lora_rank: u32,
    pub heads: u32,
    /// RoPE turns the first of these values.
    pub head_dim: u32,
    pub top_k: u32,
    /// Whether RoPE pairs neighbouring values, and not halves.
    pub interleaved_rope: bool,
    /// Whether the layer takes the choice of the last layer that made one.
    pub is_shared: bool,
}

impl Indexer {
    /// Each row's positions. `query_input` is what MLA projects its queries from.
    pub fn build(
        &self,
        cx: &mut Context,
        input: &mut Input,
        query_input: &mut Input,
        rope_table: Option<View>,
    ) -> Result<View, ModelError> {
        let [query_name, key_name, norm, head_weights] = [QUERY, KEY, NORM, HEAD_WEIGHTS]
            .map(|[in_safetensors, in_gguf]| cx.by_format(in_safetensors, in_gguf));
        if let Some(shared) = cx.last_top_k.filter(|_| self.is_shared) {
            // Files for engines that cannot share hold a copy in each such layer.
            for module in [query_name, key_name, norm, head_weights] {
                for ending in [".weight", ".bias", ".weight_scale_inv", ".weight_scale"] {
                    cx.tensors.skip(&(cx.full_name(module) + ending));
                }
            }
            return Ok(shared);
        }

        let Self { q_lora_rank, heads, head_dim, top_k, .. } = *self;
        let query = Linear::new("index_query", q_lora_rank, heads * head_dim);
        let query = query.project(cx, query_name, query_input)?;
        let key = Linear::new("index_key", cx.hidden_size, head_dim);
        let key = key.project(cx, key_name, input)?;
        let norm = cx.norm(KEY_NORM, norm, head_dim)?;
        cx.graph.normalize(key, norm);
        if let Some(table) = rope_table {
            for values in [query, key] {
                cx.graph.rope(values, table, head_dim, self.interleaved_rope);
            }
        }
        let weights = Linear::new("index_weights", cx.hidden_size, heads);
        let weights = weights.project(cx, head_weights, input)?;
        // The model also scales the scores, by constants that change no ranking.
        let chosen = cx.graph.index_top_k(query, Some(weights), key, top_k, 1);
        cx.last_top_k = Some(chosen);
        Ok(chosen)
    }
}

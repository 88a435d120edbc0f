//! DeepSeek-V4's attention. All heads share one vector for each position, which is both key and value.
//!
//! One softmax spans a sink, a sliding window and, in most layers, a compressed KV cache: all of its
//! entries in heavily compressed attention (HCA), and an indexer's top-k in compressed sparse
//! attention (CSA).

use std::rc::Rc;

use forebay_planner::graph::{Entries, Input, SparseSource, SparseSpec, View};

use super::compressor::Compressor;
use crate::block::{Output, Sublayer};
use crate::context::{Context, NormSpec};
use crate::error::ModelError;
use crate::projection::Linear;
use crate::rope::Rope;

#[derive(Clone)]
pub(super) struct CompressedAttention {
    pub heads: u32,
    pub head_dim: u32,
    pub q_lora_rank: u32,
    /// The groups of heads, each of which has a down projection of its own for the output.
    pub groups: u32,
    /// What each of those gives.
    pub o_lora_rank: u32,
    pub sliding_window: u32,
    pub norm: NormSpec,
    pub rotation: Rotation,
    /// `None` for a layer with only the window.
    pub compressor: Option<Rc<Compressor>>,
    pub indexer: Option<Indexer>,
}

/// The RoPE of the last values of each head.
#[derive(Clone)]
pub(super) struct Rotation {
    pub forward: Rc<Rope>,
    /// Values are rotated too, since they are the keys. This makes the output relative to its query.
    back: Rc<Rope>,
}

impl Rotation {
    pub fn new(rope: Rope) -> Self {
        let forward = Rope { divisors: None, ..rope };
        let frequencies = forward.frequencies.iter().map(|frequency| -frequency).collect();
        Self { back: Rc::new(Rope { frequencies, ..forward }), forward: Rc::new(forward) }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Indexer {
    pub heads: u32,
    pub head_dim: u32,
    /// The entries that a query attends to.
    pub top_k: u32,
}

impl Sublayer for CompressedAttention {
    fn mixes_positions(&self) -> bool {
        true
    }

    fn build(&self, cx: &mut Context, input: &mut Input) -> Result<Output, ModelError> {
        let Self { heads, head_dim, q_lora_rank, .. } = *self;
        let table = cx.rope_table(&self.rotation.forward)?;

        let down = Linear::new("low_query", cx.hidden_size, q_lora_rank);
        let low_query = project(cx, down, ["attn.wq_a", "attn_q_a"], input)?;
        let norm = cx.norm(self.norm, cx.by_format("attn.q_norm", "attn_q_a_norm"), q_lora_rank)?;
        let mut low_query = Input::normalized(low_query, norm);
        let up = Linear::new("query", q_lora_rank, heads * head_dim);
        let query = project(cx, up, ["attn.wq_b", "attn_q_b"], &mut low_query)?;
        cx.graph.normalize_unweighted(query, head_dim, self.norm.epsilon);
        cx.graph.rope_tail(query, table, head_dim);

        let shared = Linear::new("key", cx.hidden_size, head_dim);
        let key = project(cx, shared, ["attn.wkv", "attn_kv"], input)?;
        let name = cx.first_present(&["attn.kv_norm", "attn.norm"], ".weight");
        let norm = cx.norm(self.norm, cx.by_format(name, "attn_kv_a_norm"), head_dim)?;
        cx.graph.normalize(key, norm);
        cx.graph.rope_tail(key, table, head_dim);

        let entries = Entries::Window(self.sliding_window);
        let mut sources = vec![SparseSource { key, value: None, ratio: 1, entries }];
        if let Some(compressor) = &self.compressor {
            let stem = cx.by_format("attn.compressor.", "attn_compressor_");
            let key = compressor.entries(cx, input, stem, head_dim)?;
            let entries = match self.indexer {
                Some(indexer) => indexer.choose(cx, input, &mut low_query, table, compressor)?,
                None => Entries::All,
            };
            sources.push(SparseSource { key, value: None, ratio: compressor.ratio, entries });
        }

        let sinks = cx.full_name(cx.by_format("attn.attn_sink", "attn_sinks.weight"));
        let spec = SparseSpec {
            key_dim: head_dim,
            value_dim: head_dim,
            scale: (head_dim as f32).sqrt().recip(),
            sinks: Some(cx.vector(&sinks, &[heads])?),
        };
        let attended = cx.graph.sparse_attention(query, &sources, spec);
        let back = cx.rope_table(&self.rotation.back)?;
        cx.graph.rope_tail(attended, back, head_dim);
        self.project_output(cx, attended)
    }
}

impl CompressedAttention {
    fn project_output(&self, cx: &mut Context, attended: View) -> Result<Output, ModelError> {
        let Self { groups, o_lora_rank: rank, .. } = *self;
        let name = cx.weight_name(cx.by_format("attn.wo_a", "attn_output_a"));
        let all = cx.tensors.matrix(&name, groups * rank, attended.width / groups)?;
        let of_group = |group: u32| {
            let part = cx.tensors.parts(&all, &group.to_string(), [group * rank], rank);
            part.map(|part| cx.graph.weight(part))
        };
        let down: Vec<_> = (0..groups).map(of_group).collect::<Result<_, _>>()?;
        let low_rank = cx.graph.linear_groups("low_output", attended, &down);
        let up = Linear::new("attention_out", groups * rank, cx.hidden_size);
        Ok(Output::projected(low_rank, up.declare(cx, cx.by_format("attn.wo_b", "attn_output_b"))?))
    }
}

impl Indexer {
    /// Its keys come from a compressor of its own, over the same groups.
    fn choose(
        self,
        cx: &mut Context,
        input: &mut Input,
        low_query: &mut Input,
        rope_table: View,
        compressor: &Compressor,
    ) -> Result<Entries, ModelError> {
        let Self { heads, head_dim, top_k } = self;
        let stem = cx.by_format("attn.indexer.compressor.", "indexer_compressor_");
        let key = compressor.entries(cx, input, stem, head_dim)?;
        let up = Linear::new("index_query", low_query.values().width, heads * head_dim);
        let query = project(cx, up, ["attn.indexer.wq_b", "indexer.attn_q_b"], low_query)?;
        cx.graph.rope_tail(query, rope_table, head_dim);
        let weights = Linear::new("index_weights", cx.hidden_size, heads);
        let weights = project(cx, weights, ["attn.indexer.weights_proj", "indexer.proj"], input)?;
        let indices = cx.graph.index_top_k(query, Some(weights), key, top_k, compressor.ratio);
        Ok(Entries::Chosen { indices, group: 1 })
    }
}

/// Declares a linear layer by its name in either format, and applies it.
fn project(
    cx: &mut Context,
    linear: Linear,
    [in_safetensors, in_gguf]: [&str; 2],
    input: &mut Input,
) -> Result<View, ModelError> {
    linear.project(cx, cx.by_format(in_safetensors, in_gguf), input)
}

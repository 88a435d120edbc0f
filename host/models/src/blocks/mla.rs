//! Multi-head latent attention (MLA), whose KV cache holds one low-rank latent for all heads.
//!
//! A head's keys and values are projections of that latent, and are never formed. In this absorbed
//! form the query goes through the keys' up projection instead, and the attended latent through the
//! values'. The field names are DeepSeek's.

use std::rc::Rc;

use forebay_planner::graph::{Entries, Input, SparseSource, SparseSpec, View, WeightId};

use super::Indexer;
use crate::block::{Output, Sublayer};
use crate::context::{Context, NormSpec};
use crate::error::ModelError;
use crate::projection::Linear;
use crate::rope::Rope;

/// The norm of both low-rank paths, whatever epsilon the config gives the others.
const NORM: NormSpec = NormSpec::rms(1e-6);

#[derive(Clone)]
pub(crate) struct Mla {
    pub heads: u32,
    /// `None` projects the queries directly.
    pub q_lora_rank: Option<u32>,
    pub kv_lora_rank: u32,
    /// The values of a query or key head that RoPE leaves alone.
    pub nope_dim: u32,
    /// The further values that it rotates. All heads share those of the key.
    pub rope_dim: u32,
    pub value_dim: u32,
    /// Multiplies the scores.
    pub scale: f32,
    /// `None` leaves even the `rope_dim` values unrotated (NoPE).
    pub rope: Option<Rc<Rope>>,
    /// Whether RoPE pairs neighbouring values, and not halves.
    pub interleaved_rope: bool,
    /// Of both down projections and the output projection.
    pub bias: bool,
    /// With one, a row attends only to the positions that it picks.
    pub indexer: Option<Indexer>,
}

/// The up projections from the latent, each a stack with a matrix for each head.
struct UpProjections {
    keys: WeightId,
    /// Whether `keys` is stored `[K, N]`, as a query sees it.
    keys_transposed: bool,
    values: WeightId,
}

impl Sublayer for Mla {
    fn mixes_positions(&self) -> bool {
        true
    }

    fn build(&self, cx: &mut Context, input: &mut Input) -> Result<Output, ModelError> {
        let Self { heads, kv_lora_rank: rank, nope_dim, rope_dim, .. } = *self;
        let rope_table = self.rope.as_ref().map(|rope| cx.rope_table(rope)).transpose()?;

        let mut low_rank = self.project_query_down(cx, input)?;
        let query = self.project_query(cx, low_rank.as_mut().unwrap_or(input))?;
        let index = |(indexer, mut low_rank): (Indexer, Input)| {
            indexer.build(cx, input, &mut low_rank, rope_table)
        };
        let chosen = self.indexer.zip(low_rank).map(index).transpose()?;
        let query = cx.graph.ungroup("query_parts", query, [nope_dim, rope_dim]);
        let query_nope = query.columns(0, heads * nope_dim);
        let query_rope = query.columns(heads * nope_dim, heads * rope_dim);

        let name = cx.by_format("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa");
        let down = Linear::new("latent", cx.hidden_size, rank + rope_dim).with_bias(self.bias);
        let latent = down.project(cx, name, input)?;
        let norm =
            cx.norm(NORM, cx.by_format("self_attn.kv_a_layernorm", "attn_kv_a_norm"), rank)?;
        cx.graph.normalize(latent.columns(0, rank), norm);
        if let Some(table) = rope_table {
            for values in [query_rope, latent.columns(rank, rope_dim)] {
                cx.graph.rope(values, table, rope_dim, self.interleaved_rope);
            }
        }

        let up = self.declare_up_projections(cx)?;
        let query = cx.graph.linear_heads("latent_query", query_nope, up.keys, up.keys_transposed);
        let attended = match chosen {
            None => cx.graph.latent_attention([query, query_rope], latent, self.scale),
            Some(indices) => {
                let query = cx.graph.concatenate("whole_query", [query, query_rope], heads);
                let entries = Entries::Chosen { indices, group: 1 };
                let source = SparseSource { key: latent, value: None, ratio: 1, entries };
                let scale = self.scale;
                let spec =
                    SparseSpec { key_dim: latent.width, value_dim: rank, scale, sinks: None };
                cx.graph.sparse_attention(query, &[source], spec)
            }
        };
        let values = cx.graph.linear_heads("values", attended, up.values, false);
        let out = Linear::new("attention_out", heads * self.value_dim, cx.hidden_size);
        let out = out.with_bias(self.bias).declare(cx, cx.names.attention_out)?;
        Ok(Output::projected(values, out))
    }
}

impl Mla {
    /// The low-rank input of the queries' projection, if they have one.
    fn project_query_down(
        &self,
        cx: &mut Context,
        input: &mut Input,
    ) -> Result<Option<Input>, ModelError> {
        let Some(rank) = self.q_lora_rank else { return Ok(None) };
        let down = Linear::new("low_query", cx.hidden_size, rank).with_bias(self.bias);
        let down = down.declare(cx, cx.by_format("self_attn.q_a_proj", "attn_q_a"))?;
        let norm = cx.norm(NORM, cx.by_format("self_attn.q_a_layernorm", "attn_q_a_norm"), rank)?;
        Ok(Some(Input::normalized(down.apply(&mut cx.graph, input), norm)))
    }

    fn project_query(&self, cx: &mut Context, input: &mut Input) -> Result<View, ModelError> {
        let (inputs, name) = match self.q_lora_rank {
            Some(rank) => (rank, cx.by_format("self_attn.q_b_proj", "attn_q_b")),
            None => (cx.hidden_size, cx.names.query),
        };
        let query = Linear::new("query", inputs, self.heads * (self.nope_dim + self.rope_dim));
        query.project(cx, name, input)
    }

    fn declare_up_projections(&self, cx: &mut Context) -> Result<UpProjections, ModelError> {
        let Self { heads, kv_lora_rank: rank, nope_dim, value_dim, .. } = *self;
        // Newer GGUF files hold the two apart, the first already transposed.
        let [keys, values] = ["attn_k_b", "attn_v_b"].map(|name| cx.weight_name(name));
        if cx.tensors.gguf_has(&keys) {
            let keys = cx.tensors.stack(&keys, heads, rank, nope_dim)?;
            let values = cx.tensors.stack(&values, heads, value_dim, rank)?;
            // Some files keep the whole beside its parts.
            cx.tensors.skip(&cx.weight_name("attn_kv_b"));
            return Ok(UpProjections {
                keys: cx.graph.weight(keys),
                keys_transposed: false,
                values: cx.graph.weight(values),
            });
        }
        let name = cx.weight_name(cx.by_format("self_attn.kv_b_proj", "attn_kv_b"));
        let both = cx.tensors.matrix(&name, heads * (nope_dim + value_dim), rank)?;
        let mut stack = |label, first: u32, rows| {
            let firsts = (0..heads).map(|head| head * (nope_dim + value_dim) + first);
            cx.tensors.heads(&both, label, firsts, rows).map(|stack| cx.graph.weight(stack))
        };
        Ok(UpProjections {
            keys: stack("keys", 0, nope_dim)?,
            keys_transposed: true,
            values: stack("values", nope_dim, value_dim)?,
        })
    }
}

//! Causal softmax attention over a KV cache: multi-head (MHA), grouped-query (GQA) or multi-query
//! (MQA), with optional QK-norm, RoPE, sliding window, attention sinks and output gate.

use std::rc::Rc;

use forebay_planner::graph::{AttentionSpec, Builder, Epilogue, Function, Input, View};

use crate::block::{Output, Sublayer};
use crate::context::{Context, NormSpec};
use crate::error::ModelError;
use crate::projection::Linear;
use crate::rope::{QueryScaling, Rope};

#[derive(Clone)]
pub(crate) struct Attention {
    pub heads: u32,
    /// A divisor of `heads`. Fewer KV heads than query heads is GQA.
    pub kv_heads: u32,
    pub head_dim: u32,
    /// Multiplies the scores.
    pub scale: f32,
    /// The positions that a query sees, its own included.
    pub sliding_window: Option<u32>,
    /// `None` leaves queries and keys unrotated (NoPE).
    pub rope: Option<Rc<Rope>>,
    /// Whether RoPE pairs neighbouring values, as in GPT-J, and not a head's halves, as in
    /// GPT-NeoX.
    pub interleaved_rope: bool,
    pub query_scaling: Option<QueryScaling>,
    pub qk_norm: QkNorm,
    /// The kind of that norm.
    pub norm: NormSpec,
    /// Whether queries, keys and values come from one tensor, in that order.
    pub fused_qkv: bool,
    pub qkv_bias: bool,
    pub out_bias: bool,
    /// Whether each head has a learned score that takes a share of its softmax.
    pub sinks: bool,
    /// Whether each query head is followed by a gate, whose sigmoid multiplies the head's result.
    pub output_gate: bool,
}

/// How queries and keys are normalised before RoPE.
#[derive(Clone, Copy)]
pub(crate) enum QkNorm {
    /// Not at all, unless a GGUF file holds the weights for [`Self::PerHead`].
    None,
    PerHead,
    /// All query heads as one vector, and all key heads as another.
    AcrossHeads,
}

impl Sublayer for Attention {
    fn mixes_positions(&self) -> bool {
        true
    }

    fn build(&self, cx: &mut Context, input: &mut Input) -> Result<Output, ModelError> {
        self.build_around(cx, input, |graph, [query, key, value], spec| {
            graph.attention(query, key, value, spec)
        })
    }
}

impl Attention {
    /// Builds all but the softmax over the KV cache, which `attend` adds for the queries, keys and
    /// values.
    pub fn build_around(
        &self,
        cx: &mut Context,
        input: &mut Input,
        attend: impl FnOnce(&mut Builder, [View; 3], AttentionSpec) -> View,
    ) -> Result<Output, ModelError> {
        let Self { head_dim, scale, sliding_window, .. } = *self;
        let names = cx.names;
        let rope_table = self.rope.as_ref().map(|rope| cx.rope_table(rope)).transpose()?;
        let [mut query, key, value] = self.project_qkv(cx, input)?;
        let gate = self.output_gate.then(|| {
            let size = query.width / 2;
            let both = cx.graph.ungroup("query_and_gate", query, [head_dim; 2]);
            query = both.columns(0, size);
            both.columns(size, size)
        });

        let has_norm_weights = cx.tensors.gguf_has(&cx.weight_name(names.query_norm));
        for (heads, norm) in [(query, names.query_norm), (key, names.key_norm)] {
            let norm_size = match self.qk_norm {
                QkNorm::None => has_norm_weights.then_some(head_dim),
                QkNorm::PerHead => Some(head_dim),
                QkNorm::AcrossHeads => Some(heads.width),
            };
            if let Some(size) = norm_size {
                let norm = cx.norm(self.norm, norm, size)?;
                cx.graph.normalize(heads, norm);
            }
            if let Some(table) = rope_table {
                cx.graph.rope(heads, table, head_dim, self.interleaved_rope);
            }
        }
        if let Some(QueryScaling { period, beta }) = self.query_scaling {
            cx.graph.scale_by_position(query, period, beta);
        }

        let sinks = cx.full_name(cx.by_format("self_attn.sinks", "attn_sinks.weight"));
        let sinks = self.sinks.then(|| cx.vector(&sinks, &[self.heads])).transpose()?;
        let spec = AttentionSpec { head_dim, scale, sliding_window, sinks };
        let attended = attend(&mut cx.graph, [query, key, value], spec);
        if let Some(gate) = gate {
            cx.graph.activate(gate, Function::SIGMOID);
            cx.graph.combine(attended, Epilogue::MULTIPLY, gate, 1.0);
        }
        let out = Linear::new("attention_out", attended.width, cx.hidden_size);
        let out = out.with_bias(self.out_bias).declare(cx, names.attention_out)?;
        Ok(Output::projected(attended, out))
    }

    fn project_qkv(&self, cx: &mut Context, input: &mut Input) -> Result<[View; 3], ModelError> {
        let names = cx.names;
        let hidden_size = cx.hidden_size;
        let query_size = self.heads * self.head_dim * (1 + u32::from(self.output_gate));
        let kv_size = self.kv_heads * self.head_dim;
        let linear = |label, size| Linear::new(label, hidden_size, size).with_bias(self.qkv_bias);
        let query = linear("query", query_size);
        let key = linear("key", kv_size);
        let value = linear("value", kv_size);

        let is_fused = self.fused_qkv || cx.tensors.gguf_has(&cx.weight_name(names.fused_qkv));
        let projections = if !is_fused {
            [
                query.declare(cx, names.query)?,
                key.declare(cx, names.key)?,
                value.declare(cx, names.value)?,
            ]
        } else if names.transposed {
            // The parts are columns here, and a page is whole rows: one matmul makes all three.
            let qkv = linear("qkv", query_size + 2 * kv_size).declare(cx, names.fused_qkv)?;
            let qkv = qkv.apply(&mut cx.graph, input);
            return Ok([
                qkv.columns(0, query_size),
                qkv.columns(query_size, kv_size),
                qkv.columns(query_size + kv_size, kv_size),
            ]);
        } else {
            Linear::declare_fused(cx, names.fused_qkv, [query, key, value])?
        };
        Ok(projections.map(|projection| projection.apply(&mut cx.graph, input)))
    }
}

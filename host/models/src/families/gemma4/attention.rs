//! Gemma 4's attention: GQA with a norm on queries, keys and values, and unscaled scores. Its
//! values may come from the key projection, and both from an earlier layer (KV sharing).

use std::cell::Cell;
use std::rc::Rc;

use forebay_planner::graph::{AttentionSpec, Input, View};

use super::settings::{Heads, KvSource, LayerSettings};
use crate::block::{Output, Sublayer};
use crate::context::{Context, NormSpec};
use crate::error::ModelError;
use crate::hyperparameters::Hyperparameters;
use crate::projection::Linear;

/// The keys and values of the latest layer of one kind, sliding or full, that has its own.
pub(super) type KeysAndValues = Rc<Cell<Option<[View; 2]>>>;

pub(super) struct GemmaAttention {
    heads: u32,
    norm: NormSpec,
    bias: bool,
    layer: LayerSettings,
    latest: KeysAndValues,
}

impl GemmaAttention {
    pub fn new(params: &Hyperparameters, layer: &LayerSettings, latest: &KeysAndValues) -> Self {
        Self {
            heads: params.heads,
            norm: params.norm,
            bias: params.attention_bias,
            layer: layer.clone(),
            latest: latest.clone(),
        }
    }

    /// The queries, and the layer's own keys and values, all before their norms.
    fn project(
        &self,
        cx: &mut Context,
        input: &mut Input,
    ) -> Result<(View, Option<[View; 2]>), ModelError> {
        let Heads { kv_heads, head_dim } = self.layer.heads;
        let names = cx.names;
        let [query, key, value] = [("query", self.heads), ("key", kv_heads), ("value", kv_heads)]
            .map(|(label, heads)| Linear::new(label, cx.hidden_size, heads * head_dim))
            .map(|linear| linear.with_bias(self.bias));
        let is_shared = self.layer.kv == KvSource::Shared;
        if is_shared {
            // The published checkpoints hold these, and nothing reads them.
            for module in [names.key, names.value, names.key_norm] {
                cx.tensors.skip(&cx.weight_name(module));
            }
        }

        if cx.tensors.gguf_has(&cx.weight_name(names.fused_qkv)) {
            let [query, key, value] =
                Linear::declare_fused(cx, names.fused_qkv, [query, key, value])?;
            let query = query.apply(&mut cx.graph, input);
            let own = (!is_shared).then(|| [key, value].map(|it| it.apply(&mut cx.graph, input)));
            return Ok((query, own));
        }
        let query = query.project(cx, names.query, input)?;
        let has_values = match self.layer.kv {
            KvSource::Shared => return Ok((query, None)),
            KvSource::Separate => true,
            KvSource::KeyAsValue => false,
            KvSource::ByTensors => cx.tensors.has(&cx.weight_name(names.value)),
        };
        let key = key.project(cx, names.key, input)?;
        let value = match has_values {
            true => value.project(cx, names.value, input)?,
            false => cx.graph.copy("value", key),
        };
        Ok((query, Some([key, value])))
    }

    fn normalize_and_rotate(
        &self,
        cx: &mut Context,
        heads: View,
        norm: &str,
    ) -> Result<(), ModelError> {
        let head_dim = self.layer.heads.head_dim;
        let norm = cx.norm(self.norm, norm, head_dim)?;
        cx.graph.normalize(heads, norm);
        let table = cx.rope_table(&self.layer.rope)?;
        cx.graph.rope(heads, table, head_dim, false);
        Ok(())
    }
}

impl Sublayer for GemmaAttention {
    fn mixes_positions(&self) -> bool {
        true
    }

    fn build(&self, cx: &mut Context, input: &mut Input) -> Result<Output, ModelError> {
        let names = cx.names;
        let head_dim = self.layer.heads.head_dim;
        if let Some(divisors) = self.layer.rope.divisors {
            // Without them RoPE would turn the whole head.
            cx.tensors.rows(&format!("{divisors}.weight"), head_dim)?;
        }
        let (query, own) = self.project(cx, input)?;
        self.normalize_and_rotate(cx, query, names.query_norm)?;
        if let Some([key, value]) = own {
            self.normalize_and_rotate(cx, key, names.key_norm)?;
            cx.graph.normalize_unweighted(value, head_dim, self.norm.epsilon);
            self.latest.set(own);
        }
        let [key, value] = self.latest.get().expect("the first layer of a kind has its own");

        let sliding_window = self.layer.sliding_window;
        let spec = AttentionSpec { head_dim, scale: 1.0, sliding_window, sinks: None };
        let attended = cx.graph.attention(query, key, value, spec);
        let out = Linear::new("attention_out", attended.width, cx.hidden_size);
        Ok(Output::projected(attended, out.with_bias(self.bias).declare(cx, names.attention_out)?))
    }
}

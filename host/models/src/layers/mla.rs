//! Latent attention, whose cache holds one short vector a position for all heads together.
//!
//! A head's keys and values are products of that latent. They are never formed: the query goes
//! through the keys' matrix instead, and the attended latent through the values'.

use forebay_planner::graph::{Input, Norm, View, Weight, WeightId};

use super::{Assembly, Sublayer};
use crate::ModelError;

/// The norms of both low-rank paths have this epsilon, whatever the config gives the others.
const EPSILON: f32 = 1e-6;

/// The settings of a layer. RoPE turns a further [`head_dim`] values of each query, and of the latent.
///
/// [`head_dim`]: crate::decoder::Attention::head_dim
#[derive(Clone, Copy)]
pub(crate) struct Mla {
    /// Of the queries' low-rank path, if they take one.
    pub query_rank: Option<u32>,
    pub rank: u32,
    /// The values of a key that RoPE does not turn.
    pub key_dim: u32,
    pub value_dim: u32,
    /// Multiplies the scores.
    pub scale: f32,
}

impl Assembly<'_> {
    pub(super) fn latent_attention(
        &mut self,
        mut input: Input,
        layer: Mla,
    ) -> Result<Sublayer, ModelError> {
        let (decoder, Mla { rank, key_dim, value_dim, .. }) = (self.decoder, layer);
        let (attention, width) = (&decoder.attention, decoder.width);
        let (heads, rotated) = (attention.heads, attention.head_dim);
        let table = self.rope_table(false)?;

        let query = self.latent_query(&mut input, layer)?;
        let query = self.graph.ungroup("query_parts", query, [key_dim, rotated]);
        let rotary_query = query.columns(heads * key_dim, heads * rotated);
        let name = self.pick("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa");
        let latent =
            self.projection(name, width, ("latent", rank + rotated), attention.qkv_bias)?;
        let latent = latent.apply(&mut self.graph, &mut input);
        let norm = self.rank_norm(self.pick("self_attn.kv_a_layernorm", "attn_kv_a_norm"), rank)?;
        self.graph.normalize(latent.columns(0, rank), norm);
        if let Some(table) = table {
            for values in [rotary_query, latent.columns(rank, rotated)] {
                self.graph.rope(values, table, rotated, attention.interleaved);
            }
        }

        let (keys, transposed, values) = self.expansions(layer)?;
        let query = query.columns(0, heads * key_dim);
        let query = self.graph.linear_heads("latent_query", query, keys, transposed);
        let attended = self.graph.latent_attention([query, rotary_query], latent, layer.scale);
        let values = self.graph.linear_heads("values", attended, values, false);
        let (name, result) = (decoder.names.attention_out, ("attention_out", width));
        Ok(Sublayer {
            values,
            out: self.projection(name, heads * value_dim, result, attention.out_bias)?,
        })
    }

    fn latent_query(&mut self, input: &mut Input, layer: Mla) -> Result<View, ModelError> {
        let (attention, width) = (&self.decoder.attention, self.decoder.width);
        let result = ("query", attention.heads * (layer.key_dim + attention.head_dim));
        let Some(rank) = layer.query_rank else {
            let whole = self.projection(self.decoder.names.query, width, result, false)?;
            return Ok(whole.apply(&mut self.graph, input));
        };
        let name = self.pick("self_attn.q_a_proj", "attn_q_a");
        let down = self.projection(name, width, ("low_query", rank), attention.qkv_bias)?;
        let norm = self.rank_norm(self.pick("self_attn.q_a_layernorm", "attn_q_a_norm"), rank)?;
        let up =
            self.projection(self.pick("self_attn.q_b_proj", "attn_q_b"), rank, result, false)?;
        let low = down.apply(&mut self.graph, input);
        Ok(up.apply(&mut self.graph, &mut Input::normalized(low, norm)))
    }

    fn rank_norm(&mut self, name: &str, rank: u32) -> Result<Norm, ModelError> {
        Ok(Norm { epsilon: EPSILON, ..self.norm(name, rank)? })
    }

    /// The stack that makes each head's keys, whether it is `[K, N]` for a query, and the stack that
    /// makes its values.
    fn expansions(&mut self, layer: Mla) -> Result<(WeightId, bool, WeightId), ModelError> {
        let (heads, Mla { rank, key_dim, value_dim, .. }) = (self.decoder.attention.heads, layer);
        // Newer GGUF files hold the two apart, the first already transposed.
        let [keys, values] = ["attn_k_b", "attn_v_b"].map(|name| self.name(name, "weight"));
        if self.tensors.implies(&keys) {
            let keys = self.tensors.stack(&keys, heads, rank, key_dim)?;
            let values = self.tensors.stack(&values, heads, value_dim, rank)?;
            // Some files of the transition keep the whole beside its parts.
            self.tensors.skip(&self.name("attn_kv_b", "weight"));
            return Ok((self.graph.weight(keys), false, self.graph.weight(values)));
        }
        let name = self.name(self.pick("self_attn.kv_b_proj", "attn_kv_b"), "weight");
        let both = self.tensors.matrix(&name, heads * (key_dim + value_dim), rank)?;
        let mut stack = |label, first: u32, rows| {
            let firsts = (0..heads).map(|head| head * (key_dim + value_dim) + first);
            let stack: Weight = self.tensors.parts(&both, label, firsts, rows)?;
            Ok::<_, ModelError>(self.graph.weight(stack))
        };
        Ok((stack("keys", 0, key_dim)?, true, stack("values", key_dim, value_dim)?))
    }
}

//! The attention step: projections, norms of each head, RoPE, and the cache.

use forebay_planner::graph::{AttentionSpec, Epilogue, Function, Input, View};

use super::{Assembly, Sublayer};
use crate::ModelError;
use crate::decoder::Decoder;

impl Assembly<'_> {
    pub(super) fn attention(
        &mut self,
        input: Input,
        scale: f32,
        sliding_window: Option<u32>,
    ) -> Result<Sublayer, ModelError> {
        let Decoder { names, attention, width, .. } = self.decoder;
        let head_dim = attention.head_dim;
        let table = self.rope_table(sliding_window.is_some())?;
        let [mut query, key, value] = self.query_key_value(input)?;
        let gate = attention.gated.then(|| {
            let (both, width) =
                (self.graph.ungroup("query_and_gate", query, [head_dim; 2]), query.width / 2);
            query = both.columns(0, width);
            both.columns(width, width)
        });
        let has_norms =
            attention.head_norms || self.tensors.implies(&self.name(names.query_norm, "weight"));
        for (heads, norm) in [(query, names.query_norm), (key, names.key_norm)] {
            if has_norms || attention.whole_norms {
                let norm =
                    self.norm(norm, if attention.whole_norms { heads.width } else { head_dim })?;
                self.graph.normalize(heads, norm);
            }
            if let Some(table) = table {
                self.graph.rope(heads, table, head_dim, attention.interleaved);
            }
        }
        let name = format!("{}{}", self.prefix, self.pick("self_attn.sinks", "attn_sinks.weight"));
        let sinks = attention.sinks.then(|| self.vector(&name, &[attention.heads])).transpose()?;
        let values = self.graph.attention(
            query,
            key,
            value,
            AttentionSpec { head_dim, scale, sliding_window, sinks },
        );
        if let Some(gate) = gate {
            self.graph.activate(gate, Function::SIGMOID);
            self.graph.combine(values, Epilogue::MULTIPLY, gate, 1.0);
        }
        let result = ("attention_out", *width);
        let out = self.projection(names.attention_out, values.width, result, attention.out_bias)?;
        Ok(Sublayer { values, out })
    }

    fn query_key_value(&mut self, mut input: Input) -> Result<[View; 3], ModelError> {
        let Decoder { names, attention, width, .. } = self.decoder;
        let (width, bias) = (*width, attention.qkv_bias);
        let queries = attention.heads * attention.head_dim * (1 + u32::from(attention.gated));
        let keys = attention.kv_heads * attention.head_dim;
        let parts = [("query", queries), ("key", keys), ("value", keys)];

        let fused = attention.fused || self.tensors.implies(&self.name(names.fused_qkv, "weight"));
        let projections = if !fused {
            [
                self.projection(names.query, width, parts[0], bias)?,
                self.projection(names.key, width, parts[1], bias)?,
                self.projection(names.value, width, parts[2], bias)?,
            ]
        } else if self.decoder.transposed {
            // The parts are columns here, and a page is whole rows: one product makes all three.
            let all = self.projection(names.fused_qkv, width, ("qkv", queries + 2 * keys), bias)?;
            let all = all.apply(&mut self.graph, &mut input);
            let ranges = [(0, queries), (queries, keys), (queries + keys, keys)];
            return Ok(ranges.map(|(first, width)| all.columns(first, width)));
        } else {
            self.fused_projections(names.fused_qkv, width, parts, bias)?
        };
        Ok(projections.map(|projection| projection.apply(&mut self.graph, &mut input)))
    }

    pub(super) fn rope_table(&mut self, has_window: bool) -> Result<Option<View>, ModelError> {
        let attention = &self.decoder.attention;
        let own = attention.window_rope.as_ref().filter(|_| has_window);
        let Some(rope) = own.or(attention.rope.as_ref()) else { return Ok(None) };
        let slot = usize::from(own.is_some());
        if self.rope_tables[slot].is_none() {
            let frequencies: Vec<f32> = rope.frequencies.iter().map(|&f| f as f32).collect();
            let name = rope.divisors.map(|name| format!("{name}.weight"));
            let name = name.filter(|name| self.tensors.has(name));
            let divisors = name.map(|name| self.vector(&name, &[frequencies.len() as u32]));
            let table = self.graph.rope_table(
                &frequencies,
                divisors.transpose()?,
                rope.attention_factor as f32,
            );
            self.rope_tables[slot] = Some(table);
        }
        Ok(self.rope_tables[slot])
    }
}

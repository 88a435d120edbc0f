//! The operations of multi-head latent attention (MLA) and of Gated DeltaNet.

use forebay_shared::program::{
    Epilogue, Extract, GatedDeltaNet, LatentAttention, MatMulHeads, Rows, View, WeightId,
};
use forebay_shared::weight::latent_block_bytes;

use super::Builder;
use crate::graph::ir::PageSetKind;

/// The settings of one Gated DeltaNet layer. Head counts follow from its operands.
#[derive(Clone, Copy, Debug)]
pub struct DeltaNetSpec {
    /// Values in a key head.
    pub key_dim: u32,
    /// `A_log`: the decay rate of each value head.
    pub a_log: WeightId,
    /// Whether `a_log` holds `A_log` itself, and not `-exp(A_log)` as in GGUF.
    pub a_is_log: bool,
    /// Whether the key heads are tiled over the value heads. Otherwise neighbours share one.
    pub tiled_heads: bool,
}

impl Builder {
    /// Takes `input` as equal groups, each of parts as wide as `widths`. Gives the first part of
    /// all groups, then the second part of all, and so on.
    pub fn ungroup<const N: usize>(&mut self, name: &str, input: View, widths: [u32; N]) -> View {
        let groups = input.width / widths.iter().sum::<u32>();
        let all = self.value(name, self.rows(input), input.width);
        let mut first = 0;
        for width in widths {
            let out = all.columns(groups * first, groups * width);
            self.push(Extract { input, out, groups, first });
            first += width;
        }
        all
    }

    /// Each head of `input` times its own matrix of the stack `weight`.
    pub fn linear_heads(
        &mut self,
        name: &str,
        input: View,
        weight: WeightId,
        transposed: bool,
    ) -> View {
        let stack = &self.weights[weight.index()];
        let width =
            stack.matrices.len() as u32 * if transposed { stack.columns } else { stack.rows };
        let out = self.value(name, self.rows(input), width);
        self.push(MatMulHeads { input, weight, out, transposed: transposed.into() });
        let scale = self.scale_of(weight);
        if scale == 1.0 {
            return out;
        }
        let scaled = self.value(name, self.rows(out), width);
        self.combine(scaled, Epilogue::STORE, out, scale);
        scaled
    }

    /// MLA: causal attention over a KV cache of its own that holds only `latent`. Each head of
    /// `query`, followed by its head of `rotary_query`, is as wide as that.
    pub fn latent_attention(
        &mut self,
        [query, rotary_query]: [View; 2],
        latent: View,
        scale: f32,
    ) -> View {
        let heads = (query.width + rotary_query.width) / latent.width;
        let page_bytes = latent_block_bytes(latent.width as usize) as u32;
        let cache =
            self.page_set("latents", page_bytes, PageSetKind::KvCache { sliding_window: None });
        let out = self.value("attention", Rows::STEP, query.width);
        let softmax = self.value("softmax", Rows::STEP, 2 * heads);
        self.push(LatentAttention { query, rotary_query, latent, out, softmax, cache, scale });
        out
    }

    /// Gated DeltaNet over a recurrent state of its own. `input` ends with `values` columns of
    /// values.
    pub fn gated_delta_net(
        &mut self,
        input: View,
        values: u32,
        [beta, dt]: [View; 2],
        spec: DeltaNetSpec,
    ) -> View {
        let DeltaNetSpec { key_dim, a_log, a_is_log, tiled_heads } = spec;
        let state = self.page_set("delta", 4 * key_dim * values, PageSetKind::Recurrent);
        let out = self.value("delta_net", Rows::STEP, values);
        let a_is_log = a_is_log.into();
        let tiled_heads = tiled_heads.into();
        self.push(GatedDeltaNet {
            input,
            strength: beta,
            time: dt,
            out,
            rates: a_log,
            state,
            key_dim,
            log_rates: a_is_log,
            in_turn: tiled_heads,
        });
        out
    }
}

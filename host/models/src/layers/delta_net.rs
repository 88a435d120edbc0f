//! The gated delta rule: a short convolution, then a state of fixed size in place of a cache.

use forebay_planner::graph::{DeltaNetSpec, Epilogue, Function, Input, Norm, View};

use super::{Assembly, Sublayer};
use crate::ModelError;

/// The settings of a layer.
#[derive(Clone, Copy)]
pub(crate) struct DeltaNet {
    pub key_heads: u32,
    pub key_dim: u32,
    /// A multiple of `key_heads`.
    pub value_heads: u32,
    pub value_dim: u32,
    pub taps: u32,
    /// Whether value heads take the key heads in turn: the order of some families' GGUF files.
    pub tiled_heads: bool,
}

impl Assembly<'_> {
    pub(super) fn gated_delta_net(
        &mut self,
        mut input: Input,
        layer: DeltaNet,
    ) -> Result<Sublayer, ModelError> {
        let DeltaNet { key_dim, value_heads, value_dim, tiled_heads, .. } = layer;
        let [mixed, gate] = self.delta_inputs(&mut input, layer)?;
        let name = self.name(self.pick("linear_attn.conv1d", "ssm_conv1d"), "weight");
        let taps = self.vector(&name, &[mixed.width, layer.taps])?;
        self.graph.convolve(mixed, taps);
        self.graph.activate(mixed, Function::SILU);

        let [beta, dt] = self.beta_and_dt(&mut input, layer)?;
        let names =
            self.pick(["linear_attn.dt_bias", "linear_attn.A_log"], ["ssm_dt.bias", "ssm_a"]);
        let [bias, a_log] =
            names.map(|name| self.vector(&format!("{}{name}", self.prefix), &[value_heads]));
        let (bias, a_log) = (bias?, a_log?);
        self.graph.add_bias(dt, bias);
        let spec = DeltaNetSpec { key_dim, a_log, a_is_log: !self.tensors.is_gguf(), tiled_heads };
        let recalled = self.graph.gated_delta_net(mixed, gate.width, [beta, dt], spec);

        // Unlike the model's other norms, this one stores its gains as they are.
        let norm = self.norm(self.pick("linear_attn.norm", "ssm_norm"), value_dim)?;
        self.graph.normalize(recalled, Norm { gain_offset: 0.0, ..norm });
        self.graph.combine(gate, Epilogue::SILU_GATE, recalled, 1.0);
        let (name, width) = (self.pick("linear_attn.out_proj", "ssm_out"), self.decoder.width);
        Ok(Sublayer {
            values: gate,
            out: self.projection(name, gate.width, ("delta_out", width), false)?,
        })
    }

    /// Queries, keys and values side by side, and the gate on the result.
    fn delta_inputs(
        &mut self,
        input: &mut Input,
        layer: DeltaNet,
    ) -> Result<[View; 2], ModelError> {
        let values = layer.value_heads * layer.value_dim;
        let parts = [("mixed", 2 * layer.key_heads * layer.key_dim + values), ("gate", values)];
        let share = values / layer.key_heads;
        let names = Stored {
            grouped: self.pick("linear_attn.in_proj_qkvz", "ssm_in"),
            fused: "attn_qkv_gate",
            apart: self.pick(
                ["linear_attn.in_proj_qkv", "linear_attn.in_proj_z"],
                ["attn_qkv", "attn_gate"],
            ),
        };
        self.pair(input, names, parts, [layer.key_dim, layer.key_dim, share, share])
    }

    /// The strength of each head's correction, and the time for which it fades.
    fn beta_and_dt(&mut self, input: &mut Input, layer: DeltaNet) -> Result<[View; 2], ModelError> {
        let names = Stored {
            grouped: self.pick("linear_attn.in_proj_ba", "ssm_ba"),
            fused: "ssm_beta_alpha",
            apart: self.pick(
                ["linear_attn.in_proj_b", "linear_attn.in_proj_a"],
                ["ssm_beta", "ssm_alpha"],
            ),
        };
        let parts = [("strength", layer.value_heads), ("time", layer.value_heads)];
        self.pair(input, names, parts, [layer.value_heads / layer.key_heads; 2])
    }

    /// Two projections of `input`. `group` is what one key head has of them, where they are grouped.
    fn pair<const N: usize>(
        &mut self,
        input: &mut Input,
        names: Stored,
        parts @ [(label, first), (_, second)]: [(&'static str, u32); 2],
        group: [u32; N],
    ) -> Result<[View; 2], ModelError> {
        let width = self.decoder.width;
        if self.tensors.has(&self.name(names.grouped, "weight")) {
            let both = self.projection(names.grouped, width, ("grouped", first + second), false)?;
            let both = both.apply(&mut self.graph, input);
            let both = self.graph.ungroup(label, both, group);
            return Ok([both.columns(0, first), both.columns(first, second)]);
        }
        let projections = if self.tensors.implies(&self.name(names.fused, "weight")) {
            self.fused_projections(names.fused, width, parts, false)?
        } else {
            [
                self.projection(names.apart[0], width, parts[0], false)?,
                self.projection(names.apart[1], width, parts[1], false)?,
            ]
        };
        Ok(projections.map(|projection| projection.apply(&mut self.graph, input)))
    }
}

/// The names of two projections, in each way that checkpoints store them.
struct Stored {
    /// One tensor, with the rows of each key head together.
    grouped: &'static str,
    /// One tensor, with one projection after the other.
    fused: &'static str,
    apart: [&'static str; 2],
}

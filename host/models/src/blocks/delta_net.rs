//! Gated DeltaNet: linear attention, whose recurrent state of fixed size replaces a KV cache.
//!
//! Queries, keys and values pass a short causal convolution and SiLU, and queries and keys an L2
//! norm. Each value head then updates a matrix `S` of `key_dim` by `value_dim`:
//!
//! ```text
//! beta  = sigmoid(b)
//! decay = exp(-exp(A_log) * softplus(dt + dt_bias))
//! S     = decay * S
//! S     = S + beta * k (v - Sᵀ k)ᵀ
//! o     = Sᵀ q / sqrt(key_dim)
//! ```
//!
//! The result is `out(RMSNorm(o) * SiLU(z))`. `b`, `dt` and `z` are projections of the input.

use forebay_planner::graph::{DeltaNetSpec, Epilogue, Function, Input, View};

use crate::block::{Output, Sublayer};
use crate::context::{Context, NormSpec};
use crate::error::ModelError;
use crate::projection::Linear;

#[derive(Clone, Copy)]
pub(crate) struct GatedDeltaNet {
    pub key_heads: u32,
    pub key_dim: u32,
    /// A multiple of `key_heads`.
    pub value_heads: u32,
    pub value_dim: u32,
    pub kernel_size: u32,
    /// Whether value heads take the key heads in turn: the order of some families' GGUF files.
    pub tiled_heads: bool,
    /// Whether the sigmoid of `z` gates the result, and not its SiLU.
    pub sigmoid_gate: bool,
    /// Of each head's result.
    pub norm: NormSpec,
}

/// The names of two projections, in each way that checkpoints store them.
struct PairNames {
    /// One tensor, with the rows of each key head together.
    grouped: &'static str,
    /// One tensor, with one projection after the other.
    fused: &'static str,
    separate: [&'static str; 2],
}

impl Sublayer for GatedDeltaNet {
    fn mixes_positions(&self) -> bool {
        true
    }

    fn build(&self, cx: &mut Context, input: &mut Input) -> Result<Output, ModelError> {
        let Self { key_dim, value_heads, value_dim, tiled_heads, .. } = *self;
        let [qkv, z] = self.project_qkv_and_z(cx, input)?;
        let kernel = cx.weight_name(cx.by_format("linear_attn.conv1d", "ssm_conv1d"));
        let kernel = cx.vector(&kernel, &[qkv.width, self.kernel_size])?;
        cx.graph.convolve(qkv, kernel);
        cx.graph.activate(qkv, Function::SILU);

        let [beta, dt] = self.project_beta_and_dt(cx, input)?;
        let dt_bias = cx.full_name(cx.by_format("linear_attn.dt_bias", "ssm_dt.bias"));
        let dt_bias = cx.vector(&dt_bias, &[value_heads])?;
        let a_log = cx.full_name(cx.by_format("linear_attn.A_log", "ssm_a"));
        let a_log = cx.vector(&a_log, &[value_heads])?;
        cx.graph.add_bias(dt, dt_bias);
        // GGUF stores `-exp(A_log)`.
        let spec = DeltaNetSpec { key_dim, a_log, a_is_log: !cx.tensors.is_gguf(), tiled_heads };
        let heads = cx.graph.gated_delta_net(qkv, z.width, [beta, dt], spec);

        let norm = cx.norm(self.norm, cx.by_format("linear_attn.norm", "ssm_norm"), value_dim)?;
        cx.graph.normalize(heads, norm);
        if self.sigmoid_gate {
            cx.graph.activate(z, Function::SIGMOID);
            cx.graph.combine(z, Epilogue::MULTIPLY, heads, 1.0);
        } else {
            cx.graph.combine(z, Epilogue::SILU_GATE, heads, 1.0);
        }
        let out = cx.by_format("linear_attn.out_proj", "ssm_out");
        let out = Linear::new("delta_out", z.width, cx.hidden_size).declare(cx, out)?;
        Ok(Output::projected(z, out))
    }
}

impl GatedDeltaNet {
    /// Queries, keys and values side by side, and the output gate.
    fn project_qkv_and_z(
        &self,
        cx: &mut Context,
        input: &mut Input,
    ) -> Result<[View; 2], ModelError> {
        let names = PairNames {
            grouped: cx.by_format("linear_attn.in_proj_qkvz", "ssm_in"),
            fused: "attn_qkv_gate",
            separate: cx.by_format(
                ["linear_attn.in_proj_qkv", "linear_attn.in_proj_z"],
                ["attn_qkv", "attn_gate"],
            ),
        };
        let value_size = self.value_heads * self.value_dim;
        let qkv_size = 2 * self.key_heads * self.key_dim + value_size;
        let qkv = Linear::new("mixed", cx.hidden_size, qkv_size);
        let z = Linear::new("gate", cx.hidden_size, value_size);
        let share = value_size / self.key_heads;
        project_pair(cx, input, names, [qkv, z], [self.key_dim, self.key_dim, share, share])
    }

    /// One value of each for each value head, before the sigmoid and the softplus.
    fn project_beta_and_dt(
        &self,
        cx: &mut Context,
        input: &mut Input,
    ) -> Result<[View; 2], ModelError> {
        let names = PairNames {
            grouped: cx.by_format("linear_attn.in_proj_ba", "ssm_ba"),
            fused: "ssm_beta_alpha",
            separate: cx.by_format(
                ["linear_attn.in_proj_b", "linear_attn.in_proj_a"],
                ["ssm_beta", "ssm_alpha"],
            ),
        };
        let beta = Linear::new("beta", cx.hidden_size, self.value_heads);
        let dt = Linear::new("dt", cx.hidden_size, self.value_heads);
        project_pair(cx, input, names, [beta, dt], [self.value_heads / self.key_heads; 2])
    }
}

/// Two projections of `input`. `group` is what one key head has of them, where they are grouped.
fn project_pair<const N: usize>(
    cx: &mut Context,
    input: &mut Input,
    names: PairNames,
    [first, second]: [Linear; 2],
    group: [u32; N],
) -> Result<[View; 2], ModelError> {
    if cx.tensors.has(&cx.weight_name(names.grouped)) {
        let both = Linear::new("grouped", first.inputs, first.outputs + second.outputs);
        let both = both.project(cx, names.grouped, input)?;
        let both = cx.graph.ungroup(first.label, both, group);
        return Ok([both.columns(0, first.outputs), both.columns(first.outputs, second.outputs)]);
    }
    let projections = if cx.tensors.gguf_has(&cx.weight_name(names.fused)) {
        Linear::declare_fused(cx, names.fused, [first, second])?
    } else {
        [first.declare(cx, names.separate[0])?, second.declare(cx, names.separate[1])?]
    };
    Ok(projections.map(|projection| projection.apply(&mut cx.graph, input)))
}

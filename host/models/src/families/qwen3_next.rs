//! Qwen3-Next: a hybrid with Gated DeltaNet in most layers, gated attention in the rest, and an
//! MoE.

use serde_json::{Value, json};

use super::qwen2_moe;
use crate::block::Block;
use crate::blocks::{Attention, GatedDeltaNet, Moe, QkNorm, SharedExpert};
use crate::config::{Config, Key, MAX_HEADS, MAX_KERNEL_SIZE, MAX_SIZE};
use crate::context::NormSpec;
use crate::error::ModelError;
use crate::family::Family;
use crate::hyperparameters::Hyperparameters;
use crate::model::Model;
use crate::mtp::MtpNames;
use crate::names::Names;
use crate::rope::PARTIAL_ROTARY_FACTOR;

pub(super) const FAMILY: Family = Family {
    name: "qwen3_next",
    is_moe: true,
    aliases: &[("num_local_experts", "num_experts")],
    defaults,
    build,
};

pub(super) fn defaults() -> Value {
    json!({
        "head_dim": 256,
        "num_key_value_heads": 2,
        "max_position_embeddings": 32_768,
        "rms_norm_eps": 1e-6,
        "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    })
}

/// The second root is that of checkpoints that also hold a vision encoder.
const NAMES: Names = Names { roots: &["model.", "model.language_model."], ..Names::TRANSFORMERS };

fn build(config: &Config) -> Result<Model, ModelError> {
    Hybrid::read(config)?.moe_model(config)
}

/// The token mixers, which Qwen3.5 and Qwen3.8-Flash-Next share.
pub(super) struct Hybrid {
    pub params: Hyperparameters,
    pub delta_net: GatedDeltaNet,
    /// Which layers have the Gated DeltaNet.
    pub is_recurrent: Vec<bool>,
}

impl Hybrid {
    pub fn read(config: &Config) -> Result<Self, ModelError> {
        config.refuse_if_off(
            Key::json("attn_output_gate"),
            "this family's attention must be gated",
        )?;
        config
            .refuse_if_on(Key::json("use_sliding_window"), "this family has no sliding window")?;
        let mut params = Hyperparameters::read_allowing(config, &[PARTIAL_ROTARY_FACTOR])?;
        if config.is_gguf() {
            params.names = Names::GGUF_POST_ATTENTION;
        } else {
            params.names = NAMES;
            // The GGUF converter has added this to the stored norm weights.
            params.norm.weight_offset = 1.0;
        }
        let delta_net = read_delta_net(config, &params)?;
        let is_recurrent = recurrent_layers(config, &params)?;
        Ok(Self { params, delta_net, is_recurrent })
    }

    pub fn mixer_block(&self, layer: usize) -> Box<dyn Block> {
        if self.is_recurrent[layer] {
            return self.params.mixer_block(self.delta_net);
        }
        self.params.mixer_block(self.attention())
    }

    /// `model` with its MTP head, which has attention and then `ffn_block`.
    pub fn with_mtp(&self, model: Model, ffn_block: Box<dyn Block>) -> Model {
        let layer = vec![self.params.mixer_block(self.attention()), ffn_block];
        model.with_mtp(MtpNames::MODULE, layer)
    }

    pub fn attention(&self) -> Attention {
        Attention { qk_norm: QkNorm::PerHead, output_gate: true, ..self.params.attention() }
    }

    pub fn moe(&self, config: &Config) -> Result<Moe, ModelError> {
        let mut moe = Moe::read(config, self.params.ffn)?;
        moe.read_renormalize(config, true)?;
        let intermediate_size = config.required_count(qwen2_moe::SHARED_EXPERT_SIZE, MAX_SIZE)?;
        moe.shared = Some(SharedExpert { intermediate_size, gated: true });
        Ok(moe)
    }

    pub fn moe_model(&self, config: &Config) -> Result<Model, ModelError> {
        let params = &self.params;
        let moe = self.moe(config)?;
        let is_sparse = qwen2_moe::sparse_layers(config, params)?;
        let model = params.model(|layer| {
            vec![self.mixer_block(layer), params.moe_or_ffn_block(is_sparse[layer].then_some(moe))]
        });
        Ok(self.with_mtp(model, params.moe_block(moe)))
    }
}

fn recurrent_layers(config: &Config, params: &Hyperparameters) -> Result<Vec<bool>, ModelError> {
    let stated = if config.is_gguf() {
        // The list goes on over the layers for multi-token prediction.
        config.read(Key::gguf("attention.recurrent_layers"), "a flag for each layer", |list| {
            Some(list.as_array()?.get(..params.layers)?.iter().map(|flag| flag != 0).collect())
        })?
    } else {
        params.layers_of_type(config, "linear_attention")?
    };
    let period = Key("full_attention_interval", "full_attention_interval");
    let period = config.count(period, u32::MAX)?.unwrap_or(4) as usize;
    Ok(stated.unwrap_or_else(|| {
        (1..=params.layers).map(|number| !number.is_multiple_of(period)).collect()
    }))
}

fn read_delta_net(config: &Config, params: &Hyperparameters) -> Result<GatedDeltaNet, ModelError> {
    /// For each count and size, so that a layer's recurrent state stays within 32 bits.
    const MAX: u32 = MAX_HEADS / 8;
    const VALUE_HEADS: Key = Key("linear_num_value_heads", "ssm.time_step_rank");
    const KERNEL_SIZE: Key = Key("linear_conv_kernel_dim", "ssm.conv_kernel");
    let key_heads = config.required_count(Key("linear_num_key_heads", "ssm.group_count"), MAX)?;
    let value_heads = config.required_count(VALUE_HEADS, MAX)?;
    if !value_heads.is_multiple_of(key_heads) {
        return Err(config.bad(VALUE_HEADS, &format!("a multiple of the {key_heads} key heads")));
    }
    // GGUF gives the size of all value heads together.
    let together = if config.is_gguf() { value_heads } else { 1 };
    let values =
        config.required_count(Key("linear_value_head_dim", "ssm.inner_size"), MAX * together)?;
    Ok(GatedDeltaNet {
        key_heads,
        key_dim: config.required_count(Key("linear_key_head_dim", "ssm.state_size"), MAX)?,
        value_heads,
        value_dim: values.div_ceil(together),
        kernel_size: config.required_count(KERNEL_SIZE, MAX_KERNEL_SIZE)?,
        tiled_heads: false,
        sigmoid_gate: false,
        // Unlike the model's other norms, this one stores its weight as it is.
        norm: NormSpec::rms(params.norm.epsilon),
    })
}

//! What a checkpoint calls each tensor, without the closing `.weight` or `.bias`.

/// The names of a decoder's tensors. Those from `mixer_norm` on follow `layers` and an index.
#[derive(Clone, Copy)]
pub(super) struct Names {
    /// What may precede every name but the head's; the first that the checkpoint uses applies.
    pub roots: &'static [&'static str],
    /// The same for the head.
    pub heads: &'static [&'static str],
    pub embedding: &'static str,
    pub positions: &'static str,
    pub final_norm: &'static str,
    pub layers: &'static str,

    pub mixer_norm: &'static str,
    pub mixer_post_norm: &'static str,
    pub query: &'static str,
    pub key: &'static str,
    pub value: &'static str,
    pub fused_qkv: &'static str,
    pub query_norm: &'static str,
    pub key_norm: &'static str,
    pub attention_out: &'static str,
    pub convolution_in: &'static str,
    pub convolution: &'static str,
    pub convolution_out: &'static str,

    pub feed_forward_norm: &'static str,
    pub feed_forward_post_norm: &'static str,
    pub gate: &'static str,
    pub up: &'static str,
    pub fused_gate_up: &'static str,
    pub down: &'static str,
}

impl Names {
    /// The names that most families have in transformers.
    pub const TRANSFORMERS: Self = Self {
        roots: &["model.", ""],
        heads: &["lm_head"],
        embedding: "embed_tokens",
        positions: "embed_positions",
        final_norm: "norm",
        layers: "layers.",
        mixer_norm: "input_layernorm",
        mixer_post_norm: "post_attention_layernorm",
        query: "self_attn.q_proj",
        key: "self_attn.k_proj",
        value: "self_attn.v_proj",
        fused_qkv: "self_attn.qkv_proj",
        query_norm: "self_attn.q_norm",
        key_norm: "self_attn.k_norm",
        attention_out: "self_attn.o_proj",
        convolution_in: "conv.in_proj",
        convolution: "conv.conv",
        convolution_out: "conv.out_proj",
        feed_forward_norm: "post_attention_layernorm",
        feed_forward_post_norm: "post_feedforward_layernorm",
        gate: "mlp.gate_proj",
        up: "mlp.up_proj",
        fused_gate_up: "mlp.gate_up_proj",
        down: "mlp.down_proj",
    };

    /// The names that all families have in GGUF.
    pub const GGUF: Self = Self {
        roots: &[""],
        heads: &["output"],
        embedding: "token_embd",
        positions: "position_embd",
        final_norm: "output_norm",
        layers: "blk.",
        mixer_norm: "attn_norm",
        mixer_post_norm: "post_attention_norm",
        query: "attn_q",
        key: "attn_k",
        value: "attn_v",
        fused_qkv: "attn_qkv",
        query_norm: "attn_q_norm",
        key_norm: "attn_k_norm",
        attention_out: "attn_output",
        convolution_in: "shortconv.in_proj",
        convolution: "shortconv.conv",
        convolution_out: "shortconv.out_proj",
        feed_forward_norm: "ffn_norm",
        feed_forward_post_norm: "post_ffw_norm",
        gate: "ffn_gate",
        up: "ffn_up",
        fused_gate_up: "ffn_up",
        down: "ffn_down",
    };

    /// The same, for the newer families that keep transformers' name for the second norm.
    pub const GGUF_POST_ATTENTION: Self =
        Self { feed_forward_norm: "post_attention_norm", ..Self::GGUF };
}

//! What a checkpoint calls each tensor, without the closing `.weight` or `.bias`.

/// The names of a model's tensors. Those from `mixer_norm` on follow `layers` and an index.
#[derive(Clone, Copy)]
pub(crate) struct Names {
    /// What may precede every name but the LM head's; the first that the checkpoint uses applies.
    pub roots: &'static [&'static str],
    /// The LM head's full names; the first that the checkpoint has applies.
    pub lm_heads: &'static [&'static str],
    pub embedding: &'static str,
    /// What the embedding is called in a checkpoint that lacks that name.
    pub other_embedding: Option<&'static str>,
    pub positions: &'static str,
    /// Empty for a family that has none.
    pub final_norm: &'static str,
    pub layers: &'static str,
    /// Whether the layers' matrices are stored `[K, N]`, as GPT-2's `Conv1D` does.
    pub transposed: bool,

    pub mixer_norm: &'static str,
    pub mixer_post_norm: &'static str,
    pub query: &'static str,
    pub key: &'static str,
    pub value: &'static str,
    pub fused_qkv: &'static str,
    pub query_norm: &'static str,
    pub key_norm: &'static str,
    pub attention_out: &'static str,
    pub conv_in: &'static str,
    pub conv: &'static str,
    pub conv_out: &'static str,

    pub ffn_norm: &'static str,
    pub ffn_post_norm: &'static str,
    pub gate: &'static str,
    pub up: &'static str,
    pub fused_gate_up: &'static str,
    pub down: &'static str,
}

impl Names {
    /// The names that most families have in transformers.
    pub const TRANSFORMERS: Self = Self {
        roots: &["model.", ""],
        lm_heads: &["lm_head"],
        embedding: "embed_tokens",
        other_embedding: None,
        positions: "embed_positions",
        final_norm: "norm",
        layers: "layers.",
        transposed: false,
        mixer_norm: "input_layernorm",
        mixer_post_norm: "post_attention_layernorm",
        query: "self_attn.q_proj",
        key: "self_attn.k_proj",
        value: "self_attn.v_proj",
        fused_qkv: "self_attn.qkv_proj",
        query_norm: "self_attn.q_norm",
        key_norm: "self_attn.k_norm",
        attention_out: "self_attn.o_proj",
        conv_in: "conv.in_proj",
        conv: "conv.conv",
        conv_out: "conv.out_proj",
        ffn_norm: "post_attention_layernorm",
        ffn_post_norm: "post_feedforward_layernorm",
        gate: "mlp.gate_proj",
        up: "mlp.up_proj",
        fused_gate_up: "mlp.gate_up_proj",
        down: "mlp.down_proj",
    };

    /// The same, for a language model that may be saved beside a vision encoder.
    pub const MULTIMODAL: Self = Self {
        roots: &["model.", "language_model.model.", "model.language_model.", "language_model.", ""],
        lm_heads: &["lm_head", "language_model.lm_head"],
        ..Self::TRANSFORMERS
    };

    /// The names that all families have in GGUF.
    pub const GGUF: Self = Self {
        roots: &[""],
        lm_heads: &["output"],
        embedding: "token_embd",
        other_embedding: None,
        positions: "position_embd",
        final_norm: "output_norm",
        layers: "blk.",
        transposed: false,
        mixer_norm: "attn_norm",
        mixer_post_norm: "post_attention_norm",
        query: "attn_q",
        key: "attn_k",
        value: "attn_v",
        fused_qkv: "attn_qkv",
        query_norm: "attn_q_norm",
        key_norm: "attn_k_norm",
        attention_out: "attn_output",
        conv_in: "shortconv.in_proj",
        conv: "shortconv.conv",
        conv_out: "shortconv.out_proj",
        ffn_norm: "ffn_norm",
        ffn_post_norm: "post_ffw_norm",
        gate: "ffn_gate",
        up: "ffn_up",
        fused_gate_up: "ffn_up",
        down: "ffn_down",
    };

    /// The same, for the newer families that keep transformers' name for the second norm.
    pub const GGUF_POST_ATTENTION: Self = Self { ffn_norm: "post_attention_norm", ..Self::GGUF };
}

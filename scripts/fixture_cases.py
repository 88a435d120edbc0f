"""The tiny models that `make_fixtures.py` builds.

Configs are written as publishers write them, old key names included, and leave some fields to
their defaults. Every constant is far from its usual value, so that ignoring it moves the logits.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from fixture_layouts import Tensors

Config = dict[str, Any]


@dataclass(frozen=True)
class Case:
    """One folder of fixtures."""

    name: str
    config: Config
    dtype: str = "bfloat16"
    weights_of: str | None = None
    """The case whose safetensors file this one shares."""
    gguf: str | None = None
    """The converter's output type, if the case has a GGUF form."""
    gguf_split: bool = False
    layout: Callable[[Tensors], Tensors] | None = None
    """Makes the publisher's tensors of those that transformers saves."""
    has_vision: bool = False
    """Whether transformers builds and runs the whole multimodal model, and not only its text."""
    seed: int = 0
    """Draws other weights under the same name."""

    def variant(self, suffix: str, gguf: str | None = None, **changes: Any) -> "Case":
        """The same weights under a changed config."""
        return Case(f"{self.name}-{suffix}", self.config | changes, weights_of=self.name, gguf=gguf)


def decoder(model_type: str, architecture: str, **fields: Any) -> Config:
    """A config with the fields that all families but GPT-2 share."""
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "vocab_size": 101,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "rms_norm_eps": 0.05,
        "rope_theta": 1000.0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 0,
    } | fields


def without(config: Config, *keys: str) -> Config:
    """`config` with `keys` left to their defaults."""
    return {key: value for key, value in config.items() if key not in keys}


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
TUNED_YARN = YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "attention_factor": 1.3, "truncate": False}
LONGROPE = {
    "type": "longrope",
    "short_factor": [1.0, 1.2, 1.5, 2.0, 2.5, 3.0],
    "long_factor": [1.0, 2.0, 4.0, 8.0, 16.0, 32.0],
}

LLAMA = Case("llama", decoder("llama", "LlamaForCausalLM", rope_scaling=None), gguf="f32")
MISTRAL = replace(
    LLAMA.variant(
        "", model_type="mistral", architectures=["MistralForCausalLM"], sliding_window=20
    ),
    name="mistral",
)
QWEN2 = Case(
    "qwen2",
    decoder("qwen2", "Qwen2ForCausalLM", sliding_window=20, max_window_layers=1),
    gguf="f32",
)
QWEN3 = Case(
    "qwen3",
    decoder("qwen3", "Qwen3ForCausalLM", head_dim=32, tie_word_embeddings=True),
    gguf="bf16",
)
# Six layers, because a GGUF file cannot state any other period for the layers of full attention.
GEMMA3 = Case(
    "gemma3",
    decoder(
        "gemma3_text",
        "Gemma3ForCausalLM",
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=6,
        head_dim=16,
        query_pre_attn_scalar=16,
        sliding_window=20,
        rope_local_base_freq=100.0,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    ),
    gguf="f16",
)
GEMMA3_WITH_VISION = {
    "architectures": ["Gemma3ForConditionalGeneration"],
    "model_type": "gemma3",
    "eos_token_id": [2, 7],
    "mm_tokens_per_image": 1,
    "text_config": without(GEMMA3.config, "architectures", "rope_theta", "rope_local_base_freq")
    | {"num_hidden_layers": 2, "sliding_window_pattern": 2},
    "vision_config": {
        "model_type": "siglip_vision_model",
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 4,
        "patch_size": 2,
        "vision_use_head": False,
    },
}
PHI3 = Case(
    "phi3",
    decoder("phi3", "Phi3ForCausalLM", original_max_position_embeddings=128, sliding_window=40),
    dtype="float16",
)
GRANITE = decoder(
    "granite",
    "GraniteForCausalLM",
    attention_bias=True,
    mlp_bias=True,
    embedding_multiplier=3.0,
    residual_multiplier=0.4,
    attention_multiplier=0.15,
    logits_scaling=1.5,
)
GPT2 = Case(
    "gpt2",
    {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        "vocab_size": 101,
        "n_embd": 32,
        "n_layer": 2,
        "n_head": 2,
        "n_positions": 96,
        "n_ctx": 96,
        "layer_norm_epsilon": 0.05,
        "bos_token_id": 2,
        "eos_token_id": 2,
    },
    dtype="float32",
    gguf="f16",
)
LFM2 = decoder(
    "lfm2",
    "Lfm2ForCausalLM",
    num_hidden_layers=3,
    layer_types=["conv", "full_attention", "conv"],
    norm_eps=0.05,
    conv_L_cache=3,
    block_ff_dim=90,
    block_multiple_of=32,
    block_ffn_dim_multiplier=1.0,
    block_auto_adjust_ff_dim=True,
)

# Most are F16, whose activations are not rounded: rounding can flip a router's near tie.
EXPERTS = {"hidden_size": 32, "intermediate_size": 32, "num_experts_per_tok": 2}
MIXTRAL = Case(
    "mixtral",
    decoder("mixtral", "MixtralForCausalLM", **EXPERTS, num_local_experts=5),
    dtype="float16",
    gguf="f32",
)
GRANITE_MOE = (
    without(GRANITE, "attention_bias", "mlp_bias")
    | {"model_type": "granitemoe", "architectures": ["GraniteMoeForCausalLM"]}
    | EXPERTS
    | {"num_local_experts": 5, "num_experts_per_tok": 3, "tie_word_embeddings": True}
)
QWEN_EXPERTS = EXPERTS | {"num_experts": 8, "moe_intermediate_size": 24}
QWEN2_MOE = Case(
    "qwen2-moe",
    decoder("qwen2_moe", "Qwen2MoeForCausalLM", **QWEN_EXPERTS, shared_expert_intermediate_size=40),
    dtype="float16",
    gguf="f16",
)
QWEN3_MOE = Case(
    "qwen3-moe",
    decoder("qwen3_moe", "Qwen3MoeForCausalLM", **QWEN_EXPERTS, head_dim=16, norm_topk_prob=True),
    dtype="float16",
    gguf="f16",
)
# The GGUF converter writes this epsilon whatever the config says.
OLMOE = Case(
    "olmoe",
    decoder("olmoe", "OlmoeForCausalLM", **EXPERTS, num_experts=8, rms_norm_eps=1e-5),
    dtype="float16",
    gguf="f16",
)
EXPERT_CASES = [
    MIXTRAL,
    Case("granite-moe", GRANITE_MOE, gguf="f16"),
    QWEN2_MOE,
    QWEN2_MOE.variant("renormalized", norm_topk_prob=True),
    QWEN2_MOE.variant("window", use_sliding_window=True, sliding_window=20),
    QWEN3_MOE,
    Case(
        "qwen3-moe-odd-counts",
        QWEN3_MOE.config | {"num_attention_heads": 14, "head_dim": 8, "num_experts": 5},
    ),
    QWEN3_MOE.variant("raw-scores", norm_topk_prob=False),
    replace(
        QWEN3_MOE.variant("default-scores"), config=without(QWEN3_MOE.config, "norm_topk_prob")
    ),
    Case(
        "qwen3-moe-dense-layers",
        QWEN3_MOE.config
        | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
        dtype="float16",
    ),
    OLMOE,
]

CASES = [
    *EXPERT_CASES,
    LLAMA,
    LLAMA.variant("linear", rope_scaling={"type": "linear", "factor": 4.0}),
    replace(LLAMA.variant("llama3", gguf="f16", rope_scaling=LLAMA3_ROPE), gguf_split=True),
    LLAMA.variant("yarn", gguf="f16", rope_scaling=YARN),
    LLAMA.variant("yarn-tuned", gguf="f16", rope_scaling=TUNED_YARN),
    LLAMA.variant("yarn-mscale", rope_scaling=YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}),
    LLAMA.variant("nested-rope", rope_parameters=LLAMA3_ROPE | {"rope_theta": 300.0}),
    Case(
        "llama-wide-heads",
        decoder("llama", "LlamaForCausalLM", head_dim=32, tie_word_embeddings=True),
        gguf="f16",
    ),
    LLAMA.variant("q8_0", gguf="q8_0"),
    MISTRAL,
    QWEN2,
    QWEN2.variant("window", use_sliding_window=True),
    QWEN3,
    QWEN3.variant("q8_0", gguf="q8_0"),
    GEMMA3,
    GEMMA3.variant(
        "layer-types",
        query_pre_attn_scalar=40,
        layer_types=["full_attention", "sliding_attention"] * 3,
        rope_scaling=None,
        rope_parameters={
            "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        },
    ),
    Case("gemma3-with-vision", GEMMA3_WITH_VISION),
    PHI3,
    PHI3.variant("longrope", gguf="f16", partial_rotary_factor=0.75, rope_scaling=LONGROPE),
    Case("granite", GRANITE, gguf="f16"),
    GPT2,
    GPT2.variant("layer-scaled", scale_attn_weights=False, scale_attn_by_inverse_layer_idx=True),
    Case("lfm2", without(LFM2, "rms_norm_eps", "intermediate_size"), gguf="f16"),
    Case(
        "lfm2-biased",
        without(LFM2, "rms_norm_eps", "layer_types", "rope_theta")
        | {"num_hidden_layers": 2, "full_attn_idxs": [1], "conv_bias": True, "conv_L_cache": 4},
    ),
]

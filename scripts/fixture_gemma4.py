"""Tiny models of Gemma 4's three forms: dense, MoE, and with per-layer embeddings."""

import re

from fixture_cases import Case, Config, decoder, without
from fixture_layouts import Tensors, copy_of

SLIDING, FULL = "sliding_attention", "full_attention"
DAMPED = re.compile(r"\.(k_norm|post_per_layer_input_norm|post_feedforward_layernorm)\.")

DENSE = without(decoder("gemma4_text", "Gemma4ForCausalLM"), "rope_theta") | {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, FULL, FULL],
    "sliding_window": 20,
    "head_dim": 8,
    "global_head_dim": 16,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 4.0,
    "use_bidirectional_attention": "vision",
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 500.0},
        SLIDING: {"rope_type": "default", "rope_theta": 50.0},
    },
}
# Its heads are stated as transformers saves them, and not as Google publishes them.
MOE = without(DENSE, "global_head_dim", "num_global_key_value_heads") | {
    "num_hidden_layers": 2,
    "layer_types": [SLIDING, FULL],
    "per_layer_config": {"1": {"head_dim": 16, "num_key_value_heads": 1}},
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 3,
    "moe_intermediate_size": 8,
}
# The last two layers take the keys and values of the two before them.
PER_LAYER = DENSE | {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
    "num_global_key_value_heads": None,
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 6,
    "vocab_size_per_layer_input": 101,
}


def wrapped(text: Config) -> Config:
    """The config of a checkpoint that could also hold encoders for vision and audio."""
    return {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "model_type": "gemma4",
        "eos_token_id": 2,
        "text_config": without(text, "architectures"),
    }


def damped(tensors: Tensors) -> Tensors:
    """Unscaled scores, and a norm after each sublayer, would magnify the KV cache's rounding."""
    return {name: it / 4 if DAMPED.search(name) else it for name, it in tensors.items()}


def with_unused_keys_and_values(tensors: Tensors) -> Tensors:
    """The published checkpoints hold these for the layers that share another's."""
    for own, shared in ((1, 3), (2, 4)):
        old, new = (f"model.language_model.layers.{layer}.self_attn." for layer in (own, shared))
        for module in ("k_proj", "v_proj", "k_norm"):
            tensors |= copy_of(tensors, old + module, new + module)
    return damped(tensors)


GEMMA4 = [
    Case("gemma4", wrapped(DENSE), dtype="float16", gguf="f16", layout=damped),
    Case("gemma4-moe", MOE, dtype="float16", gguf="f16", layout=damped),
    Case(
        "gemma4-per-layer",
        wrapped(PER_LAYER),
        dtype="float16",
        gguf="f16",
        layout=with_unused_keys_and_values,
    ),
]

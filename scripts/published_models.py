"""The settings of published models that are too large to test with, for `check_published.py`."""

from dataclasses import replace

from fixture_cases import Case, Config
from fixture_multimodal import with_published_layers, with_transposed_experts, wrapped


def sizes(layers: int, hidden: int, ffn: int, heads: int, kv_heads: int, vocabulary: int) -> Config:
    """The sizes that every family states."""
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
    }


MISTRAL_SMALL = sizes(40, 5120, 32768, 32, 8, 131072) | {
    "model_type": "mistral",
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e9,
    "sliding_window": None,
}
QWEN3_VL = sizes(36, 4096, 12288, 32, 8, 151936) | {
    "model_type": "qwen3_vl_text",
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-6,
    "rope_theta": 5e6,
    "rope_scaling": {
        "rope_type": "default",
        "mrope_section": [24, 20, 20],
        "mrope_interleaved": True,
    },
}
QWEN3_VL_MOE = {
    **QWEN3_VL,
    **sizes(94, 4096, 12288, 64, 4, 151936),
    "model_type": "qwen3_vl_moe_text",
    "moe_intermediate_size": 1536,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
# The RoPE that its class has by default is the published one.
MINISTRAL = sizes(34, 4096, 14336, 32, 8, 131072) | {"model_type": "ministral3"}
MLA = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "rms_norm_eps": 1e-5}
SIGMOID_MOE = {"first_k_dense_replace": 1, "n_shared_experts": 1, "n_group": 1, "topk_group": 1}
GLM_FLASH = sizes(47, 2048, 10240, 20, 20, 154880) | {
    **MLA,
    **SIGMOID_MOE,
    "model_type": "glm4_moe_lite",
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "rope_theta": 1e6,
    "moe_intermediate_size": 1536,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 1.8,
}
KIMI = sizes(61, 7168, 18432, 64, 64, 163840) | {
    **MLA,
    **SIGMOID_MOE,
    "model_type": "kimi_k2",
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "max_position_embeddings": 262144,
    "rope_theta": 5e4,
    "rope_scaling": {
        "type": "yarn",
        "factor": 64.0,
        "original_max_position_embeddings": 4096,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
    "moe_intermediate_size": 2048,
    "n_routed_experts": 384,
    "num_experts_per_tok": 8,
    "routed_scaling_factor": 2.827,
}
MINIMAX = sizes(62, 3072, 1536, 48, 8, 200064) | {
    "model_type": "minimax_m2",
    "head_dim": 128,
    "rotary_dim": 64,
    "rope_theta": 5e6,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
}


def multimodal(name: str, model_type: str, text: Config) -> Case:
    """A model with an LM head of its own, beside a tiny vision encoder."""
    return Case(name, wrapped(model_type, text, tie_word_embeddings=False), has_vision=True)


PUBLISHED = [
    multimodal("mistral-small-3.2", "mistral3", MISTRAL_SMALL),
    multimodal("qwen3-vl-8b", "qwen3_vl", QWEN3_VL),
    multimodal("ministral-3-8b", "mistral3", MINISTRAL),
    replace(
        multimodal("qwen3-vl-235b", "qwen3_vl_moe", QWEN3_VL_MOE), layout=with_transposed_experts
    ),
    replace(multimodal("kimi-k2.5", "kimi_k25", KIMI), layout=with_published_layers),
    Case("glm-4.7-flash", GLM_FLASH),
    Case("minimax-m2", MINIMAX),
]

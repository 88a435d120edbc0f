"""Tiny models of the families whose real checkpoints are too large to test with.

They are F16, whose activations are not rounded: rounding can flip a router's near tie.
"""

from fixture_cases import YARN, Case, decoder, without
from fixture_layouts import (
    beside_vision,
    block_fp8,
    mxfp4_experts,
    with_prediction_layer,
    with_prediction_module,
)

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_experts_per_tok": 2}

GPT_OSS = Case(
    "gpt-oss",
    decoder("gpt_oss", "GptOssForCausalLM", **SMALL)
    | {
        "hidden_size": 64,
        "head_dim": 8,
        "num_local_experts": 3,
        "sliding_window": 20,
        "rope_scaling": YARN | {"truncate": False},
        "quantization_config": {
            "quant_method": "mxfp4",
            "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router"],
        },
    },
    dtype="float16",
    gguf="f16",
    layout=mxfp4_experts,
)

GROUPED_EXPERTS = SMALL | {
    "moe_intermediate_size": 8,
    "n_routed_experts": 9,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
}
DEEPSEEK = Case(
    "deepseek-v3",
    decoder("deepseek_v3", "DeepseekV3ForCausalLM", **GROUPED_EXPERTS)
    | {
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
        "q_lora_rank": 24,
        "kv_lora_rank": 20,
        "qk_nope_head_dim": 12,
        "qk_rope_head_dim": 8,
        "v_head_dim": 10,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 2.0},
    },
    dtype="float16",
    gguf="f16",
    layout=with_prediction_layer,
)
ONE_GROUP = {"n_group": 1, "topk_group": 1, "num_nextn_predict_layers": 0}
KIMI = DEEPSEEK.config | ONE_GROUP | {"model_type": "kimi_k2", "q_lora_rank": None}
# One dense layer, in which each head's matrices are whole blocks of Q8_0.
DEEPSEEK_Q8_0 = KIMI | dict.fromkeys(["kv_lora_rank", "qk_nope_head_dim", "v_head_dim"], 32)
DEEPSEEK_Q8_0 |= {"model_type": "deepseek_v3", "num_hidden_layers": 1, "rope_scaling": None}
# The least that has whole blocks. The latent's projection ends in part of one, as the real one does.
DEEPSEEK_FP8 = (
    DEEPSEEK.config
    | ONE_GROUP
    | dict.fromkeys(["hidden_size", "moe_intermediate_size", "q_lora_rank", "kv_lora_rank"], 128)
    | dict.fromkeys(["qk_nope_head_dim", "v_head_dim"], 128)
    | dict.fromkeys(["num_attention_heads", "num_key_value_heads", "n_routed_experts"], 2)
    | dict.fromkeys(["num_hidden_layers", "num_experts_per_tok", "n_shared_experts"], 1)
    | {
        "first_k_dense_replace": 0,
        "tie_word_embeddings": True,
        "quantization_config": {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
        },
    }
)

GLM = decoder("glm4_moe", "Glm4MoeForCausalLM", **GROUPED_EXPERTS) | {
    "head_dim": 16,
    "partial_rotary_factor": 0.5,
    "attention_bias": True,
    "use_qk_norm": True,
}

# As published it names no scoring function, so its GGUF has no `expert_gating_func`.
GLM_LITE = without(DEEPSEEK.config, "scoring_func", "rope_scaling") | {
    "architectures": ["Glm4MoeLiteForCausalLM"],
    "model_type": "glm4_moe_lite",
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "partial_rotary_factor": 1.0,
}
MINIMAX = decoder("minimax_m2", "MiniMaxM2ForCausalLM", **SMALL) | {
    "intermediate_size": 8,
    "head_dim": 16,
    "rotary_dim": 8,
    "num_local_experts": 5,
    "attn_type_list": [1, 1],
    "qk_norm_type": "per_layer",
    "scoring_func": "sigmoid",
    "shared_intermediate_size": 0,
    "use_qk_norm": True,
    "use_routing_bias": True,
}

HYBRID = SMALL | {
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "head_dim": 16,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 6,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 10,
}
SHARED_EXPERT = {
    "num_experts": 4,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 12,
}
QWEN3_NEXT = decoder("qwen3_next", "Qwen3NextForCausalLM", **HYBRID, **SHARED_EXPERT)


def qwen3_5(name: str, model_type: str, architecture: str, **fields: object) -> Case:
    """A model whose settings are nested beside those of a vision encoder."""
    text = decoder(f"{model_type}_text", "", **HYBRID) | fields
    text["layer_types"] = ["linear_attention", "linear_attention", "full_attention"]
    text["rope_parameters"] = {
        "rope_type": "default",
        "rope_theta": 1000.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    }
    config = {
        "architectures": [architecture],
        "model_type": model_type,
        "eos_token_id": 2,
        "text_config": without(text, "architectures", "rope_theta"),
        "vision_config": {"depth": 1, "hidden_size": 32},
    }
    return Case(name, config, dtype="float16", gguf="f16", layout=beside_vision)


GIANTS = [
    GPT_OSS,
    DEEPSEEK,
    Case("deepseek-v3-fp8", DEEPSEEK_FP8, dtype="float16", layout=block_fp8),
    Case("deepseek-v3-q8_0", DEEPSEEK_Q8_0, dtype="float16", gguf="q8_0"),
    Case("kimi-k2", KIMI, dtype="float16", gguf="f16"),
    Case("glm4-moe", GLM, dtype="float16", gguf="f16", layout=with_prediction_layer),
    Case("glm4-moe-lite", GLM_LITE, dtype="float16", gguf="f16", layout=with_prediction_layer),
    Case("minimax-m2", MINIMAX, dtype="float16", gguf="f16"),
    Case("qwen3-next", QWEN3_NEXT, dtype="float16", gguf="f16", layout=with_prediction_module),
    qwen3_5("qwen3.5", "qwen3_5", "Qwen3_5ForConditionalGeneration"),
    qwen3_5("qwen3.5-moe", "qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", **SHARED_EXPERT),
]

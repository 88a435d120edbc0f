"""Tiny models of DeepSeek-V3.2 and GLM-5, whose indexers choose 5 of up to 70 positions.

The KV cache rounds, which would flip a near tie between the last position that is chosen and the
first that is not. Each seed is one of few that leave those two far apart in every row.
"""

from functools import partial

from fixture_cases import Case, without
from fixture_giants import DEEPSEEK, DEEPSEEK_FP8, GLM_LITE
from fixture_layouts import block_fp8, with_prediction_layer

INDEXER = {"index_n_heads": 10, "index_head_dim": 12, "index_topk": 5}
GLM_TYPE = {"architectures": ["GlmMoeDsaForCausalLM"], "model_type": "glm_moe_dsa"}

V32 = DEEPSEEK.config | INDEXER | {"n_routed_experts": 6}
V32 |= {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32"}
GLM = without(GLM_LITE, "rope_theta") | INDEXER | GLM_TYPE
GLM |= {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 2,
    "indexer_types": ["full", "full", "shared"],
    "indexer_rope_interleave": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0},
}
# As in the real one, the heads of `kv_b_proj` start and end within its blocks of scales.
GLM_FP8 = without(DEEPSEEK_FP8, "rope_scaling") | INDEXER | GLM_TYPE
GLM_FP8 |= {
    "first_k_dense_replace": 1,
    "intermediate_size": 128,
    "qk_nope_head_dim": 96,
    "v_head_dim": 64,
}
GLM_FP8_LAYOUT = partial(block_fp8, modules=r"(?<!weights)_proj|wq_b|wk")

HALF = partial(Case, dtype="float16")
SPARSE = [
    HALF("deepseek-v32", V32, gguf="f16", layout=with_prediction_layer, seed=289),
    HALF("glm-moe-dsa", GLM, gguf="f16", seed=79),
    HALF("glm-moe-dsa-fp8", GLM_FP8, layout=GLM_FP8_LAYOUT, seed=4),
]

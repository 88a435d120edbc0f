"""Tiny multimodal models, of which only the text is run. transformers names their tensors."""

from collections.abc import Callable

import torch
from fixture_cases import Case, Config, decoder, without
from fixture_giants import KIMI, SMALL
from fixture_layouts import Tensors

ENCODER = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 2}
ONE_LAYER = ENCODER | {"num_hidden_layers": 1, "num_attention_heads": 1}
PIXTRAL = ONE_LAYER | {"model_type": "pixtral", "head_dim": 8, "image_size": 4}
QWEN_VISION = ENCODER | {
    "depth": 1,
    "num_heads": 1,
    "out_hidden_size": 32,
    "num_position_embeddings": 4,
    "spatial_merge_size": 1,
    "deepstack_visual_indexes": [0],
}
VISION: dict[str, tuple[str, Config]] = {
    "mistral3": (
        "Mistral3ForConditionalGeneration",
        {"vision_config": PIXTRAL, "image_token_index": 0},
    ),
    "qwen3_vl": ("Qwen3VLForConditionalGeneration", {"vision_config": QWEN_VISION}),
    "qwen3_vl_moe": ("Qwen3VLMoeForConditionalGeneration", {"vision_config": QWEN_VISION}),
    "kimi_k25": (
        "KimiK25ForConditionalGeneration",
        {
            "vision_config": ONE_LAYER | {"pos_emb_height": 2, "pos_emb_width": 2},
            "projection_hidden_size": 8,
        },
    ),
}
"""For each `model_type`, its class and the least that makes its vision encoder."""


def wrapped(model_type: str, text: Config, **fields: object) -> Config:
    """The config of a multimodal model around the language model `text`."""
    architecture, vision = VISION[model_type]
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "eos_token_id": 2,
        "text_config": without(text, "architectures"),
        **vision,
        **fields,
    }


def case(name: str, config: Config, layout: Callable[[Tensors], Tensors] | None = None) -> Case:
    """A multimodal case, in both formats."""
    return Case(name, config, dtype="float16", gguf="f16", layout=layout, has_vision=True)


def with_own_head(tensors: Tensors) -> Tensors:
    """Mistral Small 3 has an LM head, although its config leaves the embeddings tied by default."""
    embedding = next(tensor for name, tensor in tensors.items() if "embed_tokens" in name)
    noise = torch.randn(embedding.shape, generator=torch.Generator().manual_seed(0))
    head = noise / embedding.shape[1] ** 0.5
    return tensors | {"language_model.lm_head.weight": head.to(embedding.dtype)}


def with_published_layers(tensors: Tensors) -> Tensors:
    """transformers saves Kimi K2.5's text layers as `blocks`, the name of its vision encoder's."""
    return {
        name.replace("language_model.model.blocks.", "language_model.model.layers."): tensor
        for name, tensor in tensors.items()
    }


def with_transposed_experts(tensors: Tensors) -> Tensors:
    """Qwen3-VL-MoE is published with each expert's matrices `[K, N]`."""
    return {
        name: tensor.mT.contiguous() if ".experts." in name else tensor
        for name, tensor in tensors.items()
    }


DENSE = without(SMALL, "num_experts_per_tok") | {"head_dim": 16}
MISTRAL = decoder("mistral", "", **DENSE, sliding_window=None)
M_ROPE = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
QWEN = decoder("qwen3_vl_text", "", **DENSE, rope_scaling=M_ROPE)
# No matrix may be square: transformers transposes only what does not fit as it is.
QWEN_MOE = QWEN | {
    "model_type": "qwen3_vl_moe_text",
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "norm_topk_prob": True,
}
SCALED_QUERIES = {
    "rope_type": "yarn",
    "rope_theta": 1000.0,
    "factor": 32.0,
    "original_max_position_embeddings": 16,
    "mscale": 1.0,
    "mscale_all_dim": 2.0,
    "llama_4_scaling_beta": 0.5,
}
MINISTRAL = without(decoder("ministral3", "Ministral3ForCausalLM", **DENSE), "rope_theta") | {
    "rope_parameters": SCALED_QUERIES
}
# Devstral 2 switches both off with a 0.
UNSCALED = SCALED_QUERIES | {"mscale_all_dim": 0.0, "llama_4_scaling_beta": 0.0}
TIED_MINISTRAL = MINISTRAL | {"tie_word_embeddings": True, "rope_parameters": UNSCALED}
KIMI_TEXT = KIMI | {"n_routed_experts": 4, "q_lora_rank": 24}
KIMI_K25 = wrapped("kimi_k25", KIMI_TEXT, tie_word_embeddings=False)

MULTIMODAL = [
    case("mistral3", wrapped("mistral3", MISTRAL), with_own_head),
    case("qwen3-vl", wrapped("qwen3_vl", QWEN, tie_word_embeddings=True)),
    case("qwen3-vl-moe", wrapped("qwen3_vl_moe", QWEN_MOE), with_transposed_experts),
    Case("ministral3", MINISTRAL, dtype="float16", gguf="f16"),
    case("mistral3-ministral3", wrapped("mistral3", TIED_MINISTRAL)),
    case("kimi-k25", KIMI_K25, with_published_layers),
]

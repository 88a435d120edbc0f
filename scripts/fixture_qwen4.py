"""Tiny models of Qwen3.8-Flash-Next: as it is published, and as transformers saves its text."""

import torch
from fixture_cases import Case, decoder, without
from fixture_giants import HYBRID, SHARED_EXPERT
from fixture_layouts import Tensors, beside_vision, copy_of

EOS = 97
"""It is among the fixtures' tokens, so some n-grams end at it."""
INDEXER_SEED = 2792
"""At every position, the last group that the indexer takes scores well above the next."""

TEXT = without(decoder("qwen4_exp_text", "Qwen4ExpForCausalLM"), "rope_theta") | {
    **without(HYBRID, "full_attention_interval", "intermediate_size"),
    **SHARED_EXPERT,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1000.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
    "mtp_num_hidden_layers": 1,
    "output_gate_type": "sigmoid",
    "hc_count": 3,
    "hc_lowrank": 6,
    "indexer_n_heads": 6,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 12,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "ple_embed_dim": 32,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "make_ngram_vocab_size_divisible_by": 16,
    "split_ngram_parts": 3,
    "eos_token_id": EOS,
}
PUBLISHED = {
    "architectures": ["Qwen4ExpForConditionalGeneration"],
    "model_type": "qwen4_exp",
    "eos_token_id": EOS,
    "text_config": without(TEXT, "architectures"),
    "vision_config": {"depth": 1, "hidden_size": 32},
}
# Two tables with longer n-grams, the default gate, and a budget that holds every group.
SAVED_ALONE = without(TEXT, "output_gate_type") | {
    "layer_types": ["linear_attention", "linear_attention", "indexed_attention"],
    "hc_count": 2,
    "indexer_n_heads": 1,
    "indexer_budget": 72,
    "indexer_compress_ratio": 2,
    "ple_layer_ids": [1, 2],
    "ple_embed_dim": 15,
    "ple_conv_kernel_size": 2,
    "ngram_size": 4,
    "heads_per_ngram": 1,
    "split_ngram_parts": 1,
    "seed": 7,
    "eos_token_id": [EOS, 2],
}


def amplified(tensors: Tensors) -> Tensors:
    """The streams' gates would stay nearly constant, and they halve what the head reads."""
    weak = ("input_mix_weight_down.weight", "block_inject_weight.weight", "lm_head.weight")
    return {name: 3 * it if name.endswith(weak) else it for name, it in tensors.items()}


def as_published(tensors: Tensors) -> Tensors:
    """Beside a vision encoder and a module for multi-token prediction."""
    tensors = beside_vision(amplified(tensors))
    name = "model.language_model.layers.2.self_attn.indexer.index_qk_proj.weight"
    noise = torch.randn(tensors[name].shape, generator=torch.Generator().manual_seed(INDEXER_SEED))
    tensors[name] = (noise / noise.shape[1] ** 0.5).to(tensors[name].dtype)
    norm = "model.language_model.hyper_connection_mixer.hc_norm."
    return (
        tensors
        | copy_of(tensors, norm, "mtp.hyper_connection_mixer.hc_norm.")
        | copy_of(tensors, norm, "model.visual.merger.norm.")
    )


QWEN4 = [
    Case("qwen4-exp", PUBLISHED, dtype="float16", gguf="f16", layout=as_published),
    Case("qwen4-exp-text", SAVED_ALONE, dtype="float16", layout=amplified),
]

"""Checks Gemma 4 at its published sizes, as `check_published.py` does the other families.

    python scripts/check_gemma4.py FOREBAY SCRATCH [--no-token] [MODEL ...]

Its layers differ in shape, so every tensor's comes from transformers' own model, cut or whole. The
cut one has a window that the prompt passes. SCRATCH needs 2 GB, and file holes.
"""

import copy
import json
from functools import partial
from pathlib import Path
from typing import Any

import torch
from check_published import (
    NOISE,
    Shapes,
    difference,
    fill_with_noise,
    fp32_logits,
    main,
    write_sparse,
)
from fixture_cases import Config
from fixture_gemma4 import FULL, SLIDING
from safetensors.torch import load_file, save_file
from transformers import Gemma4ForCausalLM, Gemma4TextConfig
from transformers.initialization import no_init_weights

LARGE: Config = {
    "model_type": "gemma4_text",
    "vocab_size": 262144,
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
}
PUBLISHED: dict[str, Config] = {
    "31b": {
        **LARGE,
        "num_hidden_layers": 60,
        "hidden_size": 5376,
        "intermediate_size": 21504,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "num_global_key_value_heads": 4,
    },
    "26b-a4b": {
        **LARGE,
        "num_hidden_layers": 30,
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
    "e2b": {
        "model_type": "gemma4_text",
        "vocab_size": 262144,
        "final_logit_softcapping": 30.0,
        "num_hidden_layers": 35,
        "layer_types": ([SLIDING] * 4 + [FULL]) * 7,
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
    },
}


def cut(config: Config) -> Config:
    """One layer of each kind, three experts and a small vocabulary."""
    shared = 2 if "num_kv_shared_layers" in config else 0
    experts = {"num_experts": 3, "top_k_experts": 2} if "num_experts" in config else {}
    return {
        **config,
        **experts,
        "num_hidden_layers": 2 + shared,
        "layer_types": [SLIDING, FULL] * (1 + shared // 2),
        "num_kv_shared_layers": shared,
        "sliding_window": 20,
        "vocab_size": 1001,
        "vocab_size_per_layer_input": 1001,
    }


def build(config: Config) -> Any:
    """transformers' model, with weights that are not set."""
    with no_init_weights():
        fields = copy.deepcopy(config) | {"attn_implementation": "eager"}
        return Gemma4ForCausalLM(Gemma4TextConfig.from_dict(fields))


def write_settings(config: Config, folder: Path) -> dict[str, Shapes]:
    """Writes all but the weights, and returns their shapes, in a shard for each matrix."""
    with torch.device("meta"):
        tensors = build(config).state_dict()
    shards: dict[str, Shapes] = {}
    for number, (name, tensor) in enumerate(tensors.items()):
        if name != "lm_head.weight":
            shard = f"{number if tensor.ndim > 1 else 'vectors'}.safetensors"
            shards.setdefault(shard, {})[name] = list(tensor.shape)
    folder.mkdir()
    weight_map = {name: shard for shard, shapes in shards.items() for name in shapes}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config))
    return shards


def random_tensor(name: str, shape: list[int]) -> torch.Tensor:
    """F16 values that keep activations, and the unscaled scores of attention, near unit size."""
    tensor = torch.empty(shape, dtype=torch.float16)
    fill_with_noise(tensor, int(torch.randint(len(NOISE), [])))
    if len(shape) > 1:
        return tensor.mul_(shape[-1] ** -0.5)
    return tensor.mul_(0.2).add_(1.0).mul_(shape[0] ** -0.5 if "k_norm" in name else 1.0)


def reference(config: Config, folder: Path, tokens: list[int]) -> torch.Tensor:
    """The logits of transformers in FP32. Its matrices stay in their files."""
    model = build(config)
    tensors: dict[str, torch.Tensor] = {}
    for shard in folder.glob("*.safetensors"):
        tensors |= load_file(shard)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    model.load_state_dict(tensors, assign=True)
    return fp32_logits(model, tokens)


def prepare(binary: Path, name: str, folder: Path) -> float:
    """Writes a model's stand-in to `folder/full`. Returns by how much its cut form is off."""
    config = cut(PUBLISHED[name])
    small, full = folder / "cut", folder / "full"
    for shard, shapes in write_settings(config, small).items():
        save_file({key: random_tensor(key, it) for key, it in shapes.items()}, small / shard)
    off = difference(binary, small, partial(reference, config, small))
    for shard, shapes in write_settings(PUBLISHED[name], full).items():
        write_sparse(full / shard, shapes)
    return off


if __name__ == "__main__":
    torch.manual_seed(0)
    main("Gemma 4 at its published sizes", list(PUBLISHED), prepare)

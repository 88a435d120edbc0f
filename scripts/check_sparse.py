"""Checks DeepSeek-V3.2 and GLM-5.2 at their published sizes, as `check_published.py` does others.

    python scripts/check_sparse.py FOREBAY SCRATCH [--no-token] [MODEL ...]

The cut model's indexer has a budget that the prompt passes. The stand-in is FP8, as both are
published. SCRATCH needs 2 GB, and file holes.
"""

import copy
import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from check_published import (
    Shapes,
    difference,
    fill_with_noise,
    fp32_logits,
    main,
    write_index,
    write_sparse_shards,
)
from fixture_cases import Config
from fixture_layouts import FP8_BLOCK
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.initialization import no_init_weights

IN_FP8 = re.compile(r"((?<!weights)_proj(_with_mqa)?|wq_b|wk)\.weight$")
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [FP8_BLOCK, FP8_BLOCK]}
SHARED = {
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
}
# What is left out has the published value by default, both in transformers and in Forebay.
PUBLISHED: dict[str, Config] = {
    "deepseek-v3.2": {
        **SHARED,
        "model_type": "deepseek_v32",
        "num_hidden_layers": 61,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_attention_heads": 128,
        "vocab_size": 129280,
        "rope_scaling": {
            "type": "yarn",
            "factor": 40.0,
            "original_max_position_embeddings": 4096,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    },
    "glm-5.2": {
        **SHARED,
        "model_type": "glm_moe_dsa",
        "num_hidden_layers": 78,
        "hidden_size": 6144,
        "intermediate_size": 12288,
        "num_attention_heads": 64,
        "vocab_size": 154880,
        "max_position_embeddings": 1 << 20,
        "rope_parameters": {"rope_type": "default", "rope_theta": 8e6},
        "index_topk_freq": 4,
        "index_skip_topk_offset": 3,
    },
}


def cut(config: Config) -> Config:
    """A dense layer, then one of three experts that shares its indexer if the family can."""
    return config | {
        "num_hidden_layers": 2,
        "first_k_dense_replace": 1,
        "n_routed_experts": 3,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "vocab_size": 1001,
        "index_topk": 16,
        "index_skip_topk_offset": 1,
    }


def build(config: Config) -> Any:
    """transformers' model, with weights that are not set."""
    with no_init_weights():
        return AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**copy.deepcopy(config)),
            attn_implementation="eager",
            experts_implementation="eager",
        )


def shapes_of(config: Config) -> Shapes:
    """The tensors as transformers holds them, with each layer's experts in two."""
    with torch.device("meta"):
        return {name: list(tensor.shape) for name, tensor in build(config).state_dict().items()}


def write_cut(config: Config, folder: Path) -> None:
    """Saves F16 weights that keep activations near unit size, each in a shard of its own."""
    folder.mkdir()
    shards = {}
    for number, (name, shape) in enumerate(shapes_of(config).items()):
        tensor = torch.empty(shape, dtype=torch.float16)
        fill_with_noise(tensor, 7919 * number)
        if len(shape) > 1:
            tensor.mul_(0.3 if "embed_tokens" in name else shape[-1] ** -0.5)
        else:
            tensor.mul_(0.2).add_(1.0 if name.endswith("norm.weight") else 0.0)
        shards[name] = f"{number}.safetensors"
        save_file({name: tensor}, folder / shards[name])
    write_index(folder, shards)
    (folder / "config.json").write_text(json.dumps(config))


def reference(config: Config, folder: Path, tokens: list[int]) -> torch.Tensor:
    """The logits of transformers in FP32. Its matrices stay in their files."""
    model = build(config)
    for shard in folder.glob("*.safetensors"):
        model.load_state_dict(load_file(shard), strict=False, assign=True)
    # The indexer rounds its input to the type of this weight.
    for name, module in model.named_modules():
        if name.endswith("weights_proj"):
            module.float()
    return fp32_logits(model, tokens)


def by_expert(shapes: Shapes) -> Iterator[tuple[str, list[int]]]:
    """The tensors as they are published, with three for each expert."""
    for name, shape in shapes.items():
        stem, fused, part = name.rpartition(".experts.")
        if not fused:
            yield name, shape
            continue
        modules = ["gate_proj", "up_proj"] if part == "gate_up_proj" else [part]
        experts, rows, columns = shape
        for expert in range(experts):
            for module in modules:
                yield f"{stem}.experts.{expert}.{module}.weight", [rows // len(modules), columns]


def write_stand_in(config: Config, folder: Path) -> None:
    """Writes the model at full size, with a shard for each layer."""
    shards: dict[str, Shapes] = {}
    types: dict[str, str] = {}
    for name, shape in by_expert(shapes_of(config)):
        layer = name.split(".")[2] if ".layers." in name else "outside"
        shard = shards.setdefault(f"{layer}.safetensors", {})
        shard[name] = shape
        if IN_FP8.search(name):
            shard[name + "_scale_inv"] = [-(-size // FP8_BLOCK) for size in shape]
            types |= {name: "F8_E4M3", name + "_scale_inv": "F32"}
    folder.mkdir()
    write_sparse_shards(folder, shards, types)
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": FP8}))


def prepare(binary: Path, name: str, folder: Path) -> float:
    """Writes a model's stand-in to `folder/full`. Returns by how much its cut form is off."""
    config, small = cut(PUBLISHED[name]), folder / "cut"
    write_cut(config, small)
    off = difference(binary, small, partial(reference, config, small))
    write_stand_in(PUBLISHED[name], folder / "full")
    return off


if __name__ == "__main__":
    main("DeepSeek-V3.2 and GLM-5.2 at their published sizes", list(PUBLISHED), prepare)

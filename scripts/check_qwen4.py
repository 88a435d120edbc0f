"""Checks Qwen3.8-Flash-Next at its published sizes, as `check_published.py` does other families.

    python scripts/check_qwen4.py FOREBAY SCRATCH [--no-token] [bf16] [fp8]

The cut model has a small n-gram table, and an indexer's budget that the prompt passes. In `fp8`
its table is FP8, and so are the stand-in's experts. SCRATCH needs 1 GB, and file holes.
"""

import copy
import json
import re
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import product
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
    write_index,
    write_sparse,
)
from fixture_cases import Config
from fixture_layouts import FP8_BLOCK, Tensors
from safetensors.torch import save_file
from transformers import Qwen4ExpForCausalLM, Qwen4ExpTextConfig
from transformers.initialization import no_init_weights

TABLE_SCALE = 2**-8
IN_FP8 = re.compile(r"(experts\.\d+\.\w+|shard_\d+)\.weight$")
LINEAR, FULL = "linear_attention", "full_attention"
PUBLISHED: Config = {
    "model_type": "qwen4_exp_text",
    "vocab_size": 248320,
    "eos_token_id": 248044,
    "max_position_embeddings": 262144,
    "hidden_size": 2560,
    "num_hidden_layers": 48,
    "layer_types": [LINEAR, LINEAR, LINEAR, FULL] * 12,
    "num_attention_heads": 24,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000000,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
    "linear_num_value_heads": 48,
    "output_gate_type": "sigmoid",
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "ple_embed_dim": 2560,
    "split_ngram_parts": 128,
}
CUT = PUBLISHED | {
    "vocab_size": 1001,
    "eos_token_id": 20,
    "num_hidden_layers": 2,
    "layer_types": [LINEAR, FULL],
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "indexer_budget": 16,
    "ple_layer_ids": [1],
    "ngram_vocab_size_base": 500,
}


def build(config: Config) -> Any:
    """transformers' model, with weights that are not set."""
    fields = copy.deepcopy(config) | {
        "attn_implementation": "eager",
        "experts_implementation": "eager",
    }
    with no_init_weights():
        return Qwen4ExpForCausalLM(Qwen4ExpTextConfig.from_dict(fields))


def as_published(config: Config, tensors: Tensors) -> dict[str, Tensors]:
    """The tensors under their published names, in a file for each layer."""
    files: dict[str, Tensors] = {}
    for name, tensor in tensors.items():
        layer = re.search(r"layers\.\d+", name)
        file = files.setdefault(f"{layer[0] if layer else 'rest'}.safetensors", {})
        nested = name.replace("model.", "model.language_model.", 1)
        if name.endswith("ngram_embedding.weight"):
            for index, shard in enumerate(tensor.chunk(config["split_ngram_parts"])):
                file[nested.replace(".weight", f".shard_{index}.weight")] = shard.clone()
            if tensor.dtype == torch.float8_e4m3fn:
                file[f"{nested}_scale"] = torch.tensor([TABLE_SCALE], dtype=torch.bfloat16)
        else:
            file[nested] = tensor
    return files


def write_settings(config: Config, files: Mapping[str, Iterable[str]], folder: Path) -> None:
    """Writes all but the weights."""
    write_index(folder, {name: file for file, names in files.items() for name in names})
    wrapped = {"model_type": "qwen4_exp", "text_config": config}
    (folder / "config.json").write_text(json.dumps(wrapped))


def random_tensor(name: str, like: torch.Tensor) -> torch.Tensor:
    """F16 values that keep activations near unit size. The hash's constants stay as they are."""
    if not like.is_floating_point():
        return like
    tensor = torch.empty(like.shape, dtype=torch.float16)
    fill_with_noise(tensor, int(torch.randint(len(NOISE), [])))
    if tensor.ndim == 1:
        return tensor.mul_(0.2).add_(1.0 if "linear_attn.norm" in name else 0.0)
    if re.search(r"embed_tokens|ngram_embedding", name):
        return tensor.mul_(0.3)
    scale = 4.0 if re.search(r"mix_weight_down|inject|lm_head", name) else 1.0
    return tensor.mul_(scale * like.shape[-1] ** -0.5)


def write_cut(is_fp8: bool, folder: Path) -> Any:
    """Saves the cut model, and returns it."""
    model = build(CUT)
    tensors = {name: random_tensor(name, it) for name, it in model.state_dict().items()}
    stored = dict(tensors)
    if is_fp8:
        table = next(name for name in tensors if name.endswith("ngram_embedding.weight"))
        stored[table] = (tensors[table] / TABLE_SCALE).to(torch.float8_e4m3fn)
        tensors[table] = stored[table].half() * TABLE_SCALE
    model.load_state_dict(tensors, assign=True)
    files = as_published(CUT, stored)
    for file, held in files.items():
        save_file(held, folder / file)
    write_settings(CUT, files, folder)
    return model


def with_fp8_experts(shapes: Shapes) -> Shapes:
    """A tensor for each matrix of each expert, and one for the scales of its blocks."""
    for name in [name for name in shapes if name.endswith("experts.down_proj")]:
        stem = name.removesuffix("down_proj")
        experts, hidden, size = shapes.pop(name)
        del shapes[stem + "gate_up_proj"]
        parts = {"gate": [size, hidden], "up": [size, hidden], "down": [hidden, size]}
        for expert, (part, shape) in product(range(experts), parts.items()):
            weight = f"{stem}{expert}.{part}_proj.weight"
            shapes[weight] = shape
            shapes[f"{weight}_scale_inv"] = [it // FP8_BLOCK for it in shape]
    return shapes


def write_stand_in(is_fp8: bool, folder: Path) -> None:
    """Writes the model at full size. The hash's constants are left to follow from its config."""
    with torch.device("meta"):
        tensors = build(PUBLISHED).state_dict()
    floats = {name: it for name, it in tensors.items() if it.is_floating_point()}
    if is_fp8:
        table = next(name for name in floats if name.endswith("ngram_embedding.weight"))
        floats[table] = floats[table].to(torch.float8_e4m3fn)
    files: dict[str, Shapes] = {}
    for file, held in as_published(PUBLISHED, floats).items():
        shapes = {name: list(it.shape) for name, it in held.items()}
        files[file] = with_fp8_experts(shapes) if is_fp8 else shapes
        in_fp8 = filter(IN_FP8.search, files[file]) if is_fp8 else []
        write_sparse(folder / file, files[file], dict.fromkeys(in_fp8, "F8_E4M3"))
    write_settings(PUBLISHED, files, folder)


def prepare(binary: Path, name: str, folder: Path) -> float:
    """Writes the stand-in to `folder/full`. Returns by how much the cut model is off."""
    small, full = folder / "cut", folder / "full"
    small.mkdir()
    full.mkdir()
    off = difference(binary, small, partial(fp32_logits, write_cut(name == "fp8", small)))
    write_stand_in(name == "fp8", full)
    return off


if __name__ == "__main__":
    torch.manual_seed(0)
    main("Qwen3.8-Flash-Next at its published sizes", ["bf16", "fp8"], prepare)

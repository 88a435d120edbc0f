"""Checks DeepSeek-V4 at its published sizes, as `check_published.py` does the other families.

    python scripts/check_deepseek_v4.py FOREBAY SCRATCH [--no-token] [MODEL ...]

Both have DeepSeek's names and FP8 projections, and the stand-in has FP4 experts. The cut model's are
FP8, so that no activation is rounded, and its prompt passes its window, its groups and its indexer's
budget. SCRATCH needs 2 GB for Flash and 6 GB for Pro, and file holes.
"""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
from check_published import (
    EXPERTS,
    VOCABULARY,
    Shapes,
    difference,
    main,
    write_index,
    write_sparse_shards,
)
from fixture_cases import Case, Config
from fixture_layouts import FP8_BLOCK
from make_deepseek_v4_fixtures import (
    FP4_BLOCK,
    QUANTIZATION,
    published_name,
    quantize,
    random_tensor,
)
from make_fixtures import read_config
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion

QUANTIZED = re.compile(r"\.(wq_[ab]|attn\.wkv|wo_[ab]|w[123])\.weight")
IN_F32 = re.compile(r"hc_|sink|\.ape|\.bias")

FLASH: Config = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "vocab_size": 129280,
    "hidden_size": 4096,
    "num_hidden_layers": 43,
    "num_attention_heads": 64,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "index_topk": 512,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "n_routed_experts": 256,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 2048,
    "num_hash_layers": 3,
    "routed_scaling_factor": 1.5,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
}
PRO = FLASH | {
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "o_groups": 16,
    "index_topk": 1024,
    "compress_ratios": [128, 128, *[4, 128] * 29, 4, 0],
    "n_routed_experts": 384,
    "moe_intermediate_size": 3072,
    "routed_scaling_factor": 2.5,
}
PUBLISHED = {"flash": FLASH, "pro": PRO}


def cut(config: Config) -> Config:
    """One layer of each kind. Only the last routes by scores, so that few choices can be close."""
    return config | {
        "vocab_size": VOCABULARY,
        "num_hidden_layers": 3,
        "compress_ratios": [4, 128, 0],
        "compress_rate_hca": 16,
        "sliding_window": 20,
        "index_topk": 4,
        "n_routed_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "num_hash_layers": 2,
    }


def empty_model(config: Config) -> Any:
    """transformers' model, without memory for its tensors."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(
            read_config(Case("", config)), experts_implementation="eager"
        )


def shapes_of(config: Config) -> Shapes:
    """The shapes of the weights, by DeepSeek's names."""
    model = empty_model(config)
    saved = revert_weight_conversion(model, model.state_dict())
    return {published_name(name): list(tensor.shape) for name, tensor in saved.items()}


def write_config(config: Config, folder: Path) -> None:
    """Starts a checkpoint."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": QUANTIZATION}))


def write_cut(config: Config, folder: Path, decoded: Path) -> None:
    """Writes random weights, and to `decoded` their values in F16, which holds them exactly."""
    write_config(config, folder)
    decoded.mkdir()
    (decoded / "config.json").write_text(json.dumps(config))
    stored_in: dict[str, str] = {}
    decoded_in: dict[str, str] = {}
    for number, (name, shape) in enumerate(shapes_of(config).items()):
        values = random_tensor(name, shape, EXPERTS)
        if values.is_floating_point():
            values = values.half()
        stored = {name: values}
        if QUANTIZED.search(name):
            stored, values = quantize(name, values, is_fp4=False)
            values = values.half()
        shard = f"{number}.safetensors"
        save_file(stored, folder / shard)
        save_file({name: values}, decoded / shard, metadata={"format": "pt"})
        stored_in |= dict.fromkeys(stored, shard)
        decoded_in[name] = shard
    write_index(folder, stored_in)
    write_index(decoded, decoded_in)


def reference(folder: Path, tokens: list[int]) -> torch.Tensor:
    """The logits of transformers in FP32. Each module is widened only while it runs."""
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float16, experts_implementation="eager"
    )

    def widen(module: Any, _inputs: Any) -> None:
        for parameter in module.parameters(recurse=False):
            parameter.data = parameter.data.float()

    def free(module: Any, _inputs: Any, _outputs: Any) -> None:
        for parameter in module.parameters(recurse=False):
            parameter.data = torch.empty(0)

    for module in model.modules():
        module.register_forward_pre_hook(widen)
        module.register_forward_hook(free)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0]


def as_stored(name: str, shape: list[int]) -> dict[str, tuple[str, list[int]]]:
    """The types and shapes of DeepSeek's tensors for one weight."""
    if not QUANTIZED.search(name):
        dtype = "I64" if name.endswith("tid2eid") else "F32" if IN_F32.search(name) else "BF16"
        return {name: (dtype, shape)}
    rows, columns = shape
    scales = name.removesuffix("weight") + "scale"
    if ".experts." in name:
        return {
            name: ("I8", [rows, columns // 2]),
            scales: ("F8_E8M0", [rows, columns // FP4_BLOCK]),
        }
    return {name: ("F8_E4M3", shape), scales: ("F8_E8M0", [size // FP8_BLOCK for size in shape])}


def write_stand_in(config: Config, folder: Path) -> None:
    """Writes the model at full size, with a shard for each layer. Expert 0 repeats."""
    experts = config["n_routed_experts"]
    shards: dict[str, Shapes] = {}
    types = {}
    for name, shape in shapes_of(config | {"n_routed_experts": 1}).items():
        layer = name.split(".")[1] if name.startswith("layers.") else "ends"
        is_router = name.endswith(("gate.weight", "gate.bias")) and ".ffn." in name
        for expert in range(experts if ".experts." in name else 1):
            own = name.replace(".experts.0.", f".experts.{expert}.")
            stored = as_stored(own, [experts, *shape[1:]] if is_router else shape)
            for part, (dtype, size) in stored.items():
                shards.setdefault(f"{layer}.safetensors", {})[part] = size
                types[part] = dtype
    write_config(config, folder)
    write_sparse_shards(folder, shards, types)


def prepare(binary: Path, name: str, folder: Path) -> float:
    """Writes a model's stand-in to `folder/full`. Returns by how much its cut form is off."""
    write_cut(cut(PUBLISHED[name]), folder / "cut", folder / "decoded")
    off = difference(binary, folder / "cut", partial(reference, folder / "decoded"))
    write_stand_in(PUBLISHED[name], folder / "full")
    return off


if __name__ == "__main__":
    torch.manual_seed(0)
    main("DeepSeek-V4 at its published sizes", list(PUBLISHED), prepare)

"""Turns what transformers saves into what a publisher uploads."""

import re

import torch

Tensors = dict[str, torch.Tensor]

FP8_BLOCK = 128


def copy_of(tensors: Tensors, old: str, new: str) -> Tensors:
    """The tensors whose names start with `old`, renamed and filled with NaN: none may be read."""
    return {
        new + name.removeprefix(old): torch.full_like(tensor, torch.nan)
        for name, tensor in tensors.items()
        if name.startswith(old)
    }


def with_prediction_layer(tensors: Tensors) -> Tensors:
    """DeepSeek and GLM put multi-token prediction in a layer after the last."""
    layers = 1 + max(int(name.split(".")[2]) for name in tensors if ".layers." in name)
    extra = f"model.layers.{layers}."
    return (
        tensors
        | copy_of(tensors, f"model.layers.{layers - 1}.", extra)
        | copy_of(tensors, "model.norm.", extra + "enorm.")
    )


def with_prediction_module(tensors: Tensors) -> Tensors:
    """Qwen keeps multi-token prediction in a module of its own."""
    return (
        tensors
        | copy_of(tensors, "model.norm.", "mtp.norm.")
        | copy_of(tensors, "model.layers.0.input_layernorm.", "mtp.layers.0.input_layernorm.")
    )


def beside_vision(tensors: Tensors) -> Tensors:
    """Qwen3.5 nests its language model, packs its experts, and adds vision and prediction."""
    tensors = {name.replace("language_model.", ""): tensor for name, tensor in tensors.items()}
    for first in [name for name in tensors if name.endswith("experts.0.up_proj.weight")]:
        stem = first.removesuffix("0.up_proj.weight")
        experts = range(sum(name.startswith(stem) for name in tensors) // 3)
        gate, up, down = (
            torch.stack([tensors.pop(f"{stem}{expert}.{part}_proj.weight") for expert in experts])
            for part in ("gate", "up", "down")
        )
        tensors |= {stem + "gate_up_proj": torch.cat([gate, up], 1), stem + "down_proj": down}
    nested = {
        name.replace("model.", "model.language_model.", 1): tensor
        for name, tensor in with_prediction_module(tensors).items()
    }
    return nested | copy_of(tensors, "model.norm.", "model.visual.merger.norm.")


def mxfp4_experts(tensors: Tensors) -> Tensors:
    """gpt-oss stores each expert `[N, K]` as random codes and scales, large enough to be clamped."""
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        lowest = 123 if name.endswith("gate_up_proj") else 119
        for ending, start, end, size in (
            ("_blocks", 0, 256, (*shape, 16)),
            ("_scales", lowest, lowest + 2, shape),
        ):
            tensors[name + ending] = torch.randint(start, end, size, generator=generator).byte()
    return tensors


def for_each_weight(scales: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """The scales of blocks, spread over a matrix whose last rows may be part of a block."""
    return scales.repeat_interleave(FP8_BLOCK, 0).repeat_interleave(FP8_BLOCK, 1)[: len(weight)]


def without_fp8(tensors: Tensors) -> Tensors:
    """Decodes with PyTorch, since transformers cannot where a matrix ends in part of a block."""
    for name in [name for name in tensors if name + "_scale_inv" in tensors]:
        scales = for_each_weight(tensors.pop(name + "_scale_inv"), tensors[name])
        tensors[name] = tensors[name].float() * scales
    return tensors


def block_fp8(tensors: Tensors, modules: str = "_proj") -> Tensors:
    """Each projection becomes E4M3, with scales that differ much from block to block."""
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in tensors if re.search(modules, name) and name.endswith(".weight")]:
        weight = tensors[name].float()
        blocks = [-(-size // FP8_BLOCK) for size in weight.shape]
        scales = weight.abs().max() / 448 * (1 + 7 * torch.rand(blocks, generator=generator))
        tensors[name] = (weight / for_each_weight(scales, weight)).to(torch.float8_e4m3fn)
        tensors[name + "_scale_inv"] = scales
    return tensors

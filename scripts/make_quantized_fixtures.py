"""Builds the tiny checkpoints in host/tests/fixtures/quantized, and the logits they must give.

    python scripts/make_quantized_fixtures.py --llama-cpp PATH

Needs what `make_fixtures.py` needs, and compressed-tensors, which quantizes each projection and
decodes it again for transformers. The folders have that script's form. They lie apart from its own,
which every board and matrix engine is tried on, since these weight types are optional.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from fixture_cases import Case, Config, decoder
from fixture_giants import KIMI
from fixture_layouts import Tensors
from make_fixtures import FIXTURES, TOKENS, WEIGHTS, load, write_gguf, write_logits, write_weights
from safetensors.torch import load_file, save_file

INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
NVFP4 = INT4 | {"type": "float", "strategy": "tensor_group", "group_size": 16}

# As in Kimi K2 Thinking, only routed experts are quantized. None comes before a router.
KIMI_INT4 = KIMI | {"hidden_size": 64, "moe_intermediate_size": 32, "n_routed_experts": 5}
# Each token takes every expert, so rounded activations cannot flip a near tie.
QWEN3_NVFP4 = decoder("qwen3_moe", "Qwen3MoeForCausalLM", num_hidden_layers=1, head_dim=16) | {
    "moe_intermediate_size": 64,
    "num_experts": 3,
    "num_experts_per_tok": 3,
}


def quantize(module: str, weight: torch.Tensor, scheme: QuantizationScheme) -> Tensors:
    """A module's weight with the scales that calibration would give it."""
    groups = weight.unflatten(1, (-1, scheme.weights.group_size))
    state = {"weight": weight}
    if scheme.weights.type == "float":
        # Far apart, so that one tensor's cannot pass for another's.
        headroom = 1 + 15 * torch.rand(1)
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max()) / headroom
    scale, _ = calculate_qparams(
        groups.amin(2), groups.amax(2), scheme.weights, state.get("weight_global_scale")
    )
    if scheme.weights.type == "int":
        scale = scale.to(torch.float16 if "down_proj" in module else torch.bfloat16)
    return state | {"weight_scale": scale}


def build(case: Case, method: str, weights: Config, targets: tuple[str, ...]) -> None:
    """Writes one folder. Modules with any of `targets` in their names are quantized."""
    folder = FIXTURES.with_name("quantized") / case.name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    write_weights(case, folder)
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**weights))
    compressor = BaseCompressor.get_value_from_registry(method)
    stored = load_file(folder / WEIGHTS)
    decoded = dict(stored)
    for name in [name for name in stored if any(target in name for target in targets)]:
        module = name.removesuffix("weight")
        packed = compressor.compress(quantize(module, stored.pop(name).float(), scheme), scheme)
        decoded[name] = compressor.decompress(packed, scheme)["weight"].float()
        if "weight_global_scale" in packed:
            packed["input_global_scale"] = torch.tensor([37.0])
        stored |= {module + key: tensor.contiguous() for key, tensor in packed.items()}
    save_file(stored, folder / WEIGHTS)
    quantization = {
        "quant_method": "compressed-tensors",
        "format": method,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }
    config = case.config | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch)
        save_file(decoded, source / WEIGHTS)
        (source / "config.json").write_text(json.dumps(case.config))
        with torch.no_grad():
            logits = load(case, source)(torch.tensor([TOKENS])).logits[0]
    if case.gguf:
        with tempfile.TemporaryDirectory() as scratch:
            write_gguf(case, shutil.copytree(folder, Path(scratch) / case.name), folder)
    place = f"../quantized/{case.name}"
    gguf = f"{place}/model.gguf" if case.gguf else None
    write_logits(folder, TOKENS, logits, f"{place}/{WEIGHTS}", gguf)


def main() -> None:
    """Builds both."""
    parser = argparse.ArgumentParser(description="Build the tiny quantized test checkpoints.")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="a llama.cpp source tree")
    llama_cpp = parser.parse_args().llama_cpp
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    torch.set_num_threads(1)
    torch.manual_seed(0)
    int4 = Case("kimi-k2-int4", KIMI_INT4, dtype="float16")
    build(int4, "pack-quantized", INT4, (".experts.",))
    nvfp4 = Case("qwen3-moe-nvfp4", QWEN3_NVFP4, dtype="float16", gguf="f16")
    build(nvfp4, "nvfp4-pack-quantized", NVFP4, ("_proj.", "lm_head."))


if __name__ == "__main__":
    main()

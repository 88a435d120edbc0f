"""Checks Gemma 4 at its published sizes, as `check_published.py` does the other families.

    python scripts/check_gemma4.py FOREBAY SCRATCH [--no-token] [MODEL ...]

Its layers differ in shape, so every tensor's comes from transformers' own model, cut or whole. The
cut one has a window that the prompt passes. SCRATCH needs 2 GB, and file holes.
"""

import argparse
import copy
import json
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from check_published import (
    MAX_PLAN_SECONDS,
    NOISE,
    PROMPT,
    TOLERANCE,
    Shapes,
    child_seconds,
    forebay,
    in_fp32,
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


def write_index(config: Config, folder: Path) -> dict[str, Shapes]:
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
    noise = NOISE.roll(int(torch.randint(len(NOISE), [])))
    for part in tensor.view(-1).split(len(noise)):
        part.copy_(noise[: len(part)])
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
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            vars(module)["forward"] = partial(in_fp32, module)
        else:
            for parameter in module.parameters(recurse=False):
                parameter.data = parameter.data.float()
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0]


def difference(binary: Path, config: Config, folder: Path) -> float:
    """The largest difference from transformers, over a prefill and two decode steps."""
    for shard, shapes in write_index(config, folder).items():
        save_file({name: random_tensor(name, it) for name, it in shapes.items()}, folder / shard)
    path = folder / "logits"
    flags = f"--tokens {','.join(map(str, PROMPT))} -n 3 --ignore-eos --memory 512MiB --context 64"
    made = forebay(binary, "run", folder, f"{flags} --logits {path}")["tokens"]
    found = torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.float32)
    expected = reference(config, folder, PROMPT + made[:-1])[len(PROMPT) - 1 :]
    return (found - expected.flatten()).abs().max().item()


def check(binary: Path, name: str, folder: Path, wants_token: bool) -> bool:
    """Prints what one model gives, and returns whether it passed."""
    off = difference(binary, cut(PUBLISHED[name]), folder / "cut")
    full = folder / "full"
    for shard, shapes in write_index(PUBLISHED[name], full).items():
        write_sparse(full / shard, shapes)
    before = child_seconds()
    forebay(binary, "plan", full, "--memory 2GiB")
    seconds = child_seconds() - before
    size = sum(path.stat().st_size for path in full.iterdir())
    print(f"{name}: off by {off:.4f}; {size / 1e9:.0f} GB planned in {seconds:.2f} s of CPU")
    is_good = off <= TOLERANCE and seconds <= MAX_PLAN_SECONDS
    if wants_token:
        report = forebay(binary, "run", full, "--memory 2GiB --tokens 1 -n 1 --ignore-eos")
        peak = sum(report["peak_bytes"].values())
        print(f"{name}: token {report['tokens']} with a peak of {peak >> 20} MiB")
        is_good &= len(report["tokens"]) == 1 and peak <= 2 << 30
    return is_good


def main() -> None:
    """Checks the models named, or all."""
    parser = argparse.ArgumentParser(description="Check Gemma 4 at its published sizes.")
    parser.add_argument("forebay", type=Path, help="the binary")
    parser.add_argument("scratch", type=Path, help="a folder on a disk")
    parser.add_argument("--no-token", action="store_true", help="only plan the stand-ins")
    parser.add_argument("models", nargs="*", metavar="MODEL", help="default: all")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.models) - set(PUBLISHED):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    torch.manual_seed(0)
    failed = []
    for name in arguments.models or PUBLISHED:
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
            if not check(arguments.forebay, name, Path(folder), not arguments.no_token):
                failed.append(name)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()

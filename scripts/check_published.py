"""Checks families at their published sizes, on random weights. Needs torch and transformers.

    python scripts/check_published.py FOREBAY SCRATCH [--no-token] [MODEL ...]

Each model is cut to its fewest layers, three experts and a small vocabulary, and must match
transformers. Its tensors are then repeated into a sparse stand-in at full size, which must be
planned in 2 s and give a token under `--memory 2GiB`. SCRATCH needs 2 GB, and file holes.
"""

import argparse
import copy
import json
import math
import re
import resource
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import Any

import torch
from fixture_cases import Case, Config
from make_fixtures import model_class, read_config
from published_models import PUBLISHED
from safetensors import safe_open
from safetensors.torch import load_file, save_file

VOCABULARY = 1001
EXPERTS = 3
"""No other dimension has either size, so the stand-in can tell which ones to grow."""
EXPERT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts")
NOT_REPEATED = re.compile(r"vision_tower|visual|projector|experts\.[12]\.")
NOT_HOLES = re.compile(r"norm|\.gate\.|router|layer_scalar|embed_tokens|^embed\.")
TYPE_BYTES = {"BF16": 2, "F32": 4, "I64": 8, "I8": 1, "F8_E4M3": 1, "F8_E8M0": 1}
PROMPT = list(range(3, 40))
TOLERANCE = 0.02
MAX_PLAN_SECONDS = 2.0
NOISE = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0)).half()
NOISE_BYTES = 1 << 18
"""Of the stand-in's embedding, whose first rows are the prompt's."""

Shapes = dict[str, list[int]]


def text_of(config: Config) -> Config:
    """The language model's settings."""
    return config.get("text_config", config)


def cut(case: Case) -> Case:
    """The case with one layer of each kind."""
    config = copy.deepcopy(case.config)
    text = text_of(config)
    text["num_hidden_layers"] = 1 + text.get("first_k_dense_replace", 0)
    text["vocab_size"] = VOCABULARY
    for key in set(EXPERT_KEYS) & set(text):
        text |= {key: EXPERTS, "num_experts_per_tok": 2}
    return replace(case, config=config)


def write_index(folder: Path, weight_map: dict[str, str]) -> None:
    """Names the shard of each tensor."""
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def fill_with_noise(tensor: torch.Tensor, shift: int) -> None:
    """Repeats `NOISE`, rolled by `shift`, which is cheaper than drawing a large tensor."""
    noise = NOISE.roll(shift)
    for part in tensor.view(-1).split(len(noise)):
        part.copy_(noise[: len(part)])


def write_cut(case: Case, folder: Path) -> None:
    """Saves F16 weights that keep activations near unit size."""
    with torch.device("meta"):
        model = model_class(case).from_config(read_config(case), dtype=torch.float16)
    model.to_empty(device="cpu")
    for seed, (name, tensor) in enumerate(model.state_dict().items()):
        fill_with_noise(tensor, 7919 * seed)
        if tensor.ndim > 1:
            tensor.mul_(0.3 if "embed_tokens" in name else tensor.shape[-1] ** -0.5)
        else:
            tensor.mul_(0.2).add_(1.0 if "norm" in name else 0.0)
    model.save_pretrained(folder, max_shard_size="200MB")
    (folder / "config.json").write_text(json.dumps(case.config))
    del model
    if case.layout:
        weight_map: dict[str, str] = {}
        for shard in list(folder.glob("*.safetensors")):
            tensors = case.layout({name: it.clone() for name, it in load_file(shard).items()})
            save_file(tensors, shard, metadata={"format": "pt"})
            weight_map |= dict.fromkeys(tensors, shard.name)
        write_index(folder, weight_map)


def in_fp32(linear: Any, values: torch.Tensor) -> torch.Tensor:
    """A linear layer whose F16 weight is widened a part at a time, to save memory."""
    return torch.cat([values @ part.float().T for part in linear.weight.split(1024)], -1)


def reference(case: Case, folder: Path, tokens: list[int]) -> torch.Tensor:
    """The logits of transformers in FP32."""
    model = model_class(case).from_pretrained(
        folder, dtype=torch.float16, attn_implementation="eager", experts_implementation="eager"
    )
    return fp32_logits(model, tokens)


def fp32_logits(model: Any, tokens: list[int]) -> torch.Tensor:
    """The logits of a model with F16 weights, computed in FP32."""
    for module in model.modules():
        if isinstance(module, torch.nn.Linear) and module.bias is None:
            vars(module)["forward"] = partial(in_fp32, module)
        else:
            for parameter in module.parameters(recurse=False):
                parameter.data = parameter.data.float()
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0]


def forebay(binary: Path, verb: str, folder: Path, flags: str) -> Any:
    """The command's report."""
    command = [str(binary), verb, str(folder), "--json", *flags.split()]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def difference(binary: Path, folder: Path, expect: Callable[[list[int]], torch.Tensor]) -> float:
    """The largest difference from transformers, over a prefill and two decode steps."""
    path = folder / "logits"
    flags = f"--tokens {','.join(map(str, PROMPT))} -n 3 --ignore-eos --memory 512MiB --context 64"
    made = forebay(binary, "run", folder, f"{flags} --logits {path}")["tokens"]
    found = torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.float32)
    expected = expect(PROMPT + made[:-1])[len(PROMPT) - 1 :]
    return (found - expected.flatten()).abs().max().item()


def full_shapes(case: Case, cut_folder: Path) -> Iterator[tuple[int, str, list[int]]]:
    """The layer, name and shape of each tensor at full size. The last layer and expert 0 repeat."""
    text = text_of(case.config)
    experts = next((text[key] for key in EXPERT_KEYS if key in text), EXPERTS)
    grown = {VOCABULARY: text["vocab_size"], EXPERTS: experts}
    last = text.get("first_k_dense_replace", 0)
    for shard in cut_folder.glob("*.safetensors"):
        file = safe_open(shard, "pt")
        for name in filterfalse(NOT_REPEATED.search, file.keys()):
            first, *rest = file.get_slice(name).get_shape()
            shape = [grown.get(first, first), *rest]
            is_last = f".layers.{last}." in name
            for layer in range(last, text["num_hidden_layers"]) if is_last else [0]:
                of_layer = name.replace(f".layers.{last}.", f".layers.{layer}.")
                for expert in range(experts if ".experts.0." in name else 1):
                    yield layer, of_layer.replace(".experts.0.", f".experts.{expert}."), shape


def write_sparse(path: Path, shapes: Shapes, types: dict[str, str] | None = None) -> None:
    """A file of holes, but for its norms, routers and the embedding's first rows.

    A tensor is BF16 unless `types` names another.
    """
    header: dict[str, Any] = {}
    end = 0
    for name, shape in shapes.items():
        dtype = (types or {}).get(name, "BF16")
        start, end = end, end + TYPE_BYTES[dtype] * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    noise = (0.02 * NOISE).bfloat16().view(torch.uint8).numpy().tobytes()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, entry in header.items():
            start, stop = entry["data_offsets"]
            if entry["dtype"] == "BF16" and NOT_HOLES.search(name):
                size = min(stop - start, NOISE_BYTES if "embed" in name else len(noise))
                file.seek(8 + len(text) + start)
                file.write(noise[:size])
        file.truncate(8 + len(text) + end)


def write_sparse_shards(
    folder: Path, shards: dict[str, Shapes], types: dict[str, str] | None = None
) -> None:
    """Writes each shard as `write_sparse` does, and their index."""
    for shard, shapes in shards.items():
        write_sparse(folder / shard, shapes, types)
    write_index(folder, {name: shard for shard, shapes in shards.items() for name in shapes})


def write_stand_in(case: Case, cut_folder: Path, folder: Path) -> None:
    """Writes the model at full size, with a shard for each layer."""
    shards: dict[str, Shapes] = {}
    for layer, name, shape in full_shapes(case, cut_folder):
        shards.setdefault(f"layer-{layer}.safetensors", {})[name] = shape
    folder.mkdir()
    write_sparse_shards(folder, shards)
    (folder / "config.json").write_text(json.dumps(case.config))


def child_seconds() -> float:
    """The CPU time of the commands so far, which the machine's load changes little."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def prepare(binary: Path, name: str, folder: Path) -> float:
    """Writes a model's stand-in to `folder/full`. Returns by how much its cut form is off."""
    case = next(case for case in PUBLISHED if case.name == name)
    small = folder / "cut"
    write_cut(cut(case), small)
    off = difference(binary, small, partial(reference, cut(case), small))
    write_stand_in(case, small, folder / "full")
    return off


def check(binary: Path, name: str, off: float, full: Path, wants_token: bool) -> bool:
    """Prints what one model gives, and returns whether it passed."""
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


def main(what: str, names: list[str], prepare: Callable[[Path, str, Path], float]) -> None:
    """Checks the models named, or all."""
    parser = argparse.ArgumentParser(description=f"Check {what}.")
    parser.add_argument("forebay", type=Path, help="the binary")
    parser.add_argument("scratch", type=Path, help="a folder on a disk")
    parser.add_argument("--no-token", action="store_true", help="only plan the stand-ins")
    parser.add_argument("models", nargs="*", metavar="MODEL", help="default: all")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.models) - set(names):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    failed = []
    for name in arguments.models or names:
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
            off = prepare(arguments.forebay, name, Path(folder))
            if not check(
                arguments.forebay, name, off, Path(folder, "full"), not arguments.no_token
            ):
                failed.append(name)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main("families at their published sizes", [case.name for case in PUBLISHED], prepare)

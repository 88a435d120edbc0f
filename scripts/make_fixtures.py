"""Builds the tiny checkpoints in host/tests/fixtures/models, and the logits they must give.

    python scripts/make_fixtures.py --llama-cpp PATH [CASE ...]

Needs torch, transformers and a llama.cpp source tree, whose converter writes the GGUF forms.
Each folder gets `expected.json` (the tokens, and where the case's weights lie) and `expected.f32`
(little-endian logits of FP32 transformers, one row for each token).
"""

import argparse
import copy
import importlib
import json
import random
import shutil
import sys
import tempfile
import zlib
from pathlib import Path
from typing import Any

import torch
from fixture_cases import CASES, Case, without
from fixture_gemma4 import GEMMA4
from fixture_giants import GIANTS
from fixture_layouts import without_fp8
from fixture_multimodal import MULTIMODAL
from fixture_qwen4 import QWEN4
from fixture_sparse import SPARSE
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, Mxfp4Config

FIXTURES = Path(__file__).resolve().parent.parent / "host/tests/fixtures/models"
VOCABULARY = 101
TOKENS = random.Random(0).choices(range(3, VOCABULARY), k=70)
WEIGHTS = "model.safetensors"
QUANTIZED = {"q8_0"}
CENTRES = {"sinks": 2.5, "A_log": -2.0, "scale": 2.0, "per_expert_scale": 2.0}
"""Sinks that take a good share of each softmax, state that fades slowly, and a router's scales."""
MIN_VARIANT_EFFECT = 0.5
"""A variant must move some logit by this much, or its test could pass with the change ignored."""


def read_config(case: Case) -> Any:
    """The config as transformers reads it. Kimi K2 is DeepSeek-V3's class under another type."""
    fields = copy.deepcopy(case.config)
    model_type = fields.pop("model_type")
    return AutoConfig.for_model("deepseek_v3" if model_type == "kimi_k2" else model_type, **fields)


def model_class(case: Case) -> Any:
    """The class of transformers that builds the case."""
    return AutoModelForImageTextToText if case.has_vision else AutoModelForCausalLM


def load(case: Case, folder: Path) -> Any:
    """The model in FP32, from a copy of its files that may be changed."""
    method = case.config.get("quantization_config", {}).get("quant_method")
    options: dict[str, Any] = {}
    if method == "mxfp4":
        options["quantization_config"] = Mxfp4Config(dequantize=True)
    if method == "fp8":
        save_file(without_fp8(load_file(FIXTURES / case.name / WEIGHTS)), folder / WEIGHTS)
        (folder / "config.json").write_text(json.dumps(without(case.config, "quantization_config")))
    if case.config["model_type"] == "kimi_k2":
        options["config"] = read_config(case)
    model, report = model_class(case).from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
        **options,
    )
    if report["missing_keys"]:
        sys.exit(f"{case.name} lacks {report['missing_keys']}")
    return model.float()


def write_weights(case: Case, folder: Path) -> None:
    """Saves random weights that keep every activation near unit size."""
    model: Any = model_class(case).from_config(read_config(case))
    generator = torch.Generator().manual_seed(zlib.crc32(case.name.encode()) + case.seed)
    for module in model.modules():
        kind = type(module).__name__
        for name, parameter in module.named_parameters(recurse=False):
            noise = torch.randn(parameter.shape, generator=generator)
            if name.endswith("bias"):
                parameter.data = 0.3 * noise
            elif name in CENTRES:
                parameter.data = CENTRES[name] + noise
            elif "Norm" in kind:
                # Around the initial norm weight, which is 0 in a zero-centred RMSNorm.
                parameter.data += 0.25 * noise
            elif "Embedding" in kind:
                parameter.data = 0.3 * noise
            else:
                inputs = parameter.shape[0 if kind == "Conv1D" else -1]
                parameter.data = noise / inputs**0.5
        if (bias := getattr(module, "e_score_correction_bias", None)) is not None:
            bias.copy_(0.2 * torch.randn(bias.shape, generator=generator))
        if (scalar := getattr(module, "layer_scalar", None)) is not None:
            scalar.uniform_(0.4, 0.8, generator=generator)
    with tempfile.TemporaryDirectory() as saved:
        model.to(getattr(torch, case.dtype)).save_pretrained(saved)
        shutil.copyfile(Path(saved) / WEIGHTS, folder / WEIGHTS)
        if case.layout:
            save_file(case.layout(load_file(Path(saved) / WEIGHTS)), folder / WEIGHTS)


def write_gguf(case: Case, source: Path, folder: Path) -> None:
    """Runs llama.cpp's converter, without its tokenizer step."""
    conversion, gguf = importlib.import_module("conversion"), importlib.import_module("gguf")

    def set_vocab(converter: Any) -> None:
        converter.gguf_writer.add_tokenizer_model("none")
        converter.gguf_writer.add_eos_token_id(case.config["eos_token_id"])

    # The Gemma converter counts the tokenizer's entries to trim the embedding.
    tokenizer = {"model": {"vocab": list(range(VOCABULARY))}, "added_tokens": []}
    (source / "tokenizer.json").write_text(json.dumps(tokenizer))
    converter = conversion.get_model_class(case.config["architectures"][0])
    # Mistral 3's converter hands its work to a class inside it.
    getattr(converter, "Ministral3Model", converter).set_vocab = set_vocab
    file_type = "ALL_F32" if case.gguf == "f32" else f"MOSTLY_{case.gguf}".upper()
    converter(
        source,
        gguf.LlamaFileType[file_type],
        folder / "model.gguf",
        eager=True,
        # transformers renames this family's layer types, and the converter then drops its indexer.
        hparams=copy.deepcopy(case.config) if case.config["model_type"] == "qwen4_exp" else None,
        model_name=case.name,
        split_max_tensors=12 if case.gguf_split else 0,
        small_first_shard=case.gguf_split,
    ).write()


def load_dequantized(model: Any, path: Path) -> None:
    """Gives `model` the values that a GGUF file holds."""
    gguf = importlib.import_module("gguf")
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    architecture = gguf.MODEL_ARCH[model.config.model_type.upper()]
    names = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        tensor = stored[names.get_name(name, try_suffixes=(".weight", ".bias"))]
        parameter.data = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if model.config.model_type == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            # The converter interleaves the two halves of each head.
            pairs = parameter.data.unflatten(0, (-1, model.config.head_dim // 2, 2))
            parameter.data = pairs.transpose(1, 2).flatten(0, 2)


def write_logits(
    folder: Path, tokens: list[int], logits: torch.Tensor, safetensors: str | None, gguf: str | None
) -> None:
    """Writes what a case must give, and where its weights lie, seen from `FIXTURES`."""
    expected = {
        "tokens": tokens,
        "vocabulary": VOCABULARY,
        "safetensors": safetensors,
        "gguf": gguf,
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
    (folder / "expected.f32").write_bytes(logits.numpy().astype("<f4").tobytes())
    print(f"{folder.name}: logits deviate by {logits.std():.2f}")


def build(case: Case) -> None:
    """Writes one folder."""
    folder = FIXTURES / case.name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(case.config, indent=2) + "\n")
    if case.weights_of is None:
        write_weights(case, folder)
    owner = case.weights_of or case.name
    # A quantized variant is held against its own values, and any other GGUF against the source's.
    is_decoded = case.gguf in QUANTIZED and case.weights_of is not None

    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch) / case.name
        source.mkdir()
        shutil.copy(folder / "config.json", source)
        shutil.copy(FIXTURES / owner / WEIGHTS, source)
        model = load(case, source)
        if case.gguf:
            write_gguf(case, source, folder)
        if is_decoded:
            load_dequantized(model, folder / "model.gguf")
            (folder / "config.json").unlink()
        with torch.no_grad():
            logits = model(torch.tensor([TOKENS])).logits[0]

    if case.weights_of and not is_decoded:
        base = bytearray((FIXTURES / owner / "expected.f32").read_bytes())
        effect = (logits.flatten() - torch.frombuffer(base, dtype=torch.float32)).abs().max()
        if effect < MIN_VARIANT_EFFECT:
            sys.exit(f"{case.name} differs from {owner} by only {effect:.3f}")
    gguf = min((f"{case.name}/{path.name}" for path in folder.glob("*.gguf")), default=None)
    write_logits(folder, TOKENS, logits, None if is_decoded else f"{owner}/{WEIGHTS}", gguf)


def main() -> None:
    """Builds the cases named, or all."""
    parser = argparse.ArgumentParser(description="Build the tiny test checkpoints.")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="a llama.cpp source tree")
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: all")
    arguments = parser.parse_args()
    cases = CASES + GIANTS + QWEN4 + SPARSE + MULTIMODAL + GEMMA4
    if unknown := set(arguments.cases) - {case.name for case in cases}:
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    sys.path[:0] = [str(arguments.llama_cpp), str(arguments.llama_cpp / "gguf-py")]
    torch.set_num_threads(1)
    for case in cases:
        if case.name in arguments.cases or not arguments.cases:
            build(case)


if __name__ == "__main__":
    main()

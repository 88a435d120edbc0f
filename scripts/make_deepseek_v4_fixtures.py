"""Builds DeepSeek-V4's tiny checkpoints, and the logits they must give.

    python scripts/make_deepseek_v4_fixtures.py --llama-cpp PATH

Needs what `make_fixtures.py` needs, and its folders have that script's form. One is as transformers
saves a model. The other has DeepSeek's names, keys and weight types, and a GGUF form.
"""

import argparse
import itertools
import json
import random
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from fixture_cases import YARN, Case, decoder, without
from fixture_layouts import FP8_BLOCK, Tensors, copy_of
from make_fixtures import (
    FIXTURES,
    TOKENS,
    VOCABULARY,
    WEIGHTS,
    load,
    read_config,
    write_gguf,
    write_logits,
)
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

FP4_BLOCK = 32
FP4_LEVELS = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
MIN_MARGIN = 0.004
"""By which each top-k choice leads, in standard deviations, so that no rounding changes one."""

COMMON = without(decoder("deepseek_v4", "DeepseekV4ForCausalLM"), "intermediate_size") | {
    "hidden_size": 32,
    "num_key_value_heads": 1,
    "q_lora_rank": 12,
    "qk_rope_head_dim": 8,
    "rope_theta": 30.0,
    "compress_rope_theta": 500.0,
    "rope_scaling": YARN | {"beta_fast": 8, "beta_slow": 2},
    "sliding_window": 20,
    "o_groups": 2,
    "index_n_heads": 8,
    "index_head_dim": 12,
    "index_topk": 3,
    "hc_sinkhorn_iters": 3,
    "hc_eps": 0.05,
    "num_hash_layers": 1,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "scoring_func": "sqrtsoftplus",
    "routed_scaling_factor": 1.8,
    "swiglu_limit": 0.8,
}
SAVED = COMMON | {
    "num_hidden_layers": 3,
    "compress_ratios": [4, 0, 128],
    "compress_rate_hca": 12,
    "head_dim": 16,
    "o_lora_rank": 10,
    "hc_mult": 3,
    "n_routed_experts": 5,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 8,
}
# Only the output projections are large enough for FP8's blocks. The indexer comes before any expert,
# whose activations are rounded to 8 bits.
PUBLISHED = COMMON | {
    "compress_ratios": [4, 128, 0],
    "num_nextn_predict_layers": 1,
    "num_attention_heads": 16,
    "head_dim": 16,
    "o_lora_rank": 128,
    "hc_mult": 2,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "expert_dtype": "fp4",
}
QUANTIZATION = {
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "quant_method": "fp8",
    "scale_fmt": "ue8m0",
    "weight_block_size": [128, 128],
}


def random_tensor(name: str, shape: list[int], experts: int) -> torch.Tensor:
    """Values that keep activations near unit size, under transformers' name or DeepSeek's."""
    if name.endswith("tid2eid"):
        return torch.rand(shape[0], experts).argsort()[:, : shape[1]].contiguous()
    noise = torch.randn(shape)
    if "norm" in name or name.endswith("scale"):
        return noise.mul_(0.25).add_(1.0)
    if "sink" in name:
        return noise.add_(2.0)
    if "embed" in name or name.endswith((".bias", "correction_bias")):
        return noise.mul_(0.3)
    is_matrix = len(shape) > 1 and not name.endswith(("ape", "position_bias"))
    return noise.mul_(shape[-1] ** -0.5) if is_matrix else noise


def lead(scores: torch.Tensor, count: int) -> float:
    """The least by which a row's best `count` beat its others."""
    best = scores.topk(count + 1).values
    gaps = (best[:, -2] - best[:, -1])[best[:, -1].isfinite()]
    return (gaps.min() / scores[scores.isfinite()].std()).item()


def margin(model: Any, tokens: list[int]) -> float:
    """The least lead of any choice of an indexer or a router."""
    leads = []

    def of_indexer(_module: Any, _inputs: Any, scores: torch.Tensor) -> None:
        complete = (torch.arange(len(tokens))[:, None] + 1) // 4
        hidden = torch.arange(scores.shape[-1]) >= complete
        leads.append(lead(scores[0].masked_fill(hidden, -torch.inf), model.config.index_topk))

    def of_router(router: Any, _inputs: Any, outputs: Any) -> None:
        ranks = router.score_fn(outputs[0]) + router.e_score_correction_bias
        leads.append(lead(ranks, router.top_k))

    hooks = {"DeepseekV4IndexerScorer": of_indexer, "DeepseekV4TopKRouter": of_router}
    handles = [
        module.register_forward_hook(hooks[kind])
        for module in model.modules()
        if (kind := type(module).__name__) in hooks
    ]
    model(torch.tensor([tokens]))
    for handle in handles:
        handle.remove()
    return min(leads)


def draw(case: Case, tokens: list[int], bias_decides: bool) -> Any:
    """The model of the first seed that has no close choice."""
    model = AutoModelForCausalLM.from_config(read_config(case), attn_implementation="eager")
    experts = case.config["n_routed_experts"]
    for seed in itertools.count():
        torch.manual_seed(seed)
        for name, tensor in model.state_dict().items():
            tensor.copy_(random_tensor(name, list(tensor.shape), experts).half())
            if bias_decides and name.endswith("correction_bias"):
                tensor.copy_(3 * torch.randperm(experts))
        if margin(model, tokens) >= MIN_MARGIN:
            break
    return model.half()


def published_name(name: str) -> str:
    """DeepSeek's name for a tensor that transformers has saved."""
    name = name.removeprefix("model.").replace("embed_tokens", "embed")
    return name.replace("hc_head.hc_", "hc_head_").replace("attn.norm.", "attn.kv_norm.")


def spread(scales: torch.Tensor, block: tuple[int, int], rows: int) -> torch.Tensor:
    """The scale of each weight."""
    return scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:rows]


def quantize(name: str, weight: torch.Tensor, is_fp4: bool) -> tuple[Tensors, torch.Tensor]:
    """DeepSeek's tensors for a weight, in FP4 or FP8, and their values."""
    block = (1, FP4_BLOCK) if is_fp4 else (FP8_BLOCK, FP8_BLOCK)
    blocks = [-(-size // side) for size, side in zip(weight.shape, block, strict=True)]
    exponent = (weight.abs().max().float() / (12 if is_fp4 else 448)).log2().ceil()
    scales = (exponent + torch.randint(0, 2, blocks)).exp2()
    factors = spread(scales, block, len(weight))
    if is_fp4:
        scaled = weight / factors
        midpoints = (FP4_LEVELS[:7] + FP4_LEVELS[1:8]) / 2
        codes = torch.bucketize(scaled.abs(), midpoints, out_int32=True) + 8 * (scaled < 0)
        stored = (codes[:, 0::2] | codes[:, 1::2] << 4).byte().view(torch.int8)
        levels = FP4_LEVELS[codes]
    else:
        stored = (weight / factors).to(torch.float8_e4m3fn)
        levels = stored.float()
    scale_name = name.removesuffix("weight") + "scale"
    return {name: stored, scale_name: scales.to(torch.float8_e8m0fnu)}, levels * factors


def write_expected(case: Case, tensors: Tensors, tokens: list[int], folder: Path) -> None:
    """Runs transformers on `tensors`, and says where the folder's files lie."""
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch)
        save_file(tensors, source / WEIGHTS)
        (source / "config.json").write_text(json.dumps(case.config))
        logits = load(case, source)(torch.tensor([tokens])).logits[0]
    place = folder.name if folder.parent == FIXTURES else f"../{folder.parent.name}/{folder.name}"
    gguf = f"{place}/model.gguf" if case.gguf else None
    write_logits(folder, tokens, logits, f"{place}/{WEIGHTS}", gguf)


def build_saved() -> None:
    """The files of `save_pretrained`."""
    case = Case("deepseek-v4", SAVED)
    folder = FIXTURES / case.name
    shutil.rmtree(folder, ignore_errors=True)
    draw(case, TOKENS, bias_decides=False).save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    write_expected(case, load_file(folder / WEIGHTS), TOKENS, folder)


def build_published() -> None:
    """Its tokens pass the first entry of heavily compressed attention, whose ratio GGUF fixes."""
    case = Case("deepseek-v4-fp4", PUBLISHED, gguf="f16")
    tokens = random.Random(0).choices(range(3, VOCABULARY), k=134)
    folder = FIXTURES.with_name("quantized") / case.name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    with tempfile.TemporaryDirectory() as saved:
        draw(case, tokens, bias_decides=True).save_pretrained(saved)
        tensors = load_file(Path(saved) / WEIGHTS)
    decoded = {published_name(name): tensor for name, tensor in tensors.items()}
    stored = decoded | copy_of(decoded, "norm.", "mtp.0.norm.")
    for name in [name for name in decoded if ".experts." in name or ".wo_" in name]:
        quantized, decoded[name] = quantize(name, decoded[name], is_fp4=".experts." in name)
        stored |= quantized
    save_file(stored, folder / WEIGHTS)
    config = case.config | {"quantization_config": QUANTIZATION}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    with tempfile.TemporaryDirectory() as scratch:
        write_gguf(case, shutil.copytree(folder, Path(scratch) / case.name), folder)
    write_expected(case, decoded, tokens, folder)


def main() -> None:
    """Builds both."""
    parser = argparse.ArgumentParser(description="Build DeepSeek-V4's tiny test checkpoints.")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="a llama.cpp source tree")
    llama_cpp = parser.parse_args().llama_cpp
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    build_saved()
    build_published()


if __name__ == "__main__":
    main()

"""Gives some fixtures a multi-token-prediction (MTP) head, in host/tests/fixtures/mtp.

    python scripts/make_mtp_fixtures.py --llama-cpp PATH [CASE ...]

The head is transformers' `MtpModel`, trained for a moment on the model's greedy answer to one prompt,
but to be wrong at every fifth token. Each folder gets `expected.json` (the prompt and that answer) and
`expected.f32`: after each token of the answer, a row of logits for each token of the head's greedy chain.
"""

import argparse
import copy
import json
import re
import shutil
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from fixture_cases import Case
from fixture_giants import GIANTS
from fixture_layouts import Tensors
from fixture_mtp_v4 import V4, V4Head
from fixture_qwen4 import QWEN4
from fixture_sparse import SPARSE
from make_fixtures import FIXTURES, VOCABULARY, WEIGHTS, load, write_gguf
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode
from transformers.modeling_layers import MtpModel

OUTPUT = FIXTURES.parent / "mtp"
PROMPT, ANSWER, DEPTH = 26, 20, 3
INDEX_BUDGETS = {"index_topk": 38, "indexer_budget": 36}
"""Only the last rows choose, so that near ties are rare."""
MIN_LEAD = 5e-4
"""Of each choice of experts or positions, so that no rounding changes a hidden state."""
MIN_MARGIN = 0.03
"""Between the two best logits, so that no rounding changes a greedy token."""

LAST_LAYER = {"post_norm": "shared_head.norm"}
MODULE = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "e_proj": "fc_embedding",
    "h_proj": "fc_hidden",
    "post_norm": "norm",
}
NAMES = {
    "deepseek-v3": LAST_LAYER,
    "deepseek-v32": LAST_LAYER,
    "glm-moe-dsa": LAST_LAYER,
    "glm4-moe": LAST_LAYER,
    "glm4-moe-lite": LAST_LAYER,
    "qwen3-next": MODULE,
    "qwen3.5": MODULE,
    "qwen3.5-moe": MODULE,
    "qwen4-exp": MODULE,
    V4.name: {},
}
WITHOUT_GGUF = {"deepseek-v3", V4.name}
"""llama.cpp's converter drops their heads."""
ONE_TOKEN = {"qwen4-exp"}
"""transformers' head does not return the streams from which a chain would go on."""


def margins(logits: torch.Tensor) -> torch.Tensor:
    """How far the best of each row's logits is ahead."""
    best = logits.topk(2).values
    return best[..., 0] - best[..., 1]


class Choices(TorchFunctionMode):
    """Notes the least by which any top-k choice, of a router or an indexer, beats the next."""

    least_lead = torch.inf

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.topk, torch.Tensor.topk):
            count = args[1] if len(args) > 1 else kwargs["k"]
            best = args[0].sort(descending=True).values[..., count - 1 : count + 1]
            leads = best.diff().abs()[best[..., 1:] > -1e30]
            self.least_lead = min([self.least_lead, *leads.tolist()])
        return func(*args, **(kwargs or {}))


@torch.no_grad()
def greedy_text(model: Any) -> torch.Tensor:
    """A prompt and a greedy answer that repeats no two tokens, so that n-grams draft little of it."""
    texts = torch.randint(3, VOCABULARY, (16, PROMPT))
    least = torch.full((len(texts),), torch.inf)
    for _ in range(ANSWER):
        logits = model(texts, use_cache=False).logits[:, -1]
        least = least.minimum(margins(logits))
        texts = torch.cat([texts, logits.argmax(-1, keepdim=True)], 1)
    for text, margin in zip(texts, least, strict=True):
        tokens = text.tolist()
        if (
            margin > MIN_MARGIN
            and len(set(pairwise(tokens))) == len(tokens) - 1
            and 2 not in tokens
        ):
            with Choices() as choices:
                model(text[None], use_cache=False)
            if choices.least_lead > MIN_LEAD:
                return text
    return greedy_text(model)


def hidden_states(model: Any, text: torch.Tensor) -> torch.Tensor:
    """What the head reads: the final norm's output, or else the streams after the last layer."""
    streams = []
    last_layer = model.get_decoder().layers[-1]
    with last_layer.register_forward_hook(lambda _layer, _inputs, out: streams.append(out[0])):
        normalized = model(text[None], output_hidden_states=True).hidden_states[-1][0]
    return streams[0].flatten(1) if streams[0].numel() > normalized.numel() else normalized


def random_head(model: Any) -> Any:
    """A head with weights like those of the fixtures."""
    config = model.config.get_text_config()
    config.num_mtp_layers = 1
    is_indexed = "indexed_attention" in (getattr(config, "layer_types", None) or [])
    config.mtp_layer_types = ["indexed_attention" if is_indexed else "full_attention"]
    config.mtp_mlp_layer_types = ["sparse"]
    config.indexer_types = ["full"]
    shared = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    # It takes the class of its norms from the last layer, which must be one with attention.
    decoder = model.get_decoder()
    layers = decoder.layers
    decoder.layers = torch.nn.ModuleList(layer for layer in layers if hasattr(layer, "self_attn"))
    head = MtpModel(model, 1).eval()
    decoder.layers = layers
    # GLM-5's layer also returns its indexer's choice.
    head.layers[0].mtp_block.register_forward_hook(
        lambda _layer, _inputs, out: out[0] if isinstance(out, tuple) else out
    )
    model.load_state_dict(shared)
    for name, tensor in head.layers.state_dict().items():
        noise = torch.randn(tensor.shape)
        if "norm" in name or name.endswith("bias"):
            tensor += 0.25 * noise
        else:
            tensor.copy_(noise / tensor.shape[-1] ** 0.5)
    return head


def chains(head: Any, text: torch.Tensor, hidden: torch.Tensor, depth: int) -> torch.Tensor:
    """Logits `[token of the answer, depth, vocabulary]`. Each chain is a sequence of its own."""
    each = torch.arange(ANSWER)
    tokens = torch.cat([text[1:], text[:DEPTH]]).repeat(ANSWER, 1)
    states = torch.cat([hidden[:-1], hidden[:DEPTH]]).repeat(ANSWER, 1, 1)
    positions = torch.arange(1, tokens.shape[1] + 1).repeat(ANSWER, 1)
    logits = []
    for level in range(depth):
        last = each + PROMPT - 1 + level
        own = head.forward_layer(0, states, positions, None, input_ids=tokens)[each, last]
        logits.append(head.shared_head(own))
        if level + 1 < depth:
            tokens = tokens.index_put((each, last + 1), logits[-1].argmax(-1))
            states = states.index_put((each, last + 1), own)
    return torch.stack(logits, 1)


def train(head: Any, text: torch.Tensor, hidden: torch.Tensor, depth: int) -> None:
    """Fits the first one or two tokens of each chain, and rounds the weights as they are saved."""
    labels = torch.cat([text[PROMPT + 1 :], text[:2]])
    labels[4::5] = (labels[4::5] + 1) % VOCABULARY
    pairs = torch.stack([labels[:-1], labels[1:]], 1)[:, :depth]
    # Trained attention grows so sharp that the KV cache's rounding would show.
    free = [it for name, it in head.layers.named_parameters() if "self_attn" not in name]
    optimizer = torch.optim.Adam(free, lr=0.01)
    for _ in range(30):
        optimizer.zero_grad()
        logits = chains(head, text, hidden, depth)
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), pairs.flatten()).backward()
        optimizer.step()
    for tensor in head.layers.state_dict().values():
        tensor.copy_(tensor.half())


def published(head: Any, names: dict[str, str], layers: int) -> Tensors:
    """The head's tensors under their publisher's names, with a tensor for each expert's matrix."""
    own, block = ("mtp.", "mtp.layers.0.") if names is MODULE else (f"model.layers.{layers}.",) * 2
    tensors = {}
    for name, tensor in head.layers[0].state_dict().items():
        module, rest = name.split(".", 1)
        full = block + rest if module == "mtp_block" else f"{own}{names.get(module, module)}.{rest}"
        if stack := re.fullmatch(r"(.*experts)\.(gate_up|down)_proj", full):
            parts = stack[2].split("_")
            for expert, matrix in enumerate(tensor):
                for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                    tensors[f"{stack[1]}.{expert}.{part}_proj.weight"] = rows.half()
        else:
            tensors[full] = tensor.half()
    return tensors


def build(case: Case) -> None:
    """Writes one folder."""
    torch.manual_seed(0)
    folder = OUTPUT / case.name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    case = copy.deepcopy(case)
    settings = case.config.get("text_config", case.config)
    settings |= {key: budget for key, budget in INDEX_BUDGETS.items() if key in settings}
    (folder / "config.json").write_text(json.dumps(case.config, indent=2) + "\n")
    shutil.copy(FIXTURES / case.name / WEIGHTS, folder)
    model = load(case, folder).requires_grad_(False)
    text = greedy_text(model)
    hidden = hidden_states(model, text)
    head = V4Head(model) if case.name == V4.name else random_head(model)
    depth = 1 if case.name in ONE_TOKEN else DEPTH
    train(head, text, hidden, min(depth, 2))
    logits = chains(head, text, hidden, depth).detach()
    if (margins(logits[:, :-1]) < MIN_MARGIN).any():
        sys.exit(f"{case.name}: a chain has a near tie")

    tensors = load_file(FIXTURES / case.name / WEIGHTS)
    tensors = {name: tensor for name, tensor in tensors.items() if not tensor.isnan().any()}
    layers = model.config.get_text_config().num_hidden_layers
    own = head.published() if case.name == V4.name else published(head, NAMES[case.name], layers)
    save_file(tensors | own, folder / WEIGHTS)
    if case.name not in WITHOUT_GGUF:
        with tempfile.TemporaryDirectory() as scratch:
            write_gguf(case, shutil.copytree(folder, Path(scratch) / case.name), folder)
    expected = {"prompt": text[:PROMPT].tolist(), "answer": text[PROMPT:].tolist()}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
    (folder / "expected.f32").write_bytes(logits.numpy().astype("<f4").tobytes())
    right = (logits[:-1, 0].argmax(-1) == text[PROMPT + 1 :]).sum()
    print(f"{case.name}: the head predicts {right} of {ANSWER - 1} tokens")


def main() -> None:
    """Builds the cases named, or all."""
    parser = argparse.ArgumentParser(description="Build the test checkpoints with an MTP head.")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="a llama.cpp source tree")
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: all")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(NAMES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    sys.path[:0] = [str(arguments.llama_cpp), str(arguments.llama_cpp / "gguf-py")]
    torch.set_num_threads(1)
    for case in [*GIANTS, *SPARSE, *QWEN4, V4]:
        if case.name in (arguments.cases or NAMES):
            build(case)


if __name__ == "__main__":
    main()

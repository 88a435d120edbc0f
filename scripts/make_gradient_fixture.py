"""Writes host/tests/fixtures/gradients.safetensors: inputs, and what PyTorch's autograd makes of them.

    python scripts/make_gradient_fixture.py

Every input is exact in F32, F16 and BF16, and the results are computed in F64, so one file serves
all three types. The shapes are ragged, and some experts get no row.
"""

from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import linear, silu

TARGET = Path(__file__).resolve().parent.parent / "host/tests/fixtures/gradients.safetensors"
OFFSETS = [0, 0, 37, 37, 38, 45]
ROWS, EXPERTS, WIDTH, INNER, CHOICES = 41, 6, 35, 33, 2
Router = Callable[[Tensor], tuple[Tensor, Tensor]]


def noise(*shape: int, deviation: float = 1.0) -> Tensor:
    """Random values that ask for their gradient."""
    return (deviation * torch.randn(shape)).bfloat16().half().double().requires_grad_()


def segmented_product() -> dict[str, Tensor]:
    """One grouped GEMM with empty and ragged segments."""
    x, w = noise(OFFSETS[-1], 19), noise(len(OFFSETS) - 1, 67, 19, deviation=0.25)
    segments = pairwise(OFFSETS)
    y = torch.cat([linear(x[start:end], w[e]) for e, (start, end) in enumerate(segments)])
    dy = noise(*y.shape)
    dx, dw = torch.autograd.grad(y, [x, w], dy)
    return {"x": x, "w": w, "y": y, "dy": dy, "dx": dx, "dw": dw}


def softmax(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The weights and the ids of each row's experts."""
    weights, chosen = logits.softmax(-1).topk(CHOICES)
    return weights, chosen


def renormalized(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The same, with weights that sum to 1."""
    weights, chosen = softmax(logits)
    return weights / weights.sum(-1, keepdim=True), chosen


def grouped_sigmoid(bias: Tensor) -> Router:
    """Chooses from the best of two groups, and scales by 2.5."""

    def route(logits: Tensor) -> tuple[Tensor, Tensor]:
        ranks = (logits.sigmoid() + bias).view(ROWS, 2, -1)
        best_group = ranks.topk(2).values.sum(-1).argmax(-1, keepdim=True)
        is_closed = (torch.arange(2) != best_group).unsqueeze(-1)
        chosen = ranks.masked_fill(is_closed, -torch.inf).flatten(1).topk(CHOICES).indices
        weights = logits.sigmoid().gather(1, chosen)
        return 2.5 * weights / weights.sum(-1, keepdim=True), chosen

    return route


def layers() -> dict[str, Tensor]:
    """One layer under each kind of router."""
    inputs = {
        "x": noise(ROWS, WIDTH),
        "logits": noise(ROWS, EXPERTS),
        "gate": noise(EXPERTS, INNER, WIDTH, deviation=WIDTH**-0.5),
        "up": noise(EXPERTS, INNER, WIDTH, deviation=WIDTH**-0.5),
        "down": noise(EXPERTS, WIDTH, INNER, deviation=INNER**-0.5),
    }
    x, logits, gate, up, down = inputs.values()
    dy, bias = noise(ROWS, WIDTH), noise(EXPERTS, deviation=0.1)
    logits.data[:, 4] = -16
    found = inputs | {"dy": dy, "bias": bias}
    routers = {"softmax": softmax, "renormalized": renormalized, "grouped": grouped_sigmoid(bias)}
    for name, route in routers.items():
        weights, chosen = route(logits)
        y = torch.zeros_like(x)
        for e in range(EXPERTS):
            rows, places = torch.where(chosen == e)
            hidden = silu(linear(x[rows], gate[e])) * linear(x[rows], up[e])
            y = y.index_add(0, rows, weights[rows, places, None] * linear(hidden, down[e]))
        gradients = torch.autograd.grad(y, list(inputs.values()), dy)
        found[f"{name}.y"] = y
        found |= {f"{name}.d{key}": value for key, value in zip(inputs, gradients, strict=True)}
    return found


def main() -> None:
    """Writes the file."""
    torch.manual_seed(0)
    parts = {"gemm": segmented_product(), "layer": layers()}
    tensors = {f"{part}.{k}": v.detach().float() for part in parts for k, v in parts[part].items()}
    save_file(tensors, TARGET)


if __name__ == "__main__":
    main()

"""Times PyTorch's loop over experts, as host/benches/experts.rs times Forebay.

Prints the milliseconds of a grouped GEMM and of a whole layer, each forward and backward.
Each expert's matrices are tensors of their own, which spares autograd a full-size gradient for each.
"""

import argparse
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

REPEATS = 4
"""The first is not counted."""


def min_times(forward: Callable[[], Tensor], inputs: list[Tensor]) -> list[float]:
    """The shortest time of the forward pass, and of the backward pass that follows it."""
    dy, times = torch.randn_like(forward()), []
    for _ in range(REPEATS):
        started = time.perf_counter()
        y = forward()
        between = time.perf_counter()
        torch.autograd.grad(y, inputs, dy, allow_unused=True)
        times.append((between - started, time.perf_counter() - between))
    return [1e3 * min(of_pass) for of_pass in zip(*times[1:], strict=True)]


def main() -> None:
    """Prints four times as JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("type", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("sizes", type=int, nargs=6, help="cores rows experts choices width inner")
    arguments = parser.parse_args()
    cores, rows, experts, choices, width, inner = arguments.sizes
    torch.set_num_threads(cores)

    def noise(*shape: int, size: float) -> Tensor:
        values = (torch.rand(shape) - 0.5) * size
        return values.to(getattr(torch, arguments.type)).requires_grad_()

    gate, up = ([noise(inner, width, size=0.1) for _ in range(experts)] for _ in range(2))
    down = [noise(width, inner, size=0.1) for _ in range(experts)]
    grouped, x = noise(rows * choices, width, size=2), noise(rows, width, size=2)
    logits = torch.rand(rows, experts, requires_grad=True)

    def grouped_gemm() -> Tensor:
        segments = grouped.split(-(-len(grouped) // experts))
        return torch.cat([linear(part, w) for part, w in zip(segments, gate, strict=False)])

    def layer() -> Tensor:
        best, chosen = logits.topk(choices)
        weights, y = best.softmax(-1).to(x.dtype), torch.zeros_like(x)
        for expert in range(experts):
            picked, places = torch.where(chosen == expert)
            part = x.index_select(0, picked)
            hidden = silu(linear(part, gate[expert])) * linear(part, up[expert])
            y.index_add_(0, picked, weights[picked, places, None] * linear(hidden, down[expert]))
        return y

    times = min_times(grouped_gemm, [grouped, *gate])
    print(times + min_times(layer, [x, logits, *gate, *up, *down]))


if __name__ == "__main__":
    main()

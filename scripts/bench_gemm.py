"""Times GEMM and GEMV in the peers, and prints the operations a second of each workload.

    python scripts/bench_gemm.py blas THREADS SECONDS F32:M:N:K...
    python scripts/bench_gemm.py LLAMA_CPP/build/bin THREADS SECONDS TYPE:M:N:K...

The workloads are those of firmware/benches/probe. `blas` takes the library that NumPy is built
with. A folder takes the kernels of llama.cpp, in the faster of their plain and repacked layouts.
"""

import ctypes
import os
import statistics
import sys
import time
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

PEER, THREADS, SECONDS = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ[variable] = str(THREADS)

import numpy as np


def median_seconds(multiply: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < SECONDS:
        started = time.perf_counter()
        multiply()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def blas_seconds(m: int, n: int, k: int) -> float:
    random = np.random.default_rng(0)
    x, w, out = (random.random(shape, np.float32) for shape in ((m, k), (n, k), (m, n)))
    return median_seconds(lambda: np.matmul(x, w.T, out=out))


class Parameters(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


def ggml(name: str, *arguments: Any, result: Any = c_void_p) -> Any:
    """Calls a function of llama.cpp's CPU library. A bare integer is a pointer."""
    function = ctypes.CDLL(f"{PEER}/libggml-cpu.so")[f"ggml_{name}"]
    function.restype = result
    return function(*(c_void_p(it) if isinstance(it, int) else it for it in arguments))


def random_weights(name: str, n: int, k: int) -> tuple[int, bytes]:
    """The type's code, and blocks whose weights are of a usual size."""
    import gguf

    kind = gguf.GGMLQuantizationType[name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (8192, size), np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, kind)).max(axis=1)
    usual = blocks[(largest > 0.01) & (largest < 16)]
    return kind.value, np.resize(usual, (n * k // weights, size)).tobytes()


def ggml_seconds(name: str, m: int, n: int, k: int) -> float:
    code, data = random_weights(name, n, k)
    backend = ggml("backend_cpu_init")
    ggml("backend_cpu_set_n_threads", backend, c_int(THREADS))
    device, plain = ggml("backend_get_device", backend), ggml("backend_cpu_buffer_type")
    entry = c_char_p(b"ggml_backend_dev_get_extra_bufts")
    address = ggml("backend_reg_get_proc_address", ggml("backend_cpu_reg"), entry)
    extra = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(device)

    def seconds(buffer_type: int) -> float:
        weights, rest = (ggml("init", Parameters(1 << 20, None, True)) for _ in range(2))
        w = ggml("new_tensor_2d", weights, c_int(code), c_int64(k), c_int64(n))
        x = ggml("new_tensor_2d", rest, c_int(0), c_int64(k), c_int64(m))
        out, graph = ggml("mul_mat", rest, w, x), ggml("new_graph", rest)
        ggml("build_forward_expand", graph, out)
        pairs = ((weights, buffer_type), (rest, plain))
        buffers = [ggml("backend_alloc_ctx_tensors_from_buft", *pair) for pair in pairs]
        taken = float("inf")
        if ggml("backend_dev_supports_op", device, out, result=c_bool):
            values = np.random.default_rng(0).random(m * k, np.float32).tobytes()
            for tensor, stored in ((w, data), (x, values)):
                ggml("backend_tensor_set", tensor, stored, c_size_t(0), c_size_t(len(stored)))
            taken = median_seconds(lambda: ggml("backend_graph_compute", backend, graph))
        for buffer in buffers:
            ggml("backend_buffer_free", buffer)
        return taken

    return min(seconds(buffer_type) for buffer_type in (plain, extra[0]) if buffer_type)


if __name__ == "__main__":
    for workload in sys.argv[4:]:
        name, *sizes = workload.split(":")
        m, n, k = map(int, sizes)
        taken = blas_seconds(m, n, k) if PEER == "blas" else ggml_seconds(name, m, n, k)
        print(f"{2 * m * n * k / taken:.4e}", flush=True)

"""Writes random blocks of each weight type, with their values according to gguf or PyTorch.

firmware/tests/kernels/decoders.rs reads the file and describes its layout.
"""

from pathlib import Path

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize
from numpy.typing import NDArray

FIXTURE = Path(__file__).parent.parent / "firmware/tests/kernels/blocks.bin"
WEIGHTS = 512
NAME_BYTES = 20
SPLIT_MXFP4 = "MXFP4 (split)"
# In the order of `WeightType::ALL`.
TYPES = [
    *("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4", SPLIT_MXFP4),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"),
]
FP8_SCALES = {"FP8": torch.float32, "FP8 (BF16 scales)": torch.bfloat16}


def random_blocks(kind: GGMLQuantizationType) -> NDArray[np.uint8]:
    """Random bytes, one block in each row, without the blocks that hold an infinity or a NaN."""
    weights, size = GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(kind.value).integers(0, 256, (2 * WEIGHTS, size), np.uint8)
    with np.errstate(all="ignore"):
        finite = np.isfinite(dequantize(blocks, kind)).all(axis=1)
    return blocks[finite][: WEIGHTS // weights]


def split_mxfp4(blocks: NDArray[np.uint8]) -> bytes:
    """GGUF's blocks as safetensors hold them: neighbours share a byte, and the scales follow."""
    nibbles = np.concatenate([blocks[:, 1:] & 15, blocks[:, 1:] >> 4], axis=1)
    return (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).tobytes() + blocks[:, 0].tobytes()


def record(name: str) -> bytes:
    kind = GGMLQuantizationType["MXFP4" if name == SPLIT_MXFP4 else name]
    blocks = random_blocks(kind)
    stored = split_mxfp4(blocks) if name == SPLIT_MXFP4 else blocks.tobytes()
    return (
        name.ljust(NAME_BYTES).encode() + stored + dequantize(blocks, kind).astype("<f4").tobytes()
    )


def fp8_record(name: str) -> bytes:
    """Every code but the two for NaN."""
    codes = torch.arange(WEIGHTS).to(torch.uint8)
    codes[codes & 127 == 127] = 1
    scales = torch.tensor([0.3, 1.7e-4, -2.9, 41.0], dtype=FP8_SCALES[name])
    values = codes.view(torch.float8_e4m3fn).float().reshape(-1, 128) * scales.float()[:, None]
    tensors = (tensor.view(torch.uint8).numpy().tobytes() for tensor in (codes, scales, values))
    return name.ljust(NAME_BYTES).encode() + b"".join(tensors)


if __name__ == "__main__":
    FIXTURE.write_bytes(b"".join([*map(record, TYPES), *map(fp8_record, FP8_SCALES)]))

"""Writes random blocks of each weight type, with their values according to gguf,
compressed-tensors or PyTorch.

firmware/tests/kernels/decoders.rs reads the file and describes its layout.
"""

from pathlib import Path

import numpy as np
import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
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
INT4_SCALES = {"INT4": torch.bfloat16, "INT4 (F16 scales)": torch.float16}
# Zero, subnormals, the ends of the normal range, and some between.
E4M3_SCALES = [0, 1, 2, 5, 7, 8, 9, 15, 16, 126, *range(19, 126, 5)]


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


def tensor_record(name: str, *tensors: torch.Tensor) -> bytes:
    stored = (tensor.contiguous().view(torch.uint8).numpy().tobytes() for tensor in tensors)
    return name.ljust(NAME_BYTES).encode() + b"".join(stored)


def e4m3_codes() -> torch.Tensor:
    """Every code but the two for NaN."""
    codes = torch.arange(WEIGHTS).to(torch.uint8)
    codes[codes & 127 == 127] = 1
    return codes.view(torch.float8_e4m3fn)


def random_nibbles() -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(0, 256, (1, WEIGHTS // 2), generator=generator).byte()


def fp8_record(name: str) -> bytes:
    codes = e4m3_codes()
    scales = torch.tensor([0.3, 1.7e-4, -2.9, 41.0], dtype=FP8_SCALES[name])
    values = codes.float().reshape(-1, 128) * scales.float()[:, None]
    return tensor_record(name, codes, scales, values)


def e8m0_record() -> bytes:
    codes = e4m3_codes()
    scales = torch.tensor([127, 114, 60, 135], dtype=torch.uint8).view(torch.float8_e8m0fnu)
    values = codes.float().reshape(-1, 128) * scales.float()[:, None]
    return tensor_record("FP8 (E8M0 scales)", codes, scales, values)


def int4_record(name: str) -> bytes:
    packed = random_nibbles().view(torch.int32)
    scales = ((-2.3) ** torch.arange(-13, 3)).to(INT4_SCALES[name])
    levels = unpack_from_int32(packed, 4, torch.Size([1, WEIGHTS]))
    return tensor_record(name, packed, scales, levels.reshape(-1, 32) * scales.float()[:, None])


def nvfp4_record() -> bytes:
    kind = GGMLQuantizationType.NVFP4
    blocks = random_blocks(kind)
    blocks[:, :4] = np.reshape([*E4M3_SCALES[:-1], 127], (-1, 4))
    values = dequantize(blocks, kind).astype("<f4")
    return tensor_record("NVFP4", torch.tensor(blocks), torch.tensor(values))


def split_nvfp4_record() -> bytes:
    packed = random_nibbles()
    scales = torch.tensor(E4M3_SCALES, dtype=torch.uint8).view(torch.float8_e4m3fn)
    # The kernels multiply integers, which have no negative zero.
    levels = unpack_fp4_from_uint8(packed, 1, WEIGHTS, torch.float32) + 0.0
    values = levels.reshape(-1, 16) * scales.float()[:, None]
    return tensor_record("NVFP4 (split)", packed, scales, values)


if __name__ == "__main__":
    records = [*map(record, TYPES), *map(fp8_record, FP8_SCALES), *map(int4_record, INT4_SCALES)]
    records += [nvfp4_record(), split_nvfp4_record()]
    records.append(tensor_record("FP8 (per tensor)", e4m3_codes(), e4m3_codes().float()))
    records.append(e8m0_record())
    FIXTURE.write_bytes(b"".join(records))

"""Writes the codebooks of the low-bit GGUF types, taken from the gguf package.

firmware/src/kernels/quant/codebooks.rs reads the file and describes its layout.
"""

from pathlib import Path

import numpy as np
from gguf import quants

OUT = Path(__file__).parent.parent / "firmware/src/kernels/quant/codebooks.bin"
TYPES = ["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]


def entries(name: str) -> bytes:
    kind = getattr(quants, name)
    kind.init_grid()
    numbers = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape))
    nibbles = numbers if numbers.shape[1] == 4 else numbers[:, :4] | numbers[:, 4:] << 2
    return bytes((nibbles << np.array([0, 8, 4, 12])).sum(axis=1).astype("<u2"))


if __name__ == "__main__":
    OUT.write_bytes(b"".join(map(entries, TYPES)))

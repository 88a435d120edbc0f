"""Writes a Llama of width 2,048 with random F16 weights and no tokenizer, for llama-quantize.

    python scripts/make_stand_in.py OUT.gguf

The K types need rows that 256 divides, which the small real models do not have.
"""

import sys

import gguf
import numpy as np

WIDTH, HIDDEN, LAYERS, HEADS, KV_HEADS, VOCABULARY = 2048, 5632, 12, 32, 8, 49152
KV_WIDTH = WIDTH // HEADS * KV_HEADS
LAYER_SHAPES = {
    "attn_norm": (WIDTH,),
    "attn_q": (WIDTH, WIDTH),
    "attn_k": (KV_WIDTH, WIDTH),
    "attn_v": (KV_WIDTH, WIDTH),
    "attn_output": (WIDTH, WIDTH),
    "ffn_norm": (WIDTH,),
    "ffn_gate": (HIDDEN, WIDTH),
    "ffn_up": (HIDDEN, WIDTH),
    "ffn_down": (WIDTH, HIDDEN),
}


def main() -> None:
    writer = gguf.GGUFWriter(sys.argv[1], "llama")
    writer.add_context_length(8192)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_block_count(LAYERS)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(VOCABULARY)
    writer.add_tokenizer_model("none")

    shapes = {"token_embd": (VOCABULARY, WIDTH), "output_norm": (WIDTH,)} | {
        f"blk.{layer}.{name}": shape
        for layer in range(LAYERS)
        for name, shape in LAYER_SHAPES.items()
    }
    # Matrices are windows on one pool of noise, which keeps this quick and small.
    random = np.random.default_rng(0)
    pool = (0.02 * random.standard_normal(VOCABULARY * WIDTH, np.float32)).astype(np.float16)
    for name, shape in shapes.items():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
        else:
            size = int(np.prod(shape))
            start = random.integers(pool.size - size + 1)
            writer.add_tensor(f"{name}.weight", pool[start : start + size].reshape(shape))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()

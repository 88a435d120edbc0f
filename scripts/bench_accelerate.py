"""Prints the decode speed, in tokens a second, of transformers with accelerate's disk offload.

`cargo xtask bench stream` runs this inside a memory cgroup. Loading and the prompt are not timed.
"""

import argparse
import time

import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder of safetensors")
    parser.add_argument("offload", help="an empty folder on the same disk")
    parser.add_argument("prompt")
    parser.add_argument("--keep-mib", type=int, required=True, help="weights kept in RAM")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--tokens", type=int, required=True)
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    prompt = Tokenizer.from_file(f"{args.model}/tokenizer.json").encode(args.prompt).ids
    model = AutoModelForCausalLM.from_pretrained(
        args.model,
        dtype="auto",
        device_map="auto",
        max_memory={"cpu": args.keep_mib << 20},
        offload_folder=args.offload,
    )
    with torch.inference_mode():
        step = model(torch.tensor([prompt]), use_cache=True)
        start = time.perf_counter()
        for _ in range(args.tokens):
            token = step.logits[:, -1:].argmax(-1)
            step = model(token, past_key_values=step.past_key_values, use_cache=True)
        print(args.tokens / (time.perf_counter() - start))


if __name__ == "__main__":
    main()

"""Writes what transformers makes of some prompts in FP32, for `cargo xtask test --real`.

python scripts/make_reference.py MODEL FILE.json
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

TOKENS = 16
BEST_LOGITS = 20
PROMPTS = [
    ("The three largest rivers of Europe are", True),
    ("def is_prime(n):\n    # 2, 3, 5, 7, 11 →", True),
    ("Why does a reservoir need a spillway? Answer in two sentences.", False),
]
"""Each text, and whether it goes past the chat template."""


def continue_greedily(model: Any, prompt_tokens: list[int]) -> dict[str, Any]:
    """The next tokens, with the end-of-text token ignored."""
    tokens: list[int] = []
    steps = []
    for _ in range(TOKENS):
        steps.append(model(torch.tensor([prompt_tokens + tokens])).logits[0, -1].topk(BEST_LOGITS))
        tokens.append(int(steps[-1].indices[0]))
    return {
        "prompt_tokens": prompt_tokens,
        "tokens": tokens,
        "margins": [round(float(best.values[0] - best.values[1]), 4) for best in steps],
        "first_logits": [
            [int(token), round(float(logit), 4)]
            for token, logit in zip(steps[0].indices, steps[0].values, strict=True)
        ],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)

    cases = []
    for prompt, raw in PROMPTS:
        if raw:
            encoded = tokenizer(prompt)
        else:
            messages = [{"role": "user", "content": prompt}]
            encoded = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_dict=True
            )
        with torch.no_grad():
            answer = continue_greedily(model, encoded["input_ids"])
        cases.append({"prompt": prompt, "raw": raw, **answer})
    args.output.write_text(json.dumps({"model": args.model, "cases": cases}) + "\n")


if __name__ == "__main__":
    main()

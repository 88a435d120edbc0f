"""Scores a multiple-choice task with lm-evaluation-harness, through a running `forebay serve` and
through its own transformers backend. Fails unless both choose alike, but for near ties.

Usage: check_lm_eval.py URL MODEL, where MODEL is the hub name or the folder of the served weights.
The questions and their answers in questions.jsonl were written by a model.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.tasks import TaskManager

QUESTIONS = Path(__file__).with_name("questions.jsonl")
# In nats, for the sum over a choice's tokens. Forebay's KV cache has 16 bits, and the reference 32.
TOLERANCE = 0.05


def scores(backend: str, arguments: dict[str, Any], cache: str) -> list[list[float]]:
    """The log-likelihood of each choice of each question."""
    task = {
        "task": "forebay_questions",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(QUESTIONS)}, "cache_dir": cache},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    results = lm_eval.simple_evaluate(
        model=backend,
        model_args=arguments,
        tasks=[task],
        task_manager=TaskManager(include_defaults=False),
        batch_size=8,
        device="cpu",
        bootstrap_iters=0,
    )
    print(f"{backend}: accuracy {results['results'][task['task']]['acc,none']:.3f}")
    samples = sorted(results["samples"][task["task"]], key=lambda sample: sample["doc_id"])
    return [[score for score, _ in sample["filtered_resps"]] for sample in samples]


def best(row: list[float]) -> int:
    """The likeliest choice."""
    return row.index(max(row))


def main() -> None:
    """Scores that agree within the tolerance can choose differently only at a near tie."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("model")
    args = parser.parse_args()
    url = args.url.rstrip("/").removesuffix("/v1") + "/v1/completions"
    server = {"base_url": url, "model": args.model, "tokenizer_backend": "huggingface"}
    with tempfile.TemporaryDirectory() as cache:
        served = scores("local-completions", server, cache)
        expected = scores("hf", {"pretrained": args.model, "dtype": "float32"}, cache)

    rows = list(zip(served, expected, strict=True))
    gaps = [abs(a - b) for ours, theirs in rows for a, b in zip(ours, theirs, strict=True)]
    same = sum(best(ours) == best(theirs) for ours, theirs in rows)
    print(f"the same answer to {same} of {len(rows)} questions")
    print(f"the largest difference among {len(gaps)} scores: {max(gaps):.4f}")
    if not all(gap <= TOLERANCE for gap in gaps):
        sys.exit(f"error: a score differs from transformers' by more than {TOLERANCE}")


if __name__ == "__main__":
    main()

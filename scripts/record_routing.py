"""Records which experts granite-3.1-1b-a400m-instruct chooses while it answers some questions.

    python scripts/record_routing.py FOREBAY MODEL held-out host/tests/fixtures/routing.bin

The file has a little-endian 32-bit set of experts for each of the 24 layers of each step, the
prefill steps included. The cache's constants were chosen on the `tuning` questions alone.
"""

import argparse
import json
import struct
import subprocess
import tempfile
from pathlib import Path

TOKENS = 128
QUESTIONS = {
    "tuning": [
        "Explain how a refrigerator works.",
        "Write a Python function that merges two sorted lists, with tests.",
        "Tell a story about a lighthouse keeper and a storm.",
        "A train covers 240 km in 3 hours. How long does it need for 400 km? Show your steps.",
        "Beschreibe die Geschichte der Stadt Hamburg.",
        "Give me a detailed recipe for lentil soup.",
    ],
    "held-out": [
        "What were the causes of the French Revolution?",
        "Write a SQL schema for a lending library, and a query for overdue books.",
        "Compose a long poem about autumn in the mountains.",
        "Prove that the square root of two is irrational.",
        "Explica las ventajas y desventajas de la energía solar.",
        "Draft a letter to my landlord about a broken heater.",
    ],
}


def record(forebay: str, model: str, question: str) -> list[int]:
    """The sets of one answer."""
    with tempfile.NamedTemporaryFile() as trace:
        flags = f"-n {TOKENS} --ignore-eos --no-speculation --temperature 0 --json".split()
        command = [forebay, "run", model, "-p", question, "--trace", trace.name, *flags]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        events = json.loads(Path(trace.name).read_text())["traceEvents"]
    chosen = (event["args"]["chosen"] for event in events if event["name"] == "experts")
    return [sum(1 << expert for expert in experts) for experts in chosen]


def main() -> None:
    """Writes the file."""
    parser = argparse.ArgumentParser(description="Record a model's choices of experts.")
    parser.add_argument("forebay")
    parser.add_argument("model")
    parser.add_argument("questions", choices=QUESTIONS)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    questions = QUESTIONS[arguments.questions]
    sets = [it for text in questions for it in record(arguments.forebay, arguments.model, text)]
    arguments.out.write_bytes(struct.pack(f"<{len(sets)}I", *sets))


if __name__ == "__main__":
    main()

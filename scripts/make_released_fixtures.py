"""Writes the golden files of a release: plan files, prompt caches and batch results.

    python scripts/make_released_fixtures.py RELEASED_BINARY host/tests/fixtures/released

The files stand for what users have on their disks, so only the binary of that release may write
them. When a test of them fails, mend the reader. A later release gets a folder of its own.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

FIXTURES = Path(__file__).resolve().parent.parent / "host/tests/fixtures"

# Dense, MoE, sliding window, short convolution and Gated DeltaNet.
MODELS = ["llama", "qwen3-moe", "qwen2-window", "lfm2", "qwen3-next"]

# Nothing is left to the machine: memory and cores are given, and the kernels are the scalar ones.
COMMON = "--memory 96MiB --cores 2"
PLANS = {
    "resident": f"{COMMON} --context 96",
    "streamed": f"{COMMON} --context 96 --sram 96KiB --hbm 256KiB --host-cache 0"
    " --residency dense-disk-stream",
    "two-chips": f"{COMMON} --context 96 --chips 2 --parallel 2",
}

# Sampled, because a draw is moved by a wrong state more easily than the likeliest token is.
CHAT = f"{COMMON} --context 256 -n 16 --temperature 1 --seed 2"
FIRST_MESSAGE = "a message that is long enough to fill more than one block of the KV cache"
NEXT_MESSAGE = "more"
TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}assistant:"

PROMPTS: list[dict[str, Any]] = [
    {"prompt": "no settings and no id"},
    {"id": "raw", "prompt": "one two", "raw": True, "max_tokens": 4},
    {
        "id": "messages",
        "messages": [{"role": "system", "content": "be brief"}, {"role": "user", "content": "hi"}],
        "max_tokens": 3,
    },
    {"id": 70, "tokens": [9], "max_tokens": 0},
    {"id": ["a", 1], "tokens": [9, 10, 100], "temperature": 1, "seed": 7, "max_tokens": 5},
    {"id": "all", "tokens": [5], "temperature": 0.7, "top_k": 40, "top_p": 0.95, "seed": 0},
    {"id": "unseeded", "tokens": [5], "temperature": 2.5, "top_p": 0, "max_tokens": 2},
    {"id": "largest", "tokens": [5], "top_k": 2**64 - 1, "seed": 2**64 - 1, "max_tokens": 2},
    # Each side of the two points at which a float is written with an exponent.
    *(
        {"id": f"t={value}", "tokens": [5], "temperature": value, "seed": 1, "max_tokens": 1}
        for value in [-0.0, 1e-45, 1.5e-7, 9.9999e-5, 1e-4, 1 / 3, 100, 9.999999e15, 1e16, 3.4e38]
    ),
]
BATCHES = {
    "defaults": f"{COMMON} --context 64",
    "flags": f"{COMMON} --context 64 --ignore-eos --raw -n 6"
    " --temperature 0.8 --top-k 5 --top-p 0.9 --seed 3",
}


def tokenizer() -> dict[str, Any]:
    """One with the fixtures' 101 tokens: three special ones, and single characters."""
    special = ["<unk>", "<s>", "</s>"]
    pieces = special + [chr(code) for code in range(ord("!"), ord("~") + 1)] + list("ĠĊĉč")
    result: dict[str, Any] = json.loads((FIXTURES / "text/smollm/tokenizer.json").read_text())
    result["model"] |= {"vocab": {piece: at for at, piece in enumerate(pieces)}, "merges": []}
    switches = dict.fromkeys(["normalized", "single_word", "lstrip", "rstrip"], False)
    result["added_tokens"] = [
        {"id": at, "content": piece, "special": True, **switches}
        for at, piece in enumerate(special)
    ]
    return result


def copy_model(name: str, scratch: Path) -> Path:
    """The fixture as a safetensors folder. Some fixtures share another's weights."""
    models = FIXTURES / "models"
    weights = json.loads((models / name / "expected.json").read_text())["safetensors"]
    folder = scratch / name
    folder.mkdir()
    shutil.copy(models / name / "config.json", folder)
    shutil.copy(models / weights, folder)
    return folder


def main(binary: Path, out: Path, scratch: Path) -> None:
    def forebay(verb: str, model: Path, flags: str, *more: str | Path, stdin: str = "") -> Any:
        command = [binary, verb, model, "--json", *flags.split(), *more]
        environment = os.environ | {"FOREBAY_ISA": "scalar"}
        return json.loads(subprocess.check_output(command, input=stdin.encode(), env=environment))

    out.mkdir()
    (out / "tokenizer.json").write_text(json.dumps(tokenizer()) + "\n")
    (out / "chat_template.jinja").write_text(TEMPLATE)
    (out / "prompts.jsonl").write_text("".join(json.dumps(line) + "\n" for line in PROMPTS))

    plans: list[dict[str, Any]] = []
    caches: list[dict[str, Any]] = []
    for name in MODELS:
        model = copy_model(name, scratch)
        for kind, flags in PLANS.items():
            file = f"{name}.{kind}.plan"
            forebay("plan", model, flags, "-o", out / file)
            run = forebay("run", model, f"{COMMON} --tokens 1 -n 1", "--plan", out / file)
            followed = {key: run[key] for key in ["residency", "chips", "context"]}
            plans.append({"model": name, "file": file, "report": followed})

        for file in ["tokenizer.json", "chat_template.jinja"]:
            shutil.copy(out / file, model)
        cache = scratch / f"{name}.cache"
        forebay("chat", model, CHAT, "--prompt-cache", cache, stdin=FIRST_MESSAGE)
        shutil.copyfile(cache, out / cache.name)
        resumed = forebay("chat", model, CHAT, "--prompt-cache", cache, stdin=NEXT_MESSAGE)
        case = {"model": name, "file": cache.name, "flags": CHAT, "message": NEXT_MESSAGE}
        caches.append(case | {"answer": resumed["answers"][0]})

    batches: list[dict[str, Any]] = []
    for kind, flags in BATCHES.items():
        file = f"{kind}.results.jsonl"
        forebay("run", scratch / "llama", flags, "--batch", out / "prompts.jsonl", "-o", out / file)
        batches.append({"model": "llama", "file": file, "flags": flags})

    for name, cases in [("plans", plans), ("caches", caches), ("batches", batches)]:
        (out / f"{name}.jsonl").write_text("".join(json.dumps(case) + "\n" for case in cases))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=Path(sys.argv[2]).parent) as temporary:
        main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]), Path(temporary))

"""Writes the golden files of a sliding window that a conversation has left far behind.

    python scripts/make_window_fixtures.py RELEASE_0_1_0 BINARY host/tests/fixtures/windows

Release 0.1.0 keeps every block, and writes the `whole` plan and prompt cache, and the answer that
follows. A binary with a window pool writes the `pooled` ones. They stand for what users have on
their disks: when a test of them fails, mend the reader.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from make_released_fixtures import FIRST_MESSAGE, FIXTURES, NEXT_MESSAGE, copy_model

COMMON = "--memory 96MiB --cores 1 --context 512"
CHAT = f"{COMMON} -n 16 --temperature 1 --seed 2"


def main(released: Path, pooled: Path, out: Path, scratch: Path) -> None:
    model = copy_model("qwen2-window", scratch)
    for file in ["tokenizer.json", "chat_template.jinja"]:
        shutil.copy(FIXTURES / "released" / file, model)

    def forebay(binary: Path, verb: str, flags: str, *more: str | Path, stdin: str = "") -> Any:
        command = [binary, verb, model, "--json", *flags.split(), *more]
        environment = os.environ | {"FOREBAY_ISA": "scalar"}
        return json.loads(subprocess.check_output(command, input=stdin.encode(), env=environment))

    out.mkdir()
    for name, binary in [("whole", released), ("pooled", pooled)]:
        forebay(binary, "plan", COMMON, "-o", out / f"{name}.plan")
        cache = scratch / f"{name}.cache"
        forebay(binary, "chat", CHAT, "--prompt-cache", cache, stdin=4 * FIRST_MESSAGE)
        shutil.copyfile(cache, out / cache.name)
    cache = scratch / "whole.cache"
    resumed = forebay(released, "chat", CHAT, "--prompt-cache", cache, stdin=NEXT_MESSAGE)
    (out / "answer.json").write_text(json.dumps(resumed["answers"][0]) + "\n")


if __name__ == "__main__":
    released, pooled, out = (Path(argument).resolve() for argument in sys.argv[1:])
    with tempfile.TemporaryDirectory(dir=out.parent) as temporary:
        main(released, pooled, out, Path(temporary))

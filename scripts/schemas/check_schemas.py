"""Holds a server's answers to the schemas in cases.json, by the jsonschema package.

Usage: check_schemas.py URL SEEDS. Each schema gets one sampled request for each seed.
"""

import json
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, time
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker

MAX_TOKENS = 512
PARALLEL = 8

# The package checks these two only with a further one installed.
FORMATS = FormatChecker()
FORMATS.checks("date-time", ValueError)(lambda text: bool(datetime.fromisoformat(text).tzinfo))
FORMATS.checks("time", ValueError)(lambda text: bool(time.fromisoformat(text).tzinfo))


def ask(url: str, schema: dict[str, Any], prompt: str, seed: int) -> dict[str, Any]:
    body = {
        "messages": [{"role": "user", "content": prompt}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
        "temperature": 1,
        "seed": seed,
        "max_tokens": MAX_TOKENS,
    }
    request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode())
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(request, timeout=600) as response:
        return json.load(response)


def check(url: str, case: dict[str, Any], seed: int) -> int | None:
    """The answer's tokens, or None if it is wrong."""
    try:
        answer = ask(url, case["schema"], case["prompt"], seed)
    except urllib.error.HTTPError as error:
        print(f"{case['name']}, seed {seed}: {error.code} {error.read().decode()}")
        return None
    choice = answer["choices"][0]
    text = choice["message"]["content"]
    validator = Draft202012Validator(case["schema"], format_checker=FORMATS)
    try:
        faults = [error.message for error in validator.iter_errors(json.loads(text))]
    except ValueError as error:
        faults = [f"not JSON: {error}"]
    if choice["finish_reason"] != "stop":
        faults.append(f"it did not end within {MAX_TOKENS} tokens")
    if faults:
        print(f"{case['name']}, seed {seed}: {'; '.join(faults)}: {text!r}")
        return None
    return answer["usage"]["completion_tokens"]


def is_refused_by_name(url: str) -> bool:
    try:
        ask(url, {"type": "array", "uniqueItems": True}, "Name some colours.", 0)
    except urllib.error.HTTPError as error:
        return error.code == 400 and b"uniqueItems" in error.read()
    return False


def main() -> None:
    url = sys.argv[1]
    cases = json.loads(Path(__file__).with_name("cases.json").read_text(encoding="utf-8"))
    requests = [(case, seed) for seed in range(int(sys.argv[2])) for case in cases]
    with ThreadPoolExecutor(PARALLEL) as pool:
        outcomes = list(pool.map(lambda request: check(url, *request), requests))
    valid = [tokens for tokens in outcomes if tokens is not None]
    print(f"{len(valid)} of {len(requests)} answers to {len(cases)} schemas are valid")
    print(f"the longest has {max(valid, default=0)} tokens")
    if not is_refused_by_name(url):
        sys.exit("a schema with uniqueItems did not get a 400 that names it")
    if len(valid) < len(requests):
        sys.exit(1)


if __name__ == "__main__":
    main()

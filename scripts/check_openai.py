"""Uses a running `forebay serve` through the official `openai` client, and fails on any surprise.

`cargo xtask bench serve` starts the server, with one slot, no queue and an instruct model.
"""

import json
import sys
from collections.abc import Callable
from typing import Any

import openai

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a city",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}


def user(text: str) -> list[Any]:
    """A conversation of one message."""
    return [{"role": "user", "content": text}]


def check_answers(client: Any, model: str) -> None:
    """Streamed and whole answers agree, and stop strings, seeds and usage hold."""
    ask: dict[str, Any] = {"model": model, "messages": user("Name three fruits."), "max_tokens": 12}
    whole = client.chat.completions.create(**ask, temperature=0)
    text = whole.choices[0].message.content
    chunks = list(
        client.chat.completions.create(
            **ask, temperature=0, stream=True, stream_options={"include_usage": True}
        )
    )
    assert text and text == "".join(c.choices[0].delta.content or "" for c in chunks[:-1])
    usage = chunks[-1].usage
    assert usage.total_tokens == whole.usage.prompt_tokens + whole.usage.completion_tokens
    assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1

    stop = text[5:9]
    stopped = client.chat.completions.create(**ask, temperature=0, stop=[stop]).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (text.split(stop)[0], "stop")

    # The client's type for these chunks forbids the null finish_reason that OpenAI itself sends.
    lenient = openai.OpenAI(base_url=client.base_url, api_key=client.api_key)

    def story(seed: int, **more: Any) -> Any:
        return lenient.completions.create(
            model=model, prompt="Once", max_tokens=8, seed=seed, **more
        )

    first = story(1).choices[0].text
    assert first == "".join(chunk.choices[0].text for chunk in story(1, stream=True))
    assert first != story(2).choices[0].text


def check_tools(client: Any, model: str) -> None:
    """A call comes out, whole or streamed, and its result goes back in."""
    messages = user("What is the weather in Paris?")
    ask: dict[str, Any] = {"model": model, "tools": [WEATHER], "temperature": 0, "max_tokens": 24}
    message = (
        client.chat.completions.create(messages=messages, tool_choice="required", **ask)
        .choices[0]
        .message
    )
    call = message.tool_calls[0]
    assert call.function.name == "get_weather"
    assert "paris" in str(json.loads(call.function.arguments)).lower()
    chunks = client.chat.completions.create(
        messages=messages, tool_choice="required", stream=True, **ask
    )
    streamed = [part for chunk in chunks for part in chunk.choices[0].delta.tool_calls or []]
    assert streamed[0].function.arguments == call.function.arguments

    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny, 21 C"}]
    after = client.chat.completions.create(messages=messages, **ask).choices[0].message
    assert after.content or after.tool_calls


def check_errors(client: Any, model: str) -> None:
    """Each refusal becomes the exception that OpenAI's own would."""

    def refused(kind: type, status: int, code: str | None, request: Callable[[], Any]) -> None:
        try:
            request()
        except openai.APIStatusError as error:
            assert (type(error), error.status_code, error.code) == (kind, status, code), error
        else:
            raise AssertionError(f"no {status}")

    def ask(text: str = "Hi", **more: Any) -> Any:
        return client.chat.completions.create(model=model, messages=user(text), **more)

    stranger = client.with_options(api_key="wrong")
    refused(openai.AuthenticationError, 401, "invalid_api_key", stranger.models.list)
    refused(openai.NotFoundError, 404, "model_not_found", lambda: client.models.retrieve("other"))
    refused(openai.BadRequestError, 400, None, lambda: ask(temperature=-1))
    refused(openai.BadRequestError, 400, "context_length_exceeded", lambda: ask("a " * 9000))
    refused(openai.APIStatusError, 413, "request_too_large", lambda: ask("a" * (8 << 20)))
    with ask(stream=True, extra_body={"ignore_eos": True}):
        refused(openai.RateLimitError, 429, "queue_full", ask)


def main() -> None:
    """Takes the server's URL and its key."""
    url, key = sys.argv[1:]
    # Strict validation holds every response against the client's own types.
    client = openai.OpenAI(
        base_url=f"{url}/v1", api_key=key, max_retries=0, _strict_response_validation=True
    )
    model = client.models.list().data[0].id
    assert client.models.retrieve(model).id == model
    for check in (check_answers, check_tools, check_errors):
        check(client, model)
    print(f"openai {openai.__version__}: answers, streams, tools and errors are as expected")


if __name__ == "__main__":
    main()

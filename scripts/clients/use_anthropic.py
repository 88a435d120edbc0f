"""The Messages API through the `anthropic` package. Takes the server's URL and its key."""

import re
import sys
from collections.abc import Callable
from typing import Any

import anthropic
from weather import RESULT, TOO_LONG, Weather, schema, user

GREEDY: dict[str, Any] = {"model": "any", "extra_body": {"temperature": 0}}


def prompt_tokens(usage: Any) -> int:
    """The API counts cached tokens apart."""
    return int(usage.input_tokens + usage.cache_read_input_tokens)


def check_text(client: Any) -> None:
    """Streamed and whole answers agree, and counts, stop sequences and a prefill hold."""
    prompt: dict[str, Any] = {"system": "Answer in words.", "messages": user("Name three fruits.")}
    ask: dict[str, Any] = GREEDY | prompt | {"max_tokens": 10}
    whole = client.messages.create(**ask)
    text = whole.content[0].text
    counted = client.messages.count_tokens(model="any", **prompt).input_tokens
    assert prompt_tokens(whole.usage) == counted
    assert (whole.stop_reason, whole.usage.output_tokens) == ("max_tokens", 10)
    with client.messages.stream(**ask) as stream:
        assert "".join(stream.text_stream) == text
        usage = stream.get_final_message().usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (1, counted - 1)

    first_word, stop = text.split()[:2]
    stopped = client.messages.create(**ask, stop_sequences=[stop])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", stop)
    assert stopped.content[0].text == text.split(stop)[0]

    ask["messages"] = [*ask["messages"], {"role": "assistant", "content": first_word}]
    rest = client.messages.create(**ask | {"max_tokens": 3}).content[0].text
    assert rest and text.startswith(first_word + rest), (text, rest)


def check_tools(client: Any) -> None:
    """A call comes out of a stream, and goes back in with its result."""
    tools = [{"name": "get_weather", "description": "The weather", "input_schema": schema()}]
    ask = GREEDY | {"tools": tools, "max_tokens": 64}
    choice = {"type": "tool", "name": "get_weather"}
    with client.messages.stream(**ask, messages=user(), tool_choice=choice) as stream:
        snapshots = [event.snapshot for event in stream if event.type == "input_json"]
        first = stream.get_final_message()
    (call,) = first.content
    assert (first.stop_reason, call.type, call.name) == ("tool_use", "tool_use", "get_weather")
    assert snapshots[-1] == call.input
    Weather.model_validate(call.input)

    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    messages = [*user(), {"role": "assistant", "content": first.content}]
    messages.append({"role": "user", "content": [result]})
    second = client.beta.messages.create(**ask | {"max_tokens": 4}, messages=messages)
    counted = client.messages.count_tokens(model="any", tools=tools, messages=messages)
    assert second.content and prompt_tokens(second.usage) == counted.input_tokens
    assert counted.input_tokens > prompt_tokens(first.usage)


def check_parse(client: Any) -> None:
    """An answer arrives as the pydantic model that was asked for."""
    parsed = client.messages.parse(**GREEDY, messages=user(), max_tokens=64, output_format=Weather)
    assert isinstance(parsed.parsed_output, Weather)


def check_errors(client: Any) -> None:
    """Each refusal becomes the exception that Anthropic's own would."""

    def refused(kind: type, error_type: str, pattern: str, request: Callable[[], Any]) -> None:
        try:
            request()
        except anthropic.APIStatusError as error:
            body: Any = error.body
            assert (type(error), body["error"]["type"]) == (kind, error_type), error
            assert re.search(pattern, body["error"]["message"]), error
        else:
            raise AssertionError(f"no {error_type}")

    def ask(client: Any, text: str) -> Callable[[], Any]:
        return lambda: client.messages.create(model="any", messages=user(text), max_tokens=1)

    stranger = client.with_options(api_key="wrong")
    refused(anthropic.AuthenticationError, "authentication_error", "key", ask(stranger, "Hi"))
    tokens = client.messages.count_tokens(model="any", messages=user(TOO_LONG)).input_tokens
    too_long = f"^prompt is too long: {tokens} tokens > 8192 maximum$"
    refused(anthropic.BadRequestError, "invalid_request_error", too_long, ask(client, TOO_LONG))


def main() -> None:
    """Strict validation holds every response against the client's own types."""
    url, key = sys.argv[1:]
    client = anthropic.Anthropic(
        base_url=url, api_key=key, max_retries=0, _strict_response_validation=True
    )
    for check in (check_text, check_tools, check_parse, check_errors):
        check(client)
    print(f"anthropic {anthropic.__version__}: text, tools, counts and errors are as expected")


if __name__ == "__main__":
    main()

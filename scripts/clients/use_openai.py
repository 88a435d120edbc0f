"""`parse` and the Responses API through the `openai` package. Takes the server's URL and its key.

../check_openai.py has plain chat, streams, tools and errors.
"""

import sys
from typing import Any

import openai
from weather import QUESTION, RESULT, TOO_LONG, Weather, schema, user

GREEDY: dict[str, Any] = {"model": "any", "temperature": 0}


def check_parse(client: Any) -> None:
    """Answers and calls arrive as the pydantic model that was asked for."""
    ask = GREEDY | {"messages": user(), "max_tokens": 64}
    message = client.chat.completions.parse(**ask, response_format=Weather).choices[0].message
    assert isinstance(message.parsed, Weather)
    with client.chat.completions.stream(**ask, response_format=Weather) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == message.parsed

    tools = [openai.pydantic_function_tool(Weather)]
    called = client.chat.completions.parse(**ask, tools=tools, tool_choice="required")
    assert isinstance(called.choices[0].message.tool_calls[0].function.parsed_arguments, Weather)


def check_responses(client: Any) -> None:
    """A response says what a chat completion says, whole, streamed or parsed."""
    system = "Answer briefly."
    messages = [{"role": "system", "content": system}, *user()]
    chat = client.chat.completions.create(**GREEDY, messages=messages, max_tokens=8)
    ask = GREEDY | {"instructions": system, "input": QUESTION, "max_output_tokens": 8}
    whole = client.responses.create(**ask)
    assert whole.output_text == chat.choices[0].message.content
    assert whole.usage.input_tokens == chat.usage.prompt_tokens
    assert whole.usage.input_tokens_details.cached_tokens == chat.usage.prompt_tokens - 1
    assert (whole.status == "incomplete") == (chat.choices[0].finish_reason == "length")
    events = client.responses.create(**ask, stream=True)
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == whole.output_text

    ask["max_output_tokens"] = 64
    parsed = client.responses.parse(**ask, text_format=Weather).output_parsed
    assert isinstance(parsed, Weather)
    with client.responses.stream(**ask, text_format=Weather) as stream:
        assert stream.get_final_response().output_parsed == parsed


def check_response_tools(client: Any) -> None:
    """A call comes out of the stream helper, and goes back in with its output."""
    tool = {"type": "function", "name": "get_weather", "parameters": schema(), "strict": True}
    ask = GREEDY | {"tools": [tool, {"type": "web_search"}], "store": False}
    with client.responses.stream(
        **ask, input=user(), tool_choice="required", max_output_tokens=64
    ) as stream:
        pieces = [it for it in stream if it.type == "response.function_call_arguments.delta"]
        first = stream.get_final_response()
    call = first.output[0]
    assert (call.type, call.name) == ("function_call", "get_weather")
    assert pieces[0].snapshot == call.arguments
    Weather.model_validate_json(call.arguments)

    output = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    second = client.responses.create(**ask, input=[*user(), call, output], max_output_tokens=4)
    assert second.output and second.usage.input_tokens > first.usage.input_tokens
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens // 2


def check_response_errors(client: Any) -> None:
    """State is refused by name, and a full context has its code in a stream too."""
    cases: list[tuple[dict[str, Any], str | None, str | None]] = [
        ({"input": "Hi", "previous_response_id": "resp_1"}, None, "previous_response_id"),
        ({"input": TOO_LONG}, "context_length_exceeded", None),
        ({"input": TOO_LONG, "stream": True}, "context_length_exceeded", None),
    ]
    for more, code, param in cases:
        try:
            list(client.responses.create(model="any", **more))
        except openai.APIError as error:
            assert (error.code, error.param) == (code, param), error
        else:
            raise AssertionError(f"no error for {list(more)}")


def main() -> None:
    """Strict validation holds every response against the client's own types."""
    url, key = sys.argv[1:]
    client = openai.OpenAI(
        base_url=f"{url}/v1", api_key=key, max_retries=0, _strict_response_validation=True
    )
    for check in (check_parse, check_responses, check_response_tools, check_response_errors):
        check(client)
    print(f"openai {openai.__version__}: parse and responses are as expected")


if __name__ == "__main__":
    main()

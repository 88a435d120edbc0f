"""LangChain's structured output and its context error. Takes the server's URL and its key."""

import sys
from importlib.metadata import version
from typing import Any

from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI
from weather import QUESTION, TOO_LONG, Weather

# JSON mode holds an answer only to being an object, so the prompt must give its shape.
COPY = 'Repeat this JSON exactly: {"city": "Paris", "unit": "deg-c"}'


def check_structured_output(model: Any) -> None:
    """All three methods give the pydantic model."""
    for method, prompt in [
        ("json_schema", QUESTION),
        ("function_calling", QUESTION),
        ("json_mode", COPY),
    ]:
        answer = model.with_structured_output(Weather, method=method).invoke(prompt)
        assert isinstance(answer, Weather), (method, answer)


def check_overflow(model: Any) -> None:
    """Agents trim their history on this exception."""
    for ask in (model.invoke, lambda prompt: list(model.stream(prompt))):
        try:
            ask(TOO_LONG)
        except ContextOverflowError:
            continue
        raise AssertionError("a prompt that is too long was answered")


def main() -> None:
    """Goes through chat completions, and then through the Responses API."""
    url, key = sys.argv[1:]
    for uses_responses in (False, True):
        model = ChatOpenAI(
            base_url=f"{url}/v1",
            api_key=key,
            model="any",
            temperature=0,
            max_tokens=64,
            max_retries=0,
            use_responses_api=uses_responses,
        )
        check_structured_output(model)
        check_overflow(model)
    print(f"langchain-openai {version('langchain-openai')}: structured output is as expected")


if __name__ == "__main__":
    main()

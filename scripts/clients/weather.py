"""The question, the tool and the schema that every client's check uses."""

from typing import Any, Literal

import pydantic

QUESTION = "What is the weather in Paris?"
RESULT = "Sunny, 21 C"
# More than SmolLM2's context of 8,192 tokens.
TOO_LONG = "a " * 9000


class Weather(pydantic.BaseModel):
    """The weather in a city."""

    # Bounded, so that a small model's answer ends. It would not choose such units by itself.
    city: Literal["Oslo", "Paris", "Lima"]
    unit: Literal["deg-c", "deg-f"]


def schema() -> dict[str, Any]:
    """`Weather` as a strict JSON schema."""
    return Weather.model_json_schema() | {"additionalProperties": False}


def user(text: str = QUESTION) -> list[Any]:
    """A conversation of one message."""
    return [{"role": "user", "content": text}]

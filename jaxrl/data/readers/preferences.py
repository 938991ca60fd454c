"""Reads a record's `chosen` and `rejected` columns, and finds the prompt where they hold it themselves."""

import itertools
import math
import os
import reprlib
from typing import Any, NamedTuple

from jaxrl.data.rows import Messages, as_messages, checked_messages, checked_prompt, text_of
from jaxrl.errors import DataError

SIDES = ("chosen", "rejected")
MARGIN = "margin"


class Preference(NamedTuple):
    prompt: Any
    chosen: str | Messages
    rejected: str | Messages
    is_verbatim: bool = False
    """Whether the prompt is only the start that two whole texts share, and so no user's turn."""


def read_preference(record: dict[str, Any], prompts: list[Any], place: str) -> Preference:
    """Returns the prompt, and what follows it on each side. `prompts` has the prompt column's value, if it is there."""
    chosen, rejected = (_checked_side(record.get(side), f"{place}, column {side!r}") for side in SIDES)
    if isinstance(chosen, str) and isinstance(rejected, str):
        return Preference(prompts[0], chosen, rejected) if prompts else _split_texts(chosen, rejected, place)
    prompt = prompts[0] if prompts else None
    chosen, rejected = as_reply(chosen), as_reply(rejected)
    if prompt is not None and chosen[0]["role"] == rejected[0]["role"] == "assistant":
        return Preference(prompt, chosen, rejected)
    preference = _split_conversations(chosen, rejected, place)
    if prompt is not None:
        _check_repeated(checked_prompt(prompt, f"{place}, the prompt"), preference.prompt, place)
    return preference


def read_margin(value: Any, place: str) -> float:
    try:
        margin = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        margin = math.nan
    if not math.isfinite(margin):
        raise DataError(f"{place}, column {MARGIN!r}, is {reprlib.repr(value)}; it should be a number, such as 0.5.")
    return margin


def as_reply(side: str | Messages) -> Messages:
    return [{"role": "assistant", "content": side}] if isinstance(side, str) else side


def _checked_side(value: Any, place: str) -> str | Messages:
    if isinstance(value, str) or (type(value) in (int, float) and math.isfinite(value)):
        return str(value)
    messages = [value] if isinstance(value, dict) else value
    if not (isinstance(messages, list) and messages):
        raise DataError(f"{place}, is {reprlib.repr(value)}; it should be text or a list of chat messages.")
    messages = checked_messages(messages, place)
    if messages[-1]["role"] != "assistant":
        raise DataError(f"{place}, ends with the role {messages[-1]['role']!r}; it should end with the assistant's.")
    return messages


def _split_texts(chosen: str, rejected: str, place: str) -> Preference:
    # A space belongs to the token that follows it.
    prompt = os.path.commonprefix([chosen, rejected]).removesuffix(" ")  # noqa: RUF071 (text, not paths)
    if not prompt.strip():
        raise _no_prompt(place)
    return Preference(prompt, chosen[len(prompt) :], rejected[len(prompt) :], is_verbatim=True)


def _split_conversations(chosen: Messages, rejected: Messages, place: str) -> Preference:
    turns = zip(chosen[:-1], rejected[:-1], strict=False)
    shared = len(list(itertools.takewhile(lambda both: both[0] == both[1], turns)))
    while shared and chosen[shared - 1]["role"] == "assistant":
        shared -= 1
    if not chosen[shared]["role"] == rejected[shared]["role"] == "assistant":
        raise DataError(
            f"{place}: chosen and rejected differ in message {shared + 1}, which is not the assistant's in both. "
            "They should be two replies to one prompt."
        )
    if not shared:
        raise _no_prompt(place)
    return Preference(chosen[:shared], chosen[shared:], rejected[shared:])


def _check_repeated(prompt: str | Messages, shared: Messages, place: str) -> None:
    """Checks that a prompt column beside two whole conversations only repeats them, since it is not read."""
    texts = {text_of(message).strip() for message in shared}
    if any(text_of(message).strip() not in texts for message in as_messages(prompt)):
        raise DataError(
            f"{place} has a prompt, but chosen and rejected are conversations with another. "
            "Keep only the assistant's replies in them, or leave the prompt out."
        )


def _no_prompt(place: str) -> DataError:
    return DataError(
        f"{place} has no prompt, and chosen and rejected do not start with one that they share. "
        "If it is in another column, name that in data.prompt_column."
    )

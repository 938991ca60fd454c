"""Rows as text to imitate: for supervised fine-tuning, and for the pre-training loss."""

import dataclasses
import os
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool

from jaxrl.data.completions import Completions
from jaxrl.data.encoder import Encoder
from jaxrl.data.rows import Messages, Row, as_messages, checked_messages, text_of
from jaxrl.data.vision.pictures import Illustrated
from jaxrl.errors import DataError


@dataclasses.dataclass(frozen=True)
class Example:
    context: list[int]
    """The tokens before the first target; at least one."""
    rest: list[int]
    is_target: list[bool]

    @classmethod
    def of(cls, ids: list[int], is_target: Any, place: str) -> "Example":
        is_target = np.array(is_target[: len(ids)]) & ~(
            ids.is_placeholder if isinstance(ids, Illustrated) else np.False_
        )
        targets = np.flatnonzero(is_target[1:]) + 1
        if not targets.size:
            raise DataError(f"{place} has no token to learn.")
        span = slice(targets[0], targets[-1] + 1)
        context = ids.opening(span.start) if isinstance(ids, Illustrated) else ids[: span.start]
        return cls(context, ids[span], is_target[span].tolist())

    def __len__(self) -> int:
        return len(self.context) + len(self.rest)


def stack(examples: Sequence[Example], width: int) -> tuple[Completions, Bool[np.ndarray, "episodes actions"]]:
    """Returns the examples as groups of one, and the mask of their targets."""
    tokens, mask = np.zeros((len(examples), width), np.int32), np.zeros((len(examples), width), bool)
    for row, example in enumerate(examples):
        tokens[row, : len(example.rest)], mask[row, : len(example.rest)] = example.rest, example.is_target
    length = np.array([len(example.rest) for example in examples])
    return Completions([example.context for example in examples], tokens, length), mask


def document(row: Row, encoder: Encoder, max_tokens: int) -> Example:
    """Returns a pre-training row, all of whose tokens are targets, cut at the limit."""
    if isinstance(row.prompt, str):
        ids = [*encoder.tokenise(row.prompt, row.place, templated=False)[0], *encoder.end_ids]
    else:
        ids, _ = encoder.tokenise(encoder.render(row.prompt, row.place, open_turn=False), row.place, templated=True)
    return Example.of(ids[:max_tokens], [True] * max_tokens, row.place)


@dataclasses.dataclass(frozen=True)
class Demonstrations:
    """Encodes rows for supervised fine-tuning."""

    encoder: Encoder
    answer_column: str
    all_tokens: bool
    other_stops: tuple[int, ...] = ()

    def reply(self, row: Row) -> Messages:
        """Returns what follows the prompt: `completion`, or else the answer. A whole conversation needs neither."""
        column = "completion" if row.columns.get("completion") is not None else self.answer_column
        given, place = row.columns.get(column), f"{row.place}, column {column!r}"
        if column != "completion" and as_messages(row.prompt)[-1]["role"] == "assistant":
            return []
        if isinstance(given, list) and given:
            if isinstance(given[0], dict):
                return checked_messages(given, place)
            given = given[0]
        if isinstance(given, str | int | float) and given == given and str(given).strip():
            return [{"role": "assistant", "content": str(given)}]
        if self.all_tokens and not isinstance(given, dict):
            return []
        raise DataError(
            f"{place}, is {reprlib.repr(given)}. sft learns the column 'completion', or else data.answer_column, "
            "or else the assistant's turns of a conversation that ends with one."
        )

    def question(self, row: Row) -> Row:
        """Returns the row as an evaluation needs it: without the turn to learn, which is the answer if it has none."""
        messages = as_messages(row.prompt)
        is_whole = len(messages) > 1 and messages[-1]["role"] == "assistant"
        answer = row.columns.get(self.answer_column)
        is_completed = answer is None and row.columns.get("completion") is not None
        reply = messages[-1:] if is_whole else self.reply(row) if is_completed else []
        answer = text_of(reply[-1]) if answer is None and reply else answer
        prompt = messages[:-1] if is_whole else row.prompt
        return dataclasses.replace(row, prompt=prompt, columns=row.columns | {self.answer_column: answer})

    def __call__(self, row: Row) -> Example:
        reply, (row, pictures) = self.reply(row), self.encoder.illustrate(row)
        is_plain = isinstance(row.prompt, str) and not ((reply or row.system_prompt) and self.encoder.is_templated)
        ids, is_target = self._plain(row, reply) if is_plain else self._conversation(row, reply)
        ids, repeats = self.encoder.expand(ids, pictures, row.place)
        return Example.of(ids, np.repeat(is_target, repeats) | self.all_tokens, row.place)

    def _plain(self, row: Row, reply: Messages) -> tuple[list[int], list[bool]]:
        encoder, text = self.encoder, "".join(map(text_of, reply))
        prompt, _ = encoder.tokenise(str(row.prompt), row.place, templated=False)
        # Apart from the prompt, so that the prompt has the ids that a sampler would give it.
        ids = [*(encoder.tokenise(text, row.place, templated=True)[0] if text else ()), *encoder.end_ids]
        return prompt + ids, [False] * len(prompt) + [True] * len(ids)

    def _conversation(self, row: Row, reply: Messages) -> tuple[list[int], list[bool]]:
        """A turn's targets run from where a sampler would start it up to its stop token."""
        encoder, messages = self.encoder, [*row.messages, *reply]
        text = encoder.render(messages, row.place, open_turn=False)
        ids, ends = encoder.tokenise(text, row.place, templated=True)
        is_target, stops = [False] * len(ids), encoder.stop_ids.union(self.other_stops)
        first = len(messages) - len(reply) if reply else 1
        turns = [turn for turn in range(first, len(messages)) if messages[turn]["role"] == "assistant"]
        for turn in [] if self.all_tokens else turns:
            start = int(np.searchsorted(ends, self._start_of_turn(messages[:turn], text, row.place), side="right"))
            stop = next((index for index in range(start, len(ids)) if ids[index] in stops), None)
            learnt = text[ends[start - 1] : ends[stop - 1] if stop else None]
            if "".join(text_of(messages[turn]).split()) not in "".join(learnt.split()):
                raise _lossy_template(row.place)
            if stop is None:
                if turn != len(messages) - 1:
                    raise DataError(
                        f"{row.place}: the chat template ends the assistant's turns with no stop token of the model's. "
                        "Give the id of the token that does end them as rollout.stop_ids."
                    )
                ids += encoder.end_ids
                stop = len(ids) - 1
            is_target[start : stop + 1] = [True] * (stop + 1 - start)
        return ids, is_target

    def _start_of_turn(self, before: Messages, text: str, place: str) -> int:
        """Returns where in `text` the turn after `before` begins."""
        context = self.encoder.render(before, place, open_turn=True)
        start = len(os.path.commonprefix([context, text]))  # noqa: RUF071 (text, not paths)
        if start < len(context):
            # A template may open a turn with something, such as a thought, that it leaves out of finished ones.
            start = max(end for end in [0, *self.encoder.tokenise(context, place, templated=True)[1]] if end <= start)
        if context[start:].strip() not in self.encoder.closing:
            raise _lossy_template(place)
        return start


def _lossy_template(place: str) -> DataError:
    return DataError(
        f"{place}: the chat template rewrites earlier turns or leaves out part of the assistant's, such as its "
        "thought. Give one turn a row or, if that is refused too, finished text with data.chat_template: false."
    )

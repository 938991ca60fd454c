"""Encodes rows as text to learn, for supervised fine-tuning and for the pre-training loss."""

import dataclasses
import os
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl.data.batch import RolloutBatch
from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.replies.formats import THOUGHT_KEYS
from jaxrl.data.rows import Messages, Row, as_messages, checked_messages, text_of
from jaxrl.data.tool_calls import calls_in
from jaxrl.data.vision.media_tokens import MultimodalIds
from jaxrl.errors import DataError

# How OpenAI, ms-swift, Axolotl and slime mark a turn that is read but not learnt.
_WEIGHT_KEYS = ("weight", "loss", "train", "training", "step_loss_mask")


@dataclasses.dataclass(frozen=True)
class SFTExample:
    """A tokenised text, split before the first token that is learnt."""

    context: list[int]
    """The tokens before the first target; at least one."""
    rest: list[int]
    """The tokens from the first target to the last."""
    is_target: list[bool]
    """Whether each token of `rest` is learnt."""

    @classmethod
    def of(cls, ids: list[int], is_target: Any, place: str) -> "SFTExample":
        is_placeholder = ids.is_placeholder if isinstance(ids, MultimodalIds) else np.False_
        is_target = np.array(is_target[: len(ids)]) & ~is_placeholder
        targets = np.flatnonzero(is_target[1:]) + 1
        if not targets.size:
            raise DataError(f"{place} has no token to learn.")
        span = slice(targets[0], targets[-1] + 1)
        context = ids.opening(span.start) if isinstance(ids, MultimodalIds) else ids[: span.start]
        return cls(context, ids[span], is_target[span].tolist())

    def __len__(self) -> int:
        return len(self.context) + len(self.rest)


def stack_examples(examples: Sequence[SFTExample], width: int) -> RolloutBatch:
    """Returns the examples as groups of one, with their targets as the `loss_mask`."""
    tokens = np.zeros((len(examples), width), np.int32)
    mask = np.zeros((len(examples), width), bool)
    for row, example in enumerate(examples):
        tokens[row, : len(example.rest)] = example.rest
        mask[row, : len(example.rest)] = example.is_target
    lengths = np.array([len(example.rest) for example in examples])
    return RolloutBatch([example.context for example in examples], tokens, lengths, loss_mask=mask)


def document(row: Row, encoder: PromptEncoder, max_tokens: int) -> SFTExample:
    """Returns a pre-training row, all of whose tokens are targets, cut at the limit."""
    if isinstance(row.prompt, str):
        text = row.prompt
        end = encoder.end_ids
    else:
        encoder.check_messages(row, row.messages)
        text = encoder.for_row(row).render(row.messages, row.place, open_turn=False)
        end = []
    ids, _ = encoder.tokenise(encoder.start_of(text, max_tokens), row.place, templated=not isinstance(row.prompt, str))
    ids += end
    return SFTExample.of(ids[:max_tokens], [True] * max_tokens, row.place)


@dataclasses.dataclass(frozen=True)
class SFTEncoder:
    """Encodes rows for supervised fine-tuning."""

    encoder: PromptEncoder
    answer_column: str
    all_tokens: bool
    other_stops: tuple[int, ...] = ()

    def reply(self, row: Row) -> Messages:
        """Returns what follows the prompt: `completion`, or else the answer. A whole conversation needs neither."""
        column = "completion" if row.columns.get("completion") is not None else self.answer_column
        value = row.columns.get(column)
        place = f"{row.place}, column {column!r}"
        if column != "completion" and as_messages(row.prompt)[-1]["role"] == "assistant":
            return []
        if isinstance(value, list) and value:
            if isinstance(value[0], dict):
                return checked_messages(value, place)
            value = value[0]
        if isinstance(value, str | int | float) and value == value and str(value).strip():  # NaN differs from itself.
            return [{"role": "assistant", "content": str(value)}]
        if self.all_tokens and not isinstance(value, dict):
            return []
        raise DataError(
            f"{place}, is {reprlib.repr(value)}. sft learns the column 'completion', or else data.answer_column, "
            "or else the assistant's turns of a conversation that ends with one."
        )

    def question(self, row: Row) -> Row:
        """Returns the row as an evaluation needs it: without the turn to learn, which is the answer if it has none."""
        question = without_reply(row, self.answer_column)
        if question is not row:
            return question
        answer = row.columns.get(self.answer_column)
        if answer is None and row.columns.get("completion") is not None:
            reply = self.reply(row)
            if reply:
                answer = text_of(reply[-1])
        return _with_answer(row, self.answer_column, answer)

    def __call__(self, row: Row) -> SFTExample:
        reply = self.reply(row)
        row, media = self.encoder.expand_media(row)
        is_chat = bool(reply or row.system_prompt or row.template_kwargs) and self.encoder.is_templated
        is_plain = isinstance(row.prompt, str) and not is_chat
        ids, is_target = self._plain(row, reply) if is_plain else self._conversation(row, reply)
        ids, repeats = self.encoder.expand(ids, media, row.place)
        return SFTExample.of(ids, np.repeat(is_target, repeats), row.place)

    def _plain(self, row: Row, reply: Messages) -> tuple[list[int], list[bool]]:
        """Returns the ids of a prompt and its reply without a chat template, and which of them are targets."""
        encoder = self.encoder
        text = "".join(map(text_of, reply))
        if any(calls_in(turn, row.place) or _thoughts(turn) or not has_weight(turn, row.place) for turn in reply):
            raise DataError(
                f"{row.place} has a reply with a tool call, a thought or a weight, which needs a chat template."
            )
        prompt, _ = encoder.tokenise(str(row.prompt), row.place, templated=False)
        # Apart from the prompt, so that the prompt has the ids that it has in generation.
        reply_ids = encoder.tokenise(text, row.place, templated=True)[0] if text else []
        ids = [*reply_ids, *encoder.end_ids]
        return prompt + ids, [self.all_tokens] * len(prompt) + [True] * len(ids)

    def _conversation(self, row: Row, reply: Messages) -> tuple[list[int], list[bool]]:
        """Returns the ids of a conversation under the chat template, and which of them are targets.

        A turn's targets run from where generation would start it up to its stop token.
        """
        encoder = self.encoder.for_row(row)
        messages = [*row.messages, *reply]
        self.encoder.check_messages(row, messages)
        text = _as_generated(encoder, messages, row.place)
        ids, ends = encoder.tokenise(text, row.place, templated=True)
        is_target = [self.all_tokens] * len(ids)
        stops = encoder.stop_ids.union(self.other_stops)
        earlier_end = encoder.special_tokens.get(encoder.replies.format.earlier_turn_end, -1)
        first = len(messages) - len(reply) if reply and not self.all_tokens else 1
        for turn in range(first, len(messages)):
            if messages[turn]["role"] != "assistant":
                continue
            is_learnt = has_weight(messages[turn], row.place)
            if is_learnt and self.all_tokens:
                check_written(messages[turn], text, row.place)
            if is_learnt == self.all_tokens:  # Its tokens are marked rightly already.
                continue
            first_character = _start_of_turn(encoder, messages[:turn], text, row.place)
            start = int(np.searchsorted(ends, first_character, side="right"))
            is_earlier_answer = turn < len(messages) - 1 and not calls_in(messages[turn], row.place)
            turn_ends = stops | {earlier_end} if is_earlier_answer else stops
            stop = next((index for index in range(start, len(ids)) if ids[index] in turn_ends), None)
            if is_learnt:
                check_written(messages[turn], text[ends[start - 1] : ends[stop - 1] if stop else None], row.place)
            if stop is None:
                if turn != len(messages) - 1:
                    raise DataError(
                        f"{row.place}: the chat template ends the assistant's turns with no stop token of the model's. "
                        "Give the id of the token that does end them as rollout.stop_ids."
                    )
                ids += encoder.end_ids
                stop = len(ids) - 1
            is_target[start : stop + 1] = [is_learnt] * (stop + 1 - start)
            # A model that learnt this token in place of its stop token would go on after its answer.
            is_target[stop] &= ids[stop] != earlier_end
        return ids, is_target


def without_reply(row: Row, answer_column: str) -> Row:
    """Cuts a finished conversation before its last reply. Without an answer, the last one that is learnt becomes it."""
    messages = as_messages(row.prompt)
    answer = row.columns.get(answer_column)
    if len(messages) == 1 or messages[-1]["role"] != "assistant":
        return row
    end = len(messages) - 1
    if answer is None:
        replies = [turn for turn, message in enumerate(messages) if turn and message["role"] == "assistant"]
        learnt = [turn for turn in replies if has_weight(messages[turn], row.place)]
        if learnt:
            end = learnt[-1]
            answer = text_of(messages[learnt[-1]])
    while end > 1 and messages[end - 1]["role"] == "assistant":
        end -= 1
    return _with_answer(dataclasses.replace(row, prompt=messages[:end]), answer_column, answer)


def _with_answer(row: Row, column: str, answer: Any) -> Row:
    return dataclasses.replace(row, columns=row.own_columns | {column: answer})


def has_weight(message: dict[str, Any], place: str) -> bool:
    """Returns False for a turn that is marked to be read but not learnt."""
    weights = {key: message[key] for key in _WEIGHT_KEYS if key in message}
    for key, weight in weights.items():
        if weight not in (0, 1):
            raise DataError(f"{place} has a message whose {key} is {reprlib.repr(weight)}; it should be 0 or 1.")
    return all(weights.values())


def _thoughts(message: dict[str, Any]) -> dict[str, str]:
    values = {key: message.get(key) for key in THOUGHT_KEYS}
    return {key: value for key, value in values.items() if isinstance(value, str) and value.strip()}


def check_written(message: dict[str, Any], written: str, place: str) -> None:
    """Checks that the chat template has `written` all of a message's text and thoughts, whitespace aside."""
    squeezed = "".join(written.split())
    if "".join(text_of(message).split()) not in squeezed:
        raise _lossy_template(place)
    for key, thought in _thoughts(message).items():
        if "".join(thought.split()) not in squeezed:
            raise DataError(
                f"{place}: the chat template leaves out the assistant's {key}. Give one turn a row if it keeps only "
                "the last thought. If it keeps none, put the thought into the content, or remove it, in data.transform."
            )


def _as_generated(encoder: PromptEncoder, messages: Messages, place: str) -> str:
    """Renders a conversation, with its last turn after the very prompt that generation would give it.

    Once that turn is there, gpt-oss's template drops the thoughts behind its calls, and Gemma 4's its empty thought.
    """
    text = encoder.render(messages, place, open_turn=False)
    reply_format = encoder.replies.format
    if not (reply_format.is_structured and len(messages) > 1 and messages[-1]["role"] == "assistant"):
        return text
    prompt = encoder.render(messages[:-1], place)
    if text.startswith(prompt) or reply_format.opens_thought(prompt):
        return text
    question = as_messages("?")
    header = encoder.render(question, place).removesuffix(reply_format.empty_thought)
    alone = encoder.render([*question, messages[-1]], place, open_turn=False)
    has_two_thoughts = reply_format.empty_thought and _thoughts(messages[-1])
    return prompt + alone.removeprefix(header) if alone.startswith(header) and not has_two_thoughts else text


def _start_of_turn(encoder: PromptEncoder, before: Messages, text: str, place: str) -> int:
    """Returns where in `text` the turn after `before` begins."""
    context = encoder.render(before, place, open_turn=True)
    start = len(os.path.commonprefix([context, text]))  # noqa: RUF071 (text, not paths)
    if start < len(context):
        # A template may open a turn with something, such as a thought, that it leaves out of finished ones.
        _, token_ends = encoder.tokenise(context, place, templated=True)
        start = max(end for end in [0, *token_ends] if end <= start)
    if context[start:].strip() not in encoder.closing:
        raise _lossy_template(place)
    return start


def _lossy_template(place: str) -> DataError:
    return DataError(
        f"{place}: the chat template rewrites earlier turns or leaves out part of the assistant's, such as its "
        "thought. Give one turn a row or, if that is refused too, finished text with data.chat_template: false."
    )

"""Encodes rows as pairs of a chosen and a rejected completion, for DPO and for reward models."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl.data.batch import RolloutBatch
from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.readers.preferences import MARGIN, SIDES, as_reply
from jaxrl.data.rows import Messages, Row
from jaxrl.data.sft import SFTEncoder, SFTExample, check_written, has_weight, stack_examples
from jaxrl.data.vision.media_tokens import MultimodalIds
from jaxrl.errors import DataError


@dataclasses.dataclass(frozen=True)
class PairExample(SFTExample):
    """Two completions of one context. `rest` holds the chosen one, and then the rejected one."""

    split: int
    """Where in `rest` the rejected one starts."""
    margin: float

    @classmethod
    def join(
        cls, chosen: SFTExample, rejected: SFTExample, margin: float, place: str, *, starts_together: bool
    ) -> "PairExample":
        """Joins two texts. What their contexts do not share goes with the completions.

        A prompt's last token may merge with only one side's reply, which is then learnt from that token on. With
        `starts_together` so is the other, since log-probs can be compared only after the same context.
        """
        shared = _shared_length(chosen.context, rejected.context)
        if not shared:
            raise DataError(f"{place}: chosen and rejected differ from their first token on. Give the row a prompt.")
        is_learnt = starts_together and shared == min(len(chosen.context), len(rejected.context))
        rest: list[int] = []
        is_target: list[bool] = []
        for side in (chosen, rejected):
            split = len(rest)
            rest += [*side.context[shared:], *side.rest]
            is_target += [is_learnt] * (len(side.context) - shared) + side.is_target
        context = chosen.context
        context = context.opening(shared) if isinstance(context, MultimodalIds) else context[:shared]
        return cls(context, rest, is_target, split, margin)

    @property
    def sides(self) -> tuple[list[int], list[int]]:
        return self.rest[: self.split], self.rest[self.split :]

    @property
    def is_tie(self) -> bool:
        """Whether the model reads the same on both sides, so that it cannot rank them."""
        chosen, rejected = self.sides
        return chosen == rejected

    def __len__(self) -> int:
        return len(self.context) + max(map(len, self.sides))


def stack_pairs(pairs: Sequence[PairExample], width: int) -> RolloutBatch:
    """Returns each pair as one episode, so that no micro-batch, device or host ever gets one side without the other."""
    return dataclasses.replace(stack_examples(pairs, width), splits=np.array([pair.split for pair in pairs]))


@dataclasses.dataclass(frozen=True)
class PairEncoder:
    """Encodes rows for DPO. Each side's targets are the tokens that SFT would learn, from the same place on."""

    encoder: PromptEncoder
    other_stops: tuple[int, ...] = ()

    def __call__(self, row: Row) -> PairExample:
        self.check(row)
        chosen, rejected = (self._side(row, row.columns[side]) for side in SIDES)
        margin = row.columns.get(MARGIN) or 0.0
        return PairExample.join(chosen, rejected, margin, row.place, starts_together=self._learns_first_replies(row))

    def check(self, row: Row) -> None:
        """Refuses a row that is no pair, or has something that would not be read. It tokenises nothing."""
        if any(row.columns.get(side) is None for side in SIDES):
            raise DataError(f"{row.place} needs the columns 'chosen' and 'rejected'. data.transform can add them.")
        if row.messages[-1]["role"] == "assistant":
            raise DataError(f"{row.place} has a prompt that ends with the assistant's turn. Move that to both sides.")
        has_chat_parts = self.encoder.is_templated and (row.system_prompt or row.template_kwargs)
        if row.is_verbatim and (has_chat_parts or row.prompt != row.bare_prompt):
            raise DataError(
                f"{row.place} has two whole texts, which are read as they are, so no system prompt, tools or "
                "input_template can apply. Give the prompt a column of its own."
            )
        for side in SIDES:
            contents = (message.get("content") for message in as_reply(row.columns[side]))
            if any(part["type"] != "text" for parts in contents if isinstance(parts, list) for part in parts):
                raise DataError(f"{row.place}, column {side!r}, has an image or a video. Only the prompt may.")
        self._check_margin(row)

    def _check_margin(self, row: Row) -> None:
        if row.columns.get(MARGIN):
            raise DataError(f"{row.place} has a margin, which only reward_model reads. Set it to 0 in data.transform.")

    def _learns_first_replies(self, row: Row) -> bool:
        return all(has_weight(as_reply(row.columns[side])[0], row.place) for side in SIDES)

    def _side(self, row: Row, side: str | Messages) -> SFTExample:
        encoder = self.encoder
        # A text that ends with this already would get a second stop token.
        end = encoder.decode_raw(encoder.end_ids)
        if not row.is_verbatim:
            reply = as_reply(side.removesuffix(end)) if isinstance(side, str) else side
            with_side = dataclasses.replace(row, columns=row.own_columns | {"completion": reply})
            return SFTEncoder(encoder, "completion", all_tokens=False, other_stops=self.other_stops)(with_side)
        row, media = encoder.expand_media(row)
        prompt, _ = encoder.tokenise(str(row.prompt), row.place, templated=False)
        ids = encoder.tokenise(f"{row.prompt}{side}".removesuffix(end), row.place, templated=False)[0] + encoder.end_ids
        is_target = np.arange(len(ids)) >= _shared_length(prompt, ids)
        ids, repeats = encoder.expand(ids, media, row.place)
        return SFTExample.of(ids, np.repeat(is_target, repeats), row.place)


@dataclasses.dataclass(frozen=True)
class ScoredPairEncoder(PairEncoder):
    """Encodes rows for a reward model, in the tokens that it will be given as a reward and in transformers."""

    pad_id: int | None = None

    def _check_margin(self, row: Row) -> None:
        """Takes any."""

    def _learns_first_replies(self, row: Row) -> bool:
        return False

    def _side(self, row: Row, side: str | Messages) -> SFTExample:
        """Returns a text with one target after it, since the head's output for a target is that of the token before."""
        row, media = self.encoder.expand_media(row)
        is_chat = self.encoder.is_templated and not row.is_verbatim
        text = self._conversation(row, as_reply(side)) if is_chat else f"{row.prompt}{_as_text(side, row.place)}"
        ids, _ = self.encoder.tokenise(text, row.place, templated=is_chat)
        ids, _ = self.encoder.expand(ids[: scored_length(ids, self.pad_id)], media, row.place)
        return SFTExample(ids, [0], [True])

    def _conversation(self, row: Row, reply: Messages) -> str:
        messages = [*row.messages, *reply]
        self.encoder.check_messages(row, messages)
        text = self.encoder.for_row(row).render(messages, row.place, open_turn=False)
        for message in reply:
            if message["role"] == "assistant":
                check_written(message, text, row.place)
        return text


def scored_length(ids: Sequence[int], pad_id: int | None) -> int:
    """Returns how many tokens a classifier reads. transformers takes those at the end with the pad's id for padding."""
    length = len(ids)
    while length > 1 and ids[length - 1] == pad_id:
        length -= 1
    return length


def _as_text(side: str | Messages, place: str) -> str:
    if isinstance(side, str):
        return side
    raise DataError(f"{place} has chat messages in chosen or rejected, which need a chat template.")


def _shared_length(first: Any, second: Any) -> int:
    return len(os.path.commonprefix([list(first), list(second)]))  # noqa: RUF071 (ids, not paths)

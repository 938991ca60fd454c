"""Cuts a few of a step's groups down to a size that the report and the loggers can hold for a whole run."""

import collections
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxrl.config.sections import Config
from jaxrl.data.batch import RolloutBatch
from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.rows import text_of
from jaxrl.reporting.groups import CompletionRecord, GroupRecord

_MOST_COMPLETIONS = 8
_MOST_TOKENS = 512
_MOST_MESSAGES = 12
_MOST_CHARACTERS = 2000


def group_records(batch: RolloutBatch, step: int, config: Config, encoder: PromptEncoder) -> list[dict[str, Any]]:
    """Returns the lines for `groups.jsonl`. Groups that have an advantage come first."""
    scores = batch.scores
    mask = batch.loss_mask
    advantages = np.where(mask, batch.advantages, 0).sum(1) / np.maximum(mask.sum(1), 1)

    def completion(episode: int, count: int) -> CompletionRecord:
        return CompletionRecord(
            pieces=list(_pieces(batch, episode, encoder)),
            count=count,
            reward=_finite(scores.total[episode]),
            rewards={label: float(part[episode]) for label, part in scores.parts.items() if np.isfinite(part[episode])},
            advantage=_finite(advantages[episode]),
            length=int(batch.lengths[episode]),
            truncated=bool(batch.truncated[episode]),
        )

    def group(index: int) -> GroupRecord:
        row = batch.rows[index]
        episodes = batch.episodes_by_group[index]
        duplicates = collections.defaultdict(list)
        for episode in episodes[np.argsort(-advantages[episodes], kind="stable")]:
            tokens = batch.token_ids[episode, : batch.lengths[episode]]
            identity = tokens.tobytes(), _finite(advantages[episode]), _finite(scores.total[episode])
            duplicates[identity].append(episode)
        distinct = list(duplicates.values())
        answer = row.columns.get(config.data.answer_column)
        shown = np.linspace(0, len(distinct) - 1, min(len(distinct), _MOST_COMPLETIONS)).round().astype(int)
        if batch.episode_results is None:
            prompt = [(message["role"], text_of(message)) for message in row.messages]
            extra = len(prompt) - _MOST_MESSAGES
            if extra > 0:
                prompt[1 : 1 + extra] = [("...", f"[{extra:,} more messages]")]
        else:  # An environment may write the opening itself.
            prompt = [("", encoder.decode_raw(batch.prompt_ids[episodes[0] // batch.group_size]))]
        return GroupRecord(
            step=step,
            prompt=[(role, _shortened(text)) for role, text in prompt],
            answer=None if answer is None else _shortened(str(answer)),
            size=len(episodes),
            completions=[completion(distinct[rank][0], len(distinct[rank])) for rank in shown],
        )

    has_no_advantage = ~advantages[batch.episodes_by_group].any(1)
    chosen = np.argsort(has_no_advantage, kind="stable")[: config.monitoring.groups]
    return [group(index).model_dump() for index in chosen]


def _pieces(batch: RolloutBatch, episode: int, encoder: PromptEncoder) -> Iterator[tuple[str, float | None]]:
    """Yields each token's text and entropy. A character of several tokens is one piece, with their sum."""
    items = _in_order(batch, episode)
    extra = len(items) - _MOST_TOKENS
    if extra > 0:
        items[_MOST_TOKENS // 2 : -_MOST_TOKENS // 2] = [f"\n[{extra:,} more tokens]\n"]
    for is_text, run in itertools.groupby(items, lambda item: isinstance(item, str)):
        if is_text:
            yield "".join(map(str, run)), None
            continue
        places = np.fromiter(run, int)
        piece_entropy = 0.0
        texts = encoder.token_texts(batch.token_ids[episode, places].tolist())
        texts[-1] = texts[-1] or "\N{REPLACEMENT CHARACTER}"
        for text, entropy in zip(texts, batch.entropy[episode, places].tolist(), strict=True):
            piece_entropy += entropy if math.isfinite(entropy) else 0
            if text:
                yield text, round(max(piece_entropy, 0.0), 3)
                piece_entropy = 0.0


def _in_order(batch: RolloutBatch, episode: int) -> list[int | str]:
    """Returns the places of an episode's tokens and, between its turns, what it was told."""
    if batch.episode_results is None or batch.turns is None:
        return list(range(batch.lengths[episode]))
    items: list[int | str] = []
    places = itertools.count()
    turns = iter(batch.turns[episode])
    for message in batch.episode_results[episode].messages:
        if message["role"] == "assistant":
            items += itertools.islice(places, len(next(turns).ids))
        else:
            items.append(f"\n{message['role']}: {_shortened(text_of(message), _MOST_CHARACTERS // 4)}\n")
    return items


def _shortened(text: str, most: int = _MOST_CHARACTERS) -> str:
    extra = len(text) - most
    return text if extra <= 0 else f"{text[: most // 2]} [{extra:,} more characters] {text[-most // 2 :]}"


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None

"""Asks a server for scores: a reward for each response, or a teacher's log-prob for each token."""

import asyncio
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxrl.data.batch import RolloutBatch
from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.rows import Row
from jaxrl.data.vision.images import base64_jpeg
from jaxrl.data.vision.media import media_in
from jaxrl.data.vision.media_tokens import media_items_of
from jaxrl.errors import ConfigError
from jaxrl.rewards.config import RewardConfig
from jaxrl.rewards.endpoint import Endpoint, MalformedReply, Refusal
from jaxrl.rewards.reward import Reward, RewardBatch, RewardInput
from jaxrl.rewards.rules import is_blank
from jaxrl.sharding import multihost

TEACHER_IS_BLIND = (
    "teacher.url cannot apply: the data has images, but a remote teacher is sent only token ids. "
    "Give the teacher as teacher.path."
)


class RemoteReward(Reward):
    """A reward that an HTTP server computes."""

    is_async = True

    def __init__(self, config: RewardConfig, key: str, answer_column: str, encoder: PromptEncoder):
        super().__init__(config, key)
        self._endpoint = Endpoint(config, key)
        self._column = answer_column
        self._encoder = encoder

    async def score_async(self, batch: RewardBatch) -> list[float | None]:
        episodes = batch.episodes
        size = self.config.batch_size
        outcomes = await self._score([episodes[start : start + size] for start in range(0, len(episodes), size)])
        batch.log_metric(f"reward/{self.config.label}/refused", self._endpoint.count_refusals(outcomes) / len(outcomes))
        return [None if isinstance(outcome, Refusal) else outcome for outcome in outcomes]

    async def _score(self, parts: Sequence[Sequence[RewardInput]]) -> list[float | Refusal | None]:
        """Sends a request for each part. One that is refused is halved, until the completion to blame is found."""
        requests = await asyncio.to_thread(lambda: list(map(self._request, parts)))
        outcomes: list[float | Refusal | None] = []
        replies = await self._endpoint.post_all(requests, _parse_rewards)
        for part, reply in zip(parts, replies, strict=True):
            if not isinstance(reply, Refusal):
                outcomes += reply
            elif len(part) > 1:
                half = len(part) // 2
                outcomes += await self._score([part[:half], part[half:]])
            else:
                outcomes.append(reply)
        return outcomes

    def _request(self, episodes: Sequence[RewardInput]) -> dict[str, list[Any]]:
        rows = {id(episode.row): episode.row for episode in episodes}
        ids = {identity: self._encoder.encode(row) for identity, row in rows.items()}
        prompts = [self._encoder.decode_raw(ids[id(episode.row)]) for episode in episodes]
        queries = [self._encoder.decode_raw([*ids[id(episode.row)], *episode.ids]) for episode in episodes]
        answers = [episode.row.columns.get(self._column) for episode in episodes]
        references = [None if is_blank(answer) else answer for answer in answers]
        if self.config.dialect == "openrlhf":
            return {"query": queries, "prompts": prompts, "labels": references}
        labels = [episode.label for episode in episodes]
        request: dict[str, list[Any]] = {"queries": queries, "prompts": prompts, "labels": labels}
        jpegs = jpegs_by_row(rows.values() if self.config.send_images else ())
        optional = {"references": references, "images": [jpegs.get(id(episode.row)) or None for episode in episodes]}
        for name, values in optional.items():
            if any(value is not None for value in values):
                request[name] = values
        return request


def jpegs_by_row(rows: Iterable[Row]) -> dict[int, list[str]]:
    """Returns images and frames in base64, by their row's `id`. It is too slow to call in an event loop."""
    media_by_row = {id(row): media_in(row) for row in rows}
    return {
        identity: [base64_jpeg(frame) for source in sources for frame in source.frames]
        for identity, sources in media_by_row.items()
    }


async def teacher_log_probs(endpoint: Endpoint, batch: RolloutBatch) -> Float[np.ndarray, "episodes actions"]:
    """Returns a remote teacher's log-probs for this host's share of the episodes.

    It asks as SGLang's `/generate` is asked, once for each distinct sequence. The row of a sequence that the server
    refuses is NaN.
    """
    if media_items_of(batch.prompt_ids):
        raise ConfigError(TEACHER_IS_BLIND)
    local_episodes = multihost.share(len(batch.token_ids))
    all_ids = batch.completion_ids
    sequences = [(*batch.prompt_ids[episode // batch.group_size], *all_ids[episode]) for episode in local_episodes]
    options = {
        "sampling_params": {"temperature": 0, "max_new_tokens": 0},
        "return_logprob": True,
        "logprob_start_len": 0,
    }
    distinct = list(dict.fromkeys(sequences))
    requests = [{"input_ids": list(map(int, ids))} | options for ids in distinct]
    replies = await endpoint.post_all(requests, _parse_log_probs)
    endpoint.count_refusals(replies)
    by_sequence = dict(zip(distinct, replies, strict=True))
    log_probs = np.zeros_like(batch.token_ids[local_episodes], np.float32)
    for row, sequence, length in zip(log_probs, sequences, batch.lengths[local_episodes], strict=True):
        reply = by_sequence[sequence]
        row[:length] = np.nan if isinstance(reply, Refusal) else reply[len(sequence) - 1 - length :]
    return log_probs


def _parse_rewards(request: dict[str, list[Any]], reply: Any) -> list[float | None]:
    rewards = get_nested(reply, "rewards")
    count = len(request["prompts"])
    if not (isinstance(rewards, list) and all(isinstance(reward, int | float | None) for reward in rewards)):
        raise MalformedReply('{"rewards": [...]}, a number or null for each response')
    if len(rewards) != count:
        raise MalformedReply(f"{count} rewards, not {len(rewards)}")
    return rewards


def _parse_log_probs(request: dict[str, Any], reply: Any) -> list[float]:
    """Returns the reply's log-prob for each token but the first."""
    entries = get_nested(reply, "meta_info", "input_token_logprobs")
    ids = request["input_ids"]
    if not isinstance(entries, list):
        raise MalformedReply("a list in meta_info.input_token_logprobs")
    if len(entries) != len(ids):
        raise MalformedReply(f"{len(ids)} log-probs, not {len(entries)}")
    for place, (entry, token) in enumerate(zip(entries[1:], ids[1:], strict=True), 1):
        log_prob = get_nested(entry, 0)
        is_finite = isinstance(log_prob, int | float) and math.isfinite(log_prob)
        if not is_finite or get_nested(entry, 1) not in (None, token):
            raise MalformedReply(f"a finite log-prob of the token {token} in entry {place}")
    return [entry[0] for entry in entries[1:]]


def get_nested(value: Any, *path: str | int) -> Any:
    """Returns what is at `path` in a reply, or None."""
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return None
    return value

"""Defines `RolloutBatch`, the one record that a step's data travels in."""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxrl.data.carried import Carried
from jaxrl.data.packing import CompletionSegments, PromptGroup, plain_completion
from jaxrl.data.rows import Row
from jaxrl.data.scores import Scores
from jaxrl.data.turns import segments_of

PerToken = Float[np.ndarray, "episodes actions"]


def _empty() -> np.ndarray:
    return np.empty(0)


@dataclasses.dataclass(frozen=True, eq=False)
class RolloutBatch:
    """Prompts, each with a group of completions, and all that is known of them so far. It lives on the host.

    An episode is one completion, or several turns with an environment. Arrays have a row for each episode, group after
    group, and zeros past an episode's length. Each stage of a step returns a copy with more fields. Until then an array
    is empty; one that is None does not apply to this job.
    """

    prompt_ids: Sequence[Sequence[int]]
    token_ids: Int[np.ndarray, "episodes actions"]
    """The tokens that the policy wrote, in all its turns."""
    lengths: Int[np.ndarray, "episodes"]
    _: dataclasses.KW_ONLY

    # From the data.
    rows: Sequence[Row] = ()
    """The data's row for each prompt."""
    data_position: int = 0
    """How many rows of the stream have been drawn, these included."""
    dropped: int = 0
    """How many rows were passed over as too long."""
    skipped: int = 0
    """How many rows were passed over as unreadable."""
    carried: Carried = ()
    """What has been sampled for the rows that follow."""
    splits: Int[np.ndarray, "episodes"] | None = None
    """If each episode is a pair of completions, which both follow the prompt: where its second one starts."""

    # From generation.
    texts: Sequence[str] = ()
    """Each episode's last reply."""
    truncated: Bool[np.ndarray, "episodes"] = dataclasses.field(default_factory=_empty)
    """Whether the last turn reached the limit without a stop token."""
    sampler_log_probs: PerToken = dataclasses.field(default_factory=_empty)
    """Each token's log-prob as the engine computed it when sampling."""
    support_ids: np.ndarray | None = None
    """With mask replay, for each episode an array `[length, width]` of the tokens that each was drawn from. All
    log-probs are then normalised over those."""
    entropy: PerToken = dataclasses.field(default_factory=_empty)
    policy_versions: Int[np.ndarray, "episodes actions"] = dataclasses.field(default_factory=_empty)
    """For each token, how many steps of training the weights that sampled it had had."""
    is_replay: bool = False
    """Whether it is trained on in a later step than the one that it was sampled for."""
    draft_counts: Int[np.ndarray, "episodes 2"] = dataclasses.field(default_factory=_empty)
    """How many tokens speculative decoding drafted, and how many of those it kept."""
    routing: np.ndarray | None = None
    """For each episode, an array `[positions, layers, k]` of the experts that the engine used."""
    turns: np.ndarray | None = None
    """For each episode, a list of `Turn`, if its tokens do not simply follow the prompt."""
    episode_results: np.ndarray | None = None
    """For each episode with an environment, its `EpisodeResult`."""

    # From scoring.
    scores: Scores = dataclasses.field(default_factory=lambda: Scores(_empty()))
    valid: Bool[np.ndarray, "episodes"] = dataclasses.field(default_factory=_empty)
    """False for groups that tie, and that dynamic sampling keeps only to fill the batch."""

    # From the forward passes.
    old_log_probs: PerToken | None = None
    """The policy's log-probs before the update; None if the update's own forward pass can give them."""
    ref_log_probs: PerToken | None = None
    teacher_log_probs: PerToken | None = None
    teacher_top: np.ndarray | None = None
    """For top-k distillation, each episode's pair of arrays `[length, k]`: the teacher's ids, and their log-probs."""
    values: Float[np.ndarray, "episodes _"] | None = None
    """The critic's value before each token. To bootstrap, one more column holds the value after the last token."""

    # From the advantage estimator. SFT sets `loss_mask` when it reads its text.
    loss_mask: Bool[np.ndarray, "episodes actions"] = dataclasses.field(default_factory=_empty)
    advantages: PerToken = dataclasses.field(default_factory=_empty)
    returns: PerToken = dataclasses.field(default_factory=_empty)
    """Each token's return; with a critic, in the units that it predicts."""

    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    """What the stages have measured."""

    @property
    def group_size(self) -> int:
        return len(self.lengths) // len(self.prompt_ids)

    @property
    def episodes_by_group(self) -> Int[np.ndarray, "prompts group"]:
        """The indices of each prompt's episodes."""
        return np.arange(len(self.lengths)).reshape(len(self.prompt_ids), -1)

    @property
    def mask(self) -> Bool[np.ndarray, "episodes actions"]:
        """The places in `token_ids` that hold a token."""
        return np.arange(self.token_ids.shape[1]) < self.lengths[:, None]

    @property
    def is_scored(self) -> bool:
        return self.scores.total.size > 0

    @property
    def rewards(self) -> Float[np.ndarray, "episodes"]:
        """Each episode's total score; NaN where it is not scored or not `valid`."""
        return np.where(self.valid, self.scores.total, np.nan)

    @functools.cached_property
    def completion_ids(self) -> list[list[int]]:
        return [row[:length].tolist() for row, length in zip(self.token_ids, self.lengths, strict=True)]

    @property
    def last_turn_ids(self) -> list[list[int]]:
        if self.turns is None:
            return self.completion_ids
        return [turns[-1].ids for turns in self.turns]

    @functools.cached_property
    def segments(self) -> list[CompletionSegments]:
        """Each episode as a forward pass reads it."""
        if self.splits is not None:
            pairs = zip(self.completion_ids, self.splits, strict=True)
            return [plain_completion(ids[:split]) + plain_completion(ids[split:]) for ids, split in pairs]
        if self.turns is None:
            return list(map(plain_completion, self.completion_ids))
        prompt_lengths = np.repeat(list(map(len, self.prompt_ids)), self.group_size).tolist()
        return list(map(segments_of, self.turns, prompt_lengths))

    def prompt_groups(self, wanted: Bool[np.ndarray, "episodes"]) -> list[PromptGroup]:
        """Returns each prompt with its `wanted` episodes, ready to be packed."""
        return [
            PromptGroup(prompt, {episode: self._to_pack(episode) for episode in group if wanted[episode]})
            for prompt, group in zip(self.prompt_ids, self.episodes_by_group.tolist(), strict=True)
        ]

    def _to_pack(self, episode: int) -> CompletionSegments:
        if self.support_ids is None:
            return self.segments[episode]
        # Other weights may have drawn the same tokens from other sets.
        variant = hashlib.sha256(self.support_ids[episode].tobytes()).digest()
        return tuple(segment._replace(variant=variant) for segment in self.segments[episode])

    def with_metrics(self, metrics: dict[str, float]) -> "RolloutBatch":
        return dataclasses.replace(self, metrics=self.metrics | metrics)

    def for_replay(self, data_position: int) -> "RolloutBatch":
        """Returns the batch for a later step, which ends at `data_position`. Its ratios are to the sampler."""
        counted_before = dict.fromkeys(self.metrics.keys() & {"data/dropped", "data/skipped"}, 0.0)
        return dataclasses.replace(
            self.with_metrics(counted_before),
            is_replay=True,
            old_log_probs=self.sampler_log_probs,
            data_position=data_position,
        )

    def take(self, episodes: Int[np.ndarray, "prompts group"]) -> "RolloutBatch":
        """Returns a batch of these episodes. Each row of `episodes` becomes a group, and has to come from one."""
        groups = episodes[:, 0] // self.group_size
        chosen = episodes.ravel()
        fields: dict[str, Any] = {name: array[chosen] for name, array in self._arrays().items()}
        fields["prompt_ids"] = [self.prompt_ids[group] for group in groups]
        if self.rows:
            fields["rows"] = [self.rows[group] for group in groups]
        if self.texts:
            fields["texts"] = [self.texts[episode] for episode in chosen]
        if self.is_scored:
            fields["scores"] = self.scores.take(chosen)
        return dataclasses.replace(self, **fields)

    @staticmethod
    def concat(batches: Sequence["RolloutBatch"]) -> "RolloutBatch":
        """Joins batches that are at the same stage, and follow each other in the data."""
        width = max(batch.token_ids.shape[1] for batch in batches)
        fields: dict[str, Any] = {}
        for name in batches[0]._arrays():
            arrays = [getattr(batch, name) for batch in batches]
            fields[name] = np.concatenate(arrays if name == "draft_counts" else pad_to_width(arrays, width))
        for name in ("prompt_ids", "rows", "texts"):
            fields[name] = [item for batch in batches for item in getattr(batch, name)]
        for name in ("dropped", "skipped"):
            fields[name] = sum(getattr(batch, name) for batch in batches)
        if batches[0].is_scored:
            fields["scores"] = Scores.concat([batch.scores for batch in batches])
        return RolloutBatch(**fields, data_position=batches[-1].data_position, carried=batches[-1].carried)

    def _arrays(self) -> dict[str, np.ndarray]:
        """Returns the fields that have a row for each episode, and are filled."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        del values["prompt_ids"]
        return {name: value for name, value in values.items() if isinstance(value, np.ndarray) and value.size}


def pad_to_width(arrays: Any, width: int) -> Any:
    """Pads each array `[episodes, actions]` of a tree with zeros, if it is narrower than `width`."""

    def pad(array: np.ndarray) -> np.ndarray:
        is_narrow = array.ndim == 2 and array.shape[1] < width
        return np.pad(array, ((0, 0), (0, width - array.shape[1]))) if is_narrow else array

    return jax.tree.map(pad, arrays)

"""Defines `Rollout`, the view of a step's samples that a user's own loop reads."""

import dataclasses
import reprlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxrl.api.read_only import read_only
from jaxrl.data.batch import RolloutBatch
from jaxrl.data.rows import Messages, text_of
from jaxrl.data.scores import mean_score
from jaxrl.display import facts_line, html_table
from jaxrl.errors import ConfigError

_GROUPS_SHOWN = 32
_GROUPS_OPEN = 2


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Rollout:
    """What `Trainer.sample` returns: a group of completions for each prompt. All of it is read-only."""

    _batch: RolloutBatch
    _step: int
    _seconds: dict[str, float]
    _owner: object
    _scored_batch: RolloutBatch | None = None

    @property
    def prompts(self) -> list[str | Messages]:
        return read_only([row.prompt for row in self._batch.rows])

    @property
    def columns(self) -> dict[str, list[Any]]:
        """The data's other columns, such as `answer`, with a value for each prompt."""
        rows = self._batch.rows
        return read_only({name: [row.columns.get(name) for row in rows] for name in rows[0].columns})

    @property
    def completions(self) -> list[list[str]]:
        """Each completion's text; for an episode with several turns, that of the last."""
        return read_only(self._by_group(np.array(self._batch.texts, object)).tolist())

    @property
    def token_ids(self) -> Int[np.ndarray, "prompts group tokens"]:
        return self._by_group(self._batch.token_ids)

    @property
    def mask(self) -> Bool[np.ndarray, "prompts group tokens"]:
        """The tokens that were sampled. Elsewhere the other arrays hold 0."""
        return self._by_group(self._batch.mask)

    @property
    def log_probs(self) -> Float[np.ndarray, "prompts group tokens"]:
        """The sampler's; with mask replay, over the tokens that its filters left."""
        return self._by_group(self._batch.sampler_log_probs)

    @property
    def entropy(self) -> Float[np.ndarray, "prompts group tokens"]:
        return self._by_group(self._batch.entropy)

    @property
    def truncated(self) -> Bool[np.ndarray, "prompts group"]:
        return self._by_group(self._batch.truncated)

    @property
    def scores(self) -> Float[np.ndarray, "prompts group"]:
        """The weighted sum of the rewards; NaN for a completion that is not scored, or does not count."""
        return self._by_group(self._scored.rewards)

    @property
    def parts(self) -> dict[str, Float[np.ndarray, "prompts group"]]:
        """Each reward's own scores, before its weight."""
        parts = self._scored.scores.parts
        return read_only({label: self._by_group(part) for label, part in parts.items()})

    @property
    def _scored(self) -> RolloutBatch:
        if self._scored_batch is None:
            raise ConfigError("This rollout has no scores yet. Write rollout = trainer.score(rollout).")
        return self._scored_batch

    def _by_group(self, array: np.ndarray) -> np.ndarray:
        return read_only(array.reshape(len(self._batch.rows), -1, *array.shape[1:]))

    def _per_token(self, advantages: Any) -> Float[np.ndarray, "episodes actions"]:
        """Checks a user's advantages, and lays them out as the update reads them."""
        mask = self.mask
        try:
            values = np.array(advantages, np.float64)
        except (TypeError, ValueError):
            raise ConfigError(f"advantages is {reprlib.repr(advantages)}; it should be an array of numbers.") from None
        if values.shape not in (mask.shape[:2], mask.shape):
            raise ConfigError(
                f"advantages has the shape {values.shape}; it should have {mask.shape[:2]}, "
                f"or {mask.shape} for each token."
            )
        return np.where(mask, np.atleast_3d(values), 0.0).reshape(-1, mask.shape[2])

    def __repr__(self) -> str:
        groups, size = self.truncated.shape
        facts: dict[str, Any] = {"step": self._step + 1, "prompts": groups, "group": size}
        facts["mean length"] = round(float(self._batch.lengths.mean()), 1)
        if self._scored_batch:
            facts["mean score"] = f"{mean_score(self.scores):.3f}"
        return facts_line("Rollout", facts)

    def _repr_html_(self) -> str:
        hidden = len(self._batch.rows) - _GROUPS_SHOWN
        return "".join(self._tables()) + (f"<p>And {hidden} more prompts.</p>" if hidden > 0 else "")

    def _tables(self) -> Iterator[str]:
        scores: dict[str, np.ndarray] = {}
        if self._scored_batch:
            scores["score"] = self.scores
            if len(self.parts) > 1:
                scores |= self.parts
        texts = self.completions
        lengths = self.mask.sum(2)
        truncated = self.truncated
        for group, row in enumerate(self._batch.rows[:_GROUPS_SHOWN]):
            lines = []
            for member, text in enumerate(texts[group]):
                remark = ", cut off" if truncated[group, member] else ""
                score_cells = [f"{values[group, member]:.3g}" for values in scores.values()]
                lines.append([text, f"{lengths[group, member]}{remark}", *score_cells])
            header = ["completion", "tokens", *scores]
            yield html_table(text_of(row.messages[-1]), lines, header, folded=group >= _GROUPS_OPEN)

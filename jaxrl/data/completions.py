"""Token ids to learn from: prompts, each with a group of completions."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int

from jaxrl.data.packing import Group, Packs, PackShape, micro_batches


@dataclasses.dataclass(frozen=True)
class Completions:
    """Group after group, in the order of their prompts. Past its length, a row holds zeros."""

    prompts: Sequence[Sequence[int]]
    tokens: Int[np.ndarray, "episodes actions"]
    length: Int[np.ndarray, "episodes"]
    routing: np.ndarray | None = dataclasses.field(default=None, kw_only=True)
    """For each episode, an array `[positions, mixtures, k]` of the experts that the sampler used."""

    @property
    def group_size(self) -> int:
        return len(self.length) // len(self.prompts)

    @property
    def mask(self) -> Bool[np.ndarray, "episodes actions"]:
        return np.arange(self.tokens.shape[1]) < self.length[:, None]

    @functools.cached_property
    def completions(self) -> list[list[int]]:
        return [row[:length].tolist() for row, length in zip(self.tokens, self.length, strict=True)]

    def pack(self, shapes: Sequence[PackShape], wanted: Bool[np.ndarray, "episodes"]) -> list[Packs]:
        """Returns micro-batches that hold the `wanted` episodes."""
        episodes = np.arange(len(self.length)).reshape(-1, self.group_size)
        groups = [
            Group(prompt, {episode: self.completions[episode] for episode in group if wanted[episode]})
            for prompt, group in zip(self.prompts, episodes.tolist(), strict=True)
        ]
        return list(micro_batches(groups, shapes))

"""Token ids to learn from: prompts, each with a group of completions."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Int

from jaxrl.data.packing import CompletionSegments, PromptGroup, plain_completion
from jaxrl.data.turns import segments_of


@dataclasses.dataclass(frozen=True)
class Completions:
    """Group after group, in the order of their prompts. Past its length, a row holds zeros."""

    prompts: Sequence[Sequence[int]]
    tokens: Int[np.ndarray, "episodes actions"]
    length: Int[np.ndarray, "episodes"]
    routing: np.ndarray | None = dataclasses.field(default=None, kw_only=True)
    """For each episode, an array `[positions, mixtures, k]` of the experts that the sampler used."""
    turns: np.ndarray | None = dataclasses.field(default=None, kw_only=True)
    """For each episode, a list of `Turn`, if its tokens do not simply follow the prompt."""

    @property
    def group_size(self) -> int:
        return len(self.length) // len(self.prompts)

    @property
    def mask(self) -> Bool[np.ndarray, "episodes actions"]:
        return np.arange(self.tokens.shape[1]) < self.length[:, None]

    @functools.cached_property
    def completions(self) -> list[list[int]]:
        return [row[:length].tolist() for row, length in zip(self.tokens, self.length, strict=True)]

    @property
    def last_turns(self) -> list[list[int]]:
        return self.completions if self.turns is None else [turns[-1].ids for turns in self.turns]

    @property
    def longest_turns(self) -> Int[np.ndarray, "episodes"]:
        return self.length if self.turns is None else np.array([max(len(it.ids) for it in one) for one in self.turns])

    @functools.cached_property
    def replayed(self) -> list[CompletionSegments]:
        """Each episode as a pass reads it."""
        if self.turns is None:
            return list(map(plain_completion, self.completions))
        return [segments_of(it, len(self.prompts[at // self.group_size])) for at, it in enumerate(self.turns)]

    def groups(self, wanted: Bool[np.ndarray, "episodes"]) -> list[PromptGroup]:
        episodes = np.arange(len(self.length)).reshape(-1, self.group_size)
        return [
            PromptGroup(prompt, {episode: self.replayed[episode] for episode in group if wanted[episode]})
            for prompt, group in zip(self.prompts, episodes.tolist(), strict=True)
        ]


def pad_to_width(arrays: Any, width: int) -> Any:
    """Pads each array `[episodes, actions]` of a tree with zeros, if it is narrower than `width`."""

    def pad(array: np.ndarray) -> np.ndarray:
        is_narrow = array.ndim == 2 and array.shape[1] < width
        return np.pad(array, ((0, 0), (0, width - array.shape[1]))) if is_narrow else array

    return jax.tree.map(pad, arrays)

"""The host's side of sampling: it feeds prompts to the compiled loop and collects finished groups."""

import collections
import dataclasses
import functools
from collections.abc import Collection, Sequence

import jax
import numpy as np
from jax.sharding import Mesh
from jax.stages import Compiled
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from jaxrl.data.packing import Group, lay_out, shared_opening
from jaxrl.models.decoder import Params
from jaxrl.rollout.loop import STEPS_PER_CALL, trace_programs
from jaxrl.rollout.sizes import SamplerSizes, Stage
from jaxrl.rollout.state import Episodes
from jaxrl.rollout.step import Inputs, NewPrompts, PlainStep
from jaxrl.sharding.devices import explaining_memory
from jaxrl.sharding.programs import compile_all


@dataclasses.dataclass(frozen=True)
class Rollout:
    """Completions, group after group in the order of their prompts. Past its length, a row holds zeros."""

    prompts: Sequence[Sequence[int]]
    tokens: Int[np.ndarray, "episodes actions"]
    log_probs: Float[np.ndarray, "episodes actions"]
    length: Int[np.ndarray, "episodes"]
    entropy_sum: Float[np.ndarray, "episodes"]
    truncated: Bool[np.ndarray, "episodes"]
    """Reached the limit without a stop token."""

    @property
    def group_size(self) -> int:
        return len(self.length) // len(self.prompts)

    @property
    def mask(self) -> Bool[np.ndarray, "episodes actions"]:
        return np.arange(self.tokens.shape[1]) < self.length[:, None]

    @functools.cached_property
    def completions(self) -> list[list[int]]:
        return [row[:length].tolist() for row, length in zip(self.tokens, self.length, strict=True)]


def sample(
    step: PlainStep,
    sizes: SamplerSizes,
    mesh: Mesh,
    params: Params,
    prompts: Sequence[Sequence[int]],
    *,
    key: PRNGKeyArray,
    stop_ids: Collection[int],
) -> Rollout:
    """Samples a group for each prompt. `params` are in the sampler's layout and the model's compute type.

    The cache lives only as long as this call.
    """
    stops = np.isin(np.arange(step.model.spec.vocab_size), list(stop_ids))
    inputs = Inputs(params, *jax.device_put((key, stops), jax.NamedSharding(mesh, jax.P())))
    desk = _Desk(prompts, sizes)
    advice = f"lower rollout.cache_tokens from {sizes.pages * sizes.page_size}, or rollout.slots from {sizes.slots}"
    with explaining_memory("sampling", advice):
        _serve(desk, _compiled(step, sizes, mesh), sizes, inputs)
    return desk.rollout(stops)


def _serve(desk: "_Desk", programs: dict[str | Stage, Compiled], sizes: SamplerSizes, inputs: Inputs) -> None:
    state = programs["empty"]()
    while True:
        while (admitted := desk.admit()) is not None:
            state = programs["start"](inputs, state, admitted)
        live, cached = np.array(state.episodes.live), np.array(state.episodes.cached)
        if desk.collect(state.episodes, live) and desk.waiting:
            continue
        if not live.any():
            return
        stage, enough = _choose_stage(sizes, live, cached)
        state = programs[stage](inputs, state, np.int32(enough))


@functools.lru_cache(maxsize=16)
def _compiled(step: PlainStep, sizes: SamplerSizes, mesh: Mesh) -> dict[str | Stage, Compiled]:
    return compile_all(trace_programs(step, sizes, mesh))


def _choose_stage(sizes: SamplerSizes, live: np.ndarray, cached: np.ndarray) -> tuple[Stage, int]:
    """Returns the cheapest stage sure to hold the next call's work, and the live count at which to choose again."""
    most_live = live.sum(1).max()
    pages = np.where(live, np.minimum(-(-(cached + STEPS_PER_CALL) // sizes.page_size), sizes.pages_per_row), 0)
    most_pages = np.sort(pages, axis=1)[:, -sizes.slots :].sum(1).max()
    fitting = [
        stage for stage in sizes.stages if stage.slots >= min(most_live, sizes.slots) and stage.pages >= most_pages
    ]
    enough = max((stage.slots for stage in sizes.stages[1:] if stage.slots < min(most_live, sizes.slots)), default=0)
    return fitting[-1] if fitting else sizes.stages[0], enough


class _Desk:
    """Keeps track of which prompt is in which entry of the prompt pool, and of the groups that have come back."""

    def __init__(self, prompts: Sequence[Sequence[int]], sizes: SamplerSizes):
        self._prompts, self._sizes, self._shared = prompts, sizes, shared_opening(prompts)
        self.waiting = collections.deque(range(len(prompts)))
        self._held = np.full((sizes.shards, sizes.prompts), -1)
        groups = len(prompts), sizes.group_size
        self._results: dict[str, np.ndarray] = {
            "tokens": np.zeros((*groups, sizes.max_new_tokens), np.int32),
            "log_probs": np.zeros((*groups, sizes.max_new_tokens), np.float32),
            "length": np.zeros(groups, np.int32),
            "entropy_sum": np.zeros(groups, np.float32),
        }

    def admit(self) -> NewPrompts | None:
        """Returns the next prompts to compute, unless too few entries are free to make that worth a call."""
        sizes, shared, free = self._sizes, len(self._shared), [np.flatnonzero(held < 0) for held in self._held]
        worth_a_call = min(sizes.prefill_tokens // sizes.prompt_width, -(-len(self.waiting) // sizes.shards))
        if not self.waiting or max(map(len, free)) < worth_a_call:
            return None
        shape = sizes.shards, sizes.prefill_prompts
        places, number = np.zeros((*shape, sizes.prompt_width), np.int32), np.zeros(shape, np.int32)
        length, entry = np.ones(shape, np.int32), np.full(shape, sizes.prompts, np.int32)
        contents: list[list[Group]] = [[] for _ in free]
        filled = [shared] * sizes.shards
        for _, shard in np.ndindex(shape[::-1]):
            if not self.waiting:
                break
            prompt, place = self._prompts[self.waiting[0]], len(contents[shard])
            start, end = filled[shard], filled[shard] + len(prompt) - shared
            if place < len(free[shard]) and end <= sizes.prefill_tokens:
                at = shard, place
                length[at], entry[at], number[at] = len(prompt), free[shard][place], self.waiting.popleft()
                places[at][: len(prompt)] = np.r_[:shared, start:end]
                contents[shard].append(Group(prompt[shared:], {}))
                filled[shard], self._held[shard, entry[at]] = end, number[at]
        return NewPrompts._make([lay_out(contents, sizes.prefill_shape, self._shared), places, length, entry, number])

    def collect(self, episodes: Episodes, live: np.ndarray) -> bool:
        """Fetches finished groups, if their entries are wanted or all is done. Returns whether it did."""
        done = (self._held >= 0) & ~live.reshape(*self._held.shape, -1).any(-1)
        if not done.any() or (live.any() and not self.waiting):
            return False
        for name, result in self._results.items():
            result[self._held[done]] = np.array(getattr(episodes, name)).reshape(*done.shape, *result.shape[1:])[done]
        self._held[done] = -1
        return True

    def rollout(self, stops: np.ndarray) -> Rollout:
        flat = {name: result.reshape(-1, *result.shape[2:]) for name, result in self._results.items()}
        last = np.take_along_axis(flat["tokens"], flat["length"][:, None] - 1, axis=1)[:, 0]
        return Rollout(self._prompts, **flat, truncated=~stops[last])

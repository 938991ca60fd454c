"""The host's side of sampling: it feeds prompts to the compiled loop and collects finished groups."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.sharding import Mesh
from jax.stages import Compiled
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from jaxrl.data.completions import Completions
from jaxrl.data.packing import Group, lay_out, shared_opening
from jaxrl.data.vision.pictures import Placement
from jaxrl.models.tuning import Params, Weights
from jaxrl.models.vision.inputs import Sight
from jaxrl.rollout.loop import STEPS_PER_CALL, trace_programs
from jaxrl.rollout.sizes import SamplerSizes, Stage
from jaxrl.rollout.state import Episodes
from jaxrl.rollout.step import Inputs, NewPrompts, PlainStep
from jaxrl.rollout.stops import Stops
from jaxrl.rollout.viewer import Viewer
from jaxrl.sharding.devices import explaining_memory
from jaxrl.sharding.programs import compile_all


@dataclasses.dataclass(frozen=True)
class Rollout(Completions):
    log_probs: Float[np.ndarray, "episodes actions"]
    entropy: Float[np.ndarray, "episodes actions"]
    truncated: Bool[np.ndarray, "episodes"]
    """Reached the limit without a stop."""
    drafts: Int[np.ndarray, "episodes 2"]
    """How many tokens were drafted, and how many of those kept."""


def sample(
    step: PlainStep,
    sizes: SamplerSizes,
    mesh: Mesh,
    params: Params,
    prompts: Sequence[Sequence[int]],
    *,
    key: PRNGKeyArray,
    stops: Stops,
    keep_features: bool = False,
) -> Rollout:
    """Samples a group for each prompt. `params` are in the sampler's layout and the model's compute type.

    The cache lives only as long as this call, and so do the features of pictures, without `keep_features`.
    """
    is_stop = np.isin(np.arange(step.served.model.spec.vocab_size), list(stops.ids))
    inputs = Inputs(params, *jax.device_put((key, is_stop), jax.NamedSharding(mesh, jax.P())))
    viewer = Viewer(step.served.model, Weights({}, params), mesh, step.kernel)
    desk = _Desk(
        prompts, sizes, stops, step.sampling.min_new_tokens, functools.partial(viewer.sight, keep=keep_features)
    )
    advice = f"lower rollout.cache_tokens from {sizes.pages * sizes.page_size}, or rollout.slots from {sizes.slots}"
    with explaining_memory("sampling", advice):
        _serve(desk, _compiled(step, sizes, mesh), sizes, inputs)
    return desk.rollout()


def _serve(desk: "_Desk", programs: dict[str | Stage, Compiled], sizes: SamplerSizes, inputs: Inputs) -> None:
    state = programs["empty"]()
    while True:
        while (admitted := desk.admit()) is not None:
            state = programs["start"](inputs, state, admitted)
        state = state.replace(episodes=desk.end_at_stop_strings(state.episodes))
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
    pages = np.where(
        live,
        np.minimum(-(-(cached + STEPS_PER_CALL * sizes.tokens_per_slot) // sizes.page_size), sizes.pages_per_row),
        0,
    )
    most_pages = np.sort(pages, axis=1)[:, -sizes.slots :].sum(1).max()
    fitting = [
        stage for stage in sizes.stages if stage.slots >= min(most_live, sizes.slots) and stage.pages >= most_pages
    ]
    enough = max((stage.slots for stage in sizes.stages[1:] if stage.slots < min(most_live, sizes.slots)), default=0)
    return fitting[-1] if fitting else sizes.stages[0], enough


class _Desk:
    """Keeps track of which prompt is in which entry of the prompt pool, and of the groups that have come back."""

    def __init__(
        self,
        prompts: Sequence[Sequence[int]],
        sizes: SamplerSizes,
        stops: Stops,
        min_new_tokens: int,
        see: Callable[[Placement], Sight | None],
    ):
        self._prompts, self._sizes, self._shared, self._see = prompts, sizes, shared_opening(prompts), see
        self.waiting = collections.deque(range(len(prompts)))
        self._held = np.full((sizes.shards, sizes.prompts), -1)
        groups = len(prompts), sizes.group_size
        self._results: dict[str, np.ndarray] = {
            "tokens": np.zeros((*groups, sizes.max_new_tokens), np.int32),
            "log_probs": np.zeros((*groups, sizes.max_new_tokens), np.float32),
            "length": np.zeros(groups, np.int32),
            "entropy": np.zeros((*groups, sizes.max_new_tokens), np.float32),
            "drafts": np.zeros((*groups, 2), np.int32),
        }
        self._routing = np.empty(groups, object)
        self._stops = stops
        self._checked = np.full(len(prompts) * sizes.group_size, min_new_tokens)
        self._string_end = np.zeros_like(self._checked)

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
        filled, owner = [shared] * sizes.shards, np.full((sizes.shards, sizes.prefill_tokens), -1)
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
                filled[shard], self._held[shard, entry[at]], owner[shard, start:end] = end, number[at], number[at]
        packs = lay_out(contents, sizes.prefill_shape, self._shared)
        packs = packs.replace(sight=self._see(Placement(self._prompts, owner, np.asarray(packs.positions))))
        return NewPrompts._make([packs, places, length, entry, number])

    def end_at_stop_strings(self, episodes: Episodes) -> Episodes:
        """Reads what is new. What an episode drew after its stop string is cut off when the rollout is put together."""
        if not self._stops.strings:
            return episodes
        live, number, length, tokens = map(np.array, (episodes.live, episodes.number, episodes.length, episodes.tokens))
        held = np.repeat(self._held >= 0, self._sizes.group_size, axis=1)
        for at in map(tuple, np.argwhere(held & (length > self._checked[number]))):
            if end := self._stops.find(tokens[at][: length[at]].tolist(), self._checked[number[at]]):
                self._string_end[number[at]], live[at] = end, False
            self._checked[number[at]] = length[at]
        return episodes.replace(live=jax.device_put(live, episodes.live.sharding))

    def collect(self, episodes: Episodes, live: np.ndarray) -> bool:
        """Fetches finished groups, if their entries are wanted or all is done. Returns whether it did."""
        done = (self._held >= 0) & ~live.reshape(*self._held.shape, -1).any(-1)
        if not done.any() or (live.any() and not self.waiting):
            return False
        for name, result in self._results.items():
            result[self._held[done]] = np.array(getattr(episodes, name)).reshape(*done.shape, *result.shape[1:])[done]
        if episodes.routing.size:
            routing = np.array(episodes.routing).reshape(*done.shape, -1, *episodes.routing.shape[2:])
            for number, group in zip(self._held[done], routing[done], strict=True):
                for member, length in enumerate(self._results["length"][number]):
                    self._routing[number, member] = group[member, : len(self._prompts[number]) + length - 1].copy()
        self._held[done] = -1
        return True

    def rollout(self) -> Rollout:
        flat = {name: result.reshape(-1, *result.shape[2:]) for name, result in self._results.items()}
        drawn, drafts = flat.pop("length"), flat.pop("drafts")
        length = np.where(self._string_end > 0, self._string_end, drawn).astype(np.int32)
        for per_token in flat.values():
            per_token[np.arange(per_token.shape[1]) >= length[:, None]] = 0
        last = flat["tokens"][np.arange(len(length)), length - 1]
        stopped = (self._string_end > 0) | np.isin(last, list(self._stops.ids))
        routing = None if self._routing.flat[0] is None else self._routing.ravel()
        return Rollout(self._prompts, length=length, truncated=~stopped, drafts=drafts, routing=routing, **flat)

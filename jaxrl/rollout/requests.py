"""The host's records of a rollout: which prompt is in which entry of the prompt pool, and what has come back."""

import collections
from collections.abc import Callable, Container, Sequence

import numpy as np
from jaxtyping import Bool

from jaxrl.data.batch import RolloutBatch
from jaxrl.data.packing import PromptGroup, lay_out, shared_opening
from jaxrl.data.vision.media_tokens import MediaLayout
from jaxrl.models.vision.inputs import VisionFeatures
from jaxrl.rollout.decode_step import PrefillBatch
from jaxrl.rollout.sizes import EngineSizes
from jaxrl.rollout.state import Sequences
from jaxrl.rollout.stops import StopCriteria
from jaxrl.sharding.multihost import fetch, place


class RequestTracker:
    """Lets prompts in as entries come free. A subclass says when an episode is over, and keeps its results."""

    def __init__(self, prompts: Sequence[Sequence[int]], sizes: EngineSizes, stops: StopCriteria, min_new_tokens: int):
        self._prompts = prompts
        self._sizes = sizes
        self._shared = shared_opening(prompts)
        self._waiting = collections.deque(range(len(prompts)))
        self._held = np.full((sizes.shards, sizes.prompts), -1)
        self._stops = stops
        self._min_new_tokens = min_new_tokens
        self._checked = np.full(len(prompts) * sizes.group_size, min_new_tokens)
        self._string_end = np.zeros_like(self._checked)

    @property
    def is_done(self) -> bool:
        return not self._waiting and bool((self._held < 0).all())

    @property
    def can_admit(self) -> bool:
        """Whether prompts wait, and enough entries are free to make a call worth it."""
        sizes = self._sizes
        worth_a_call = min(sizes.prefill_tokens // sizes.prompt_width, -(-len(self._waiting) // sizes.shards))
        return bool(self._waiting) and (self._held < 0).sum(1).max() >= worth_a_call

    def admit(self, see: Callable[[MediaLayout], VisionFeatures | None], own: Container[int] | None) -> PrefillBatch:
        """Returns the next prompts to compute, laid out for the shards in `own`, or else for all."""
        sizes = self._sizes
        shared = len(self._shared)
        free = [np.flatnonzero(held < 0) for held in self._held]
        shape = sizes.shards, sizes.prefill_prompts
        places = np.zeros((*shape, sizes.prompt_width), np.int32)
        number = np.zeros(shape, np.int32)
        length = np.ones(shape, np.int32)
        entry = np.full(shape, sizes.prompts, np.int32)
        contents: list[list[PromptGroup]] = [[] for _ in free]
        filled = [shared] * sizes.shards
        owner = np.full((sizes.shards, sizes.prefill_tokens), -1)
        for _, shard in np.ndindex(shape[::-1]):
            if not self._waiting:
                break
            prompt = self._prompts[self._waiting[0]]
            place = len(contents[shard])
            start = filled[shard]
            end = filled[shard] + len(prompt) - shared
            if place < len(free[shard]) and end <= sizes.prefill_tokens:
                at = shard, place
                length[at] = len(prompt)
                entry[at] = free[shard][place]
                number[at] = self._waiting.popleft()
                places[at][: len(prompt)] = np.r_[:shared, start:end]
                contents[shard].append(PromptGroup(prompt[shared:], {}))
                filled[shard] = end
                self._held[shard, entry[at]] = number[at]
                owner[shard, start:end] = number[at]
        packs = lay_out(contents, sizes.prefill_shape, self._shared, own)
        packs = packs.replace(vision_features=see(MediaLayout(self._prompts, owner, np.asarray(packs.positions))))
        return PrefillBatch._make([packs, places, length, entry, number])

    def process_outputs(self, episodes: Sequences) -> Sequences:
        """Deals with the episodes that have stopped, and frees the entries of groups that are over."""
        raise NotImplementedError

    def results(self) -> RolloutBatch:
        raise NotImplementedError

    def _end_at_stop_strings(self, episodes: Sequences, is_open: Bool[np.ndarray, "shards episodes"]) -> Sequences:
        """Reads what is new. What an episode drew after its stop string is for the caller to cut off."""
        if not self._stops.strings:
            return episodes
        live, number, length, tokens = map(fetch, (episodes.live, episodes.number, episodes.length, episodes.tokens))
        for at in map(tuple, np.argwhere(is_open & (length > self._checked[number]))):
            if end := self._stops.find(tokens[at][: length[at]].tolist(), self._checked[number[at]]):
                self._string_end[number[at]] = end
                live[at] = False
            self._checked[number[at]] = length[at]
        return episodes.replace(live=place(live, episodes.live.sharding))


class SingleTurnTracker(RequestTracker):
    def __init__(self, prompts: Sequence[Sequence[int]], sizes: EngineSizes, stops: StopCriteria, min_new_tokens: int):
        super().__init__(prompts, sizes, stops, min_new_tokens)
        groups = len(prompts), sizes.group_size
        self._results: dict[str, np.ndarray] = {
            "tokens": np.zeros((*groups, sizes.max_new_tokens), np.int32),
            "log_probs": np.zeros((*groups, sizes.max_new_tokens), np.float32),
            "length": np.zeros(groups, np.int32),
            "entropy": np.zeros((*groups, sizes.max_new_tokens), np.float32),
            "drafts": np.zeros((*groups, 2), np.int32),
        }
        self._routing = np.empty(groups, object)

    def process_outputs(self, episodes: Sequences) -> Sequences:
        """Fetches finished groups only once their entries are wanted, or all is done."""
        episodes = self._end_at_stop_strings(episodes, np.repeat(self._held >= 0, self._sizes.group_size, axis=1))
        live = fetch(episodes.live)
        done = (self._held >= 0) & ~live.reshape(*self._held.shape, -1).any(-1)
        if not done.any() or (live.any() and not self._waiting):
            return episodes
        for name, result in self._results.items():
            result[self._held[done]] = fetch(getattr(episodes, name)).reshape(*done.shape, *result.shape[1:])[done]
        if episodes.routing.size:
            routing = fetch(episodes.routing).reshape(*done.shape, -1, *episodes.routing.shape[2:])
            for number, group in zip(self._held[done], routing[done], strict=True):
                for member, length in enumerate(self._results["length"][number]):
                    self._routing[number, member] = group[member, : len(self._prompts[number]) + length - 1].copy()
        self._held[done] = -1
        return episodes

    def results(self) -> RolloutBatch:
        flat = {name: result.reshape(-1, *result.shape[2:]) for name, result in self._results.items()}
        drawn = flat.pop("length")
        drafts = flat.pop("drafts")
        length = np.where(self._string_end > 0, self._string_end, drawn).astype(np.int32)
        for per_token in flat.values():
            per_token[np.arange(per_token.shape[1]) >= length[:, None]] = 0
        last = flat["tokens"][np.arange(len(length)), length - 1]
        stopped = (self._string_end > 0) | np.isin(last, list(self._stops.ids))
        routing = None if self._routing.flat[0] is None else self._routing.ravel()
        return RolloutBatch(
            self._prompts,
            flat["tokens"],
            length,
            truncated=~stopped,
            sampler_log_probs=flat["log_probs"],
            entropy=flat["entropy"],
            draft_counts=drafts,
            routing=routing,
        )

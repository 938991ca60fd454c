"""Tracks requests on the host: which prompts wait, which are in the prompt pool, and what has come back."""

import collections
from collections.abc import Callable, Container, Sequence

import numpy as np
from jaxtyping import Bool

from jaxrl.data.batch import RolloutBatch
from jaxrl.data.packing import PromptGroup, lay_out, shared_prefix
from jaxrl.data.vision.media_tokens import MediaLayout
from jaxrl.models.vision.inputs import VisionFeatures
from jaxrl.rollout.decode_step import PrefillBatch
from jaxrl.rollout.sizes import EngineSizes
from jaxrl.rollout.state import Sequences
from jaxrl.rollout.stops import StopCriteria
from jaxrl.sharding.multihost import fetch, place


class RequestTracker:
    """The queue of prompts, admitted as entries of the prompt pool come free.

    A subclass decides when an episode is over, and keeps its results.
    """

    def __init__(self, prompts: Sequence[Sequence[int]], sizes: EngineSizes, stops: StopCriteria, min_new_tokens: int):
        self._prompts = prompts
        self._sizes = sizes
        self._shared_prefix = shared_prefix(prompts)
        self._waiting = collections.deque(range(len(prompts)))
        self._entry_prompt = np.full((sizes.shards, sizes.prompts), -1)
        """The index of the prompt in each entry of the prompt pool; -1 for a free entry."""
        self._stops = stops
        self._min_new_tokens = min_new_tokens
        self._searched_length = np.full(len(prompts) * sizes.group_size, min_new_tokens)
        """By episode id, how many tokens need no further search for a stop string."""
        self._stop_string_end = np.zeros_like(self._searched_length)
        """By episode id, the length at which a stop string ended it; 0 if none has."""

    @property
    def is_done(self) -> bool:
        return not self._waiting and bool((self._entry_prompt < 0).all())

    @property
    def can_admit(self) -> bool:
        """Whether prompts wait, and enough entries are free to make a prefill worth its call."""
        sizes = self._sizes
        waiting_per_shard = -(-len(self._waiting) // sizes.shards)
        worth_a_call = min(sizes.prefill_tokens // sizes.prompt_width, waiting_per_shard)
        most_free_entries = (self._entry_prompt < 0).sum(1).max()
        return bool(self._waiting) and most_free_entries >= worth_a_call

    def admit(
        self, vision_features: Callable[[MediaLayout], VisionFeatures | None], local_shards: Container[int] | None
    ) -> PrefillBatch:
        """Gives free entries to the next waiting prompts, and returns those prompts packed for prefill.

        Only the packs of `local_shards` are laid out, or all if it is None. A pack holds the shared prefix once.
        """
        sizes = self._sizes
        prefix_length = len(self._shared_prefix)
        free_entries = [np.flatnonzero(on_shard < 0) for on_shard in self._entry_prompt]
        shape = sizes.shards, sizes.prefill_prompts
        places = np.zeros((*shape, sizes.prompt_width), np.int32)
        prompt_indices = np.zeros(shape, np.int32)
        lengths = np.ones(shape, np.int32)
        entries = np.full(shape, sizes.prompts, np.int32)
        pack_groups: list[list[PromptGroup]] = [[] for _ in free_entries]
        pack_lengths = [prefix_length] * sizes.shards
        token_prompt = np.full((sizes.shards, sizes.prefill_tokens), -1)
        # The shards take turns, so that they fill evenly.
        for _, shard in np.ndindex(sizes.prefill_prompts, sizes.shards):
            if not self._waiting:
                break
            prompt = self._prompts[self._waiting[0]]
            row = len(pack_groups[shard])
            start = pack_lengths[shard]
            end = start + len(prompt) - prefix_length
            if row < len(free_entries[shard]) and end <= sizes.prefill_tokens:
                prompt_index = self._waiting.popleft()
                entry = free_entries[shard][row]
                lengths[shard, row] = len(prompt)
                entries[shard, row] = entry
                prompt_indices[shard, row] = prompt_index
                places[shard, row, : len(prompt)] = np.r_[:prefix_length, start:end]
                pack_groups[shard].append(PromptGroup(prompt[prefix_length:], {}))
                pack_lengths[shard] = end
                self._entry_prompt[shard, entry] = prompt_index
                token_prompt[shard, start:end] = prompt_index
        packs = lay_out(pack_groups, sizes.prefill_shape, self._shared_prefix, local_shards)
        media_layout = MediaLayout(self._prompts, token_prompt, np.asarray(packs.positions))
        packs = packs.replace(vision_features=vision_features(media_layout))
        return PrefillBatch._make([packs, places, lengths, entries, prompt_indices])

    def process_outputs(self, episodes: Sequences) -> Sequences:
        """Collects the episodes that have stopped, and frees the entries of groups that are over."""
        raise NotImplementedError

    def results(self) -> RolloutBatch:
        raise NotImplementedError

    def _end_at_stop_strings(self, episodes: Sequences, is_open: Bool[np.ndarray, "shards episodes"]) -> Sequences:
        """Searches the new tokens of open episodes, and ends those that hold a stop string.

        The caller has to cut off what an episode sampled after its stop string.
        """
        if not self._stops.strings:
            return episodes
        live = fetch(episodes.live)
        episode_ids = fetch(episodes.episode_id)
        lengths = fetch(episodes.length)
        tokens = fetch(episodes.tokens)
        has_new_tokens = is_open & (lengths > self._searched_length[episode_ids])
        for shard, row in np.argwhere(has_new_tokens):
            episode_id = episode_ids[shard, row]
            length = lengths[shard, row]
            end = self._stops.find(tokens[shard, row, :length].tolist(), self._searched_length[episode_id])
            if end:
                self._stop_string_end[episode_id] = end
                live[shard, row] = False
            self._searched_length[episode_id] = length
        return episodes.replace(live=place(live, episodes.live.sharding))


class SingleTurnTracker(RequestTracker):
    """The tracker for plain completions, which are over at their first stop."""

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
        """Copies of the fields of `Sequences` with these names, `[prompts, group, ...]`."""
        self._routing = np.empty(groups, object)

    def process_outputs(self, episodes: Sequences) -> Sequences:
        """Fetches finished groups, but only once a waiting prompt wants their entries, or all are done."""
        is_taken = self._entry_prompt >= 0
        episodes = self._end_at_stop_strings(episodes, np.repeat(is_taken, self._sizes.group_size, axis=1))
        live = fetch(episodes.live)
        is_done = is_taken & ~live.reshape(*is_taken.shape, -1).any(-1)
        if not is_done.any() or (live.any() and not self._waiting):
            return episodes
        done_prompts = self._entry_prompt[is_done]
        for name, result in self._results.items():
            by_entry = fetch(getattr(episodes, name)).reshape(*is_done.shape, *result.shape[1:])
            result[done_prompts] = by_entry[is_done]
        if episodes.routing.size:
            routing = fetch(episodes.routing).reshape(*is_done.shape, -1, *episodes.routing.shape[2:])
            for prompt_index, group in zip(done_prompts, routing[is_done], strict=True):
                for member, length in enumerate(self._results["length"][prompt_index]):
                    # The last token is sampled but never fed.
                    fed_length = len(self._prompts[prompt_index]) + length - 1
                    self._routing[prompt_index, member] = group[member, :fed_length].copy()
        self._entry_prompt[is_done] = -1
        return episodes

    def results(self) -> RolloutBatch:
        by_episode = {name: result.reshape(-1, *result.shape[2:]) for name, result in self._results.items()}
        sampled_lengths = by_episode.pop("length")
        draft_counts = by_episode.pop("drafts")
        has_stop_string = self._stop_string_end > 0
        lengths = np.where(has_stop_string, self._stop_string_end, sampled_lengths).astype(np.int32)
        for per_token in by_episode.values():
            per_token[np.arange(per_token.shape[1]) >= lengths[:, None]] = 0
        last_tokens = by_episode["tokens"][np.arange(len(lengths)), lengths - 1]
        stopped = has_stop_string | np.isin(last_tokens, list(self._stops.ids))
        routing = None if self._routing.flat[0] is None else self._routing.ravel()
        return RolloutBatch(
            self._prompts,
            by_episode["tokens"],
            lengths,
            truncated=~stopped,
            sampler_log_probs=by_episode["log_probs"],
            entropy=by_episode["entropy"],
            draft_counts=draft_counts,
            routing=routing,
        )

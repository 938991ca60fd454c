"""Lays prompts out for one call of prefill."""

from collections.abc import Callable, Container, Sequence

import numpy as np

from jaxrl.data.packing import PromptGroup, lay_out
from jaxrl.data.vision.media_tokens import MediaLayout
from jaxrl.models.vision.inputs import VisionFeatures
from jaxrl.rollout.decode_step import PrefillBatch
from jaxrl.rollout.requests import Request
from jaxrl.rollout.sizes import EngineSizes


class PrefillPacks:
    """A pack for each shard. Each holds `prefix`, which all the prompts start with, only once."""

    def __init__(self, sizes: EngineSizes, prefix: Sequence[int] = ()):
        self._sizes = sizes
        self._prefix = list(prefix)
        self._prompts: list[Sequence[int]] = []
        self._groups: list[list[PromptGroup]] = [[] for _ in range(sizes.shards)]
        self._pack_lengths = [len(prefix)] * sizes.shards
        self._token_prompt = np.full((sizes.shards, sizes.prefill_tokens), -1)
        shape = sizes.shards, sizes.prefill_prompts
        self._places = np.zeros((*shape, sizes.prompt_width), np.int32)
        self._lengths = np.ones(shape, np.int32)
        self._entries = np.full(shape, sizes.prompts, np.int32)
        self._arrivals = np.zeros(shape, np.int32)
        self._keys = np.zeros((*shape, 2), np.uint32)
        self._indices = np.zeros(shape, np.int32)

    def has_room(self, shard: int, prompt: Sequence[int]) -> bool:
        sizes = self._sizes
        end = self._pack_lengths[shard] + len(prompt) - len(self._prefix)
        return len(self._groups[shard]) < sizes.prefill_prompts and end <= sizes.prefill_tokens

    def add(self, shard: int, entry: int, prompt: Sequence[int], request: Request, arrival: int) -> None:
        """Adds `prompt`, bound for an entry of the prompt pool. `arrival` is the request's place in the queue."""
        prefix_length = len(self._prefix)
        row = len(self._groups[shard])
        start = self._pack_lengths[shard]
        end = start + len(prompt) - prefix_length
        self._places[shard, row, : len(prompt)] = np.r_[:prefix_length, start:end]
        self._lengths[shard, row] = len(prompt)
        self._entries[shard, row] = entry
        self._arrivals[shard, row] = arrival
        self._keys[shard, row] = request.key
        self._indices[shard, row] = request.index
        self._token_prompt[shard, start:end] = len(self._prompts)
        self._prompts.append(prompt)
        self._groups[shard].append(PromptGroup(prompt[prefix_length:], {}))
        self._pack_lengths[shard] = end

    def batch(
        self, vision_features: Callable[[MediaLayout], VisionFeatures | None], local_shards: Container[int] | None
    ) -> PrefillBatch:
        """Only the packs of `local_shards` are laid out, or all if it is None."""
        packs = lay_out(self._groups, self._sizes.prefill_shape, self._prefix, local_shards)
        media_layout = MediaLayout(self._prompts, self._token_prompt, np.asarray(packs.positions))
        packs = packs.replace(vision_features=vision_features(media_layout))
        fields = packs, self._places, self._lengths, self._entries, self._arrivals, self._keys, self._indices
        return PrefillBatch._make(fields)

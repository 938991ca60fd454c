"""Chooses the engine's static shapes, from the work and from device memory."""

import bisect
import dataclasses
import functools
import math

from jaxrl.data.packing import PackShape
from jaxrl.errors import ConfigError
from jaxrl.kernels.attention import SCORE_BUDGET
from jaxrl.rollout.buckets import STEPS_PER_CALL, DecodeBucket, StepCost, plan_buckets
from jaxrl.rollout.cache.layout import ByPool, pages_per_episode, pool_sizes
from jaxrl.rollout.cache.memory import EngineMemory
from jaxrl.rollout.config import RolloutConfig
from jaxrl.rollout.inference_model import InferenceModel
from jaxrl.sharding.devices import GIB, Device
from jaxrl.sharding.mesh import AnyMesh, batch_shards
from jaxrl.sharding.rules import bytes_per_device

_READ_TOKENS = 64
_MIN_READ_STAGE = 512
_SERVING_ENTRIES = 8
_MEDIA_TOKENS = 2048


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineSizes:
    """The shapes that the engine's programs are compiled for. Counts are for each shard of the batch."""

    shards: int
    prompts: int
    """The entries of the prompt pool: how many prompts are admitted at once."""
    prefill_tokens: int
    prefill_prompts: int
    """The most prompts in one prefill pack."""
    group_size: int
    prompt_width: int
    max_new_tokens: int
    stream: int
    """The most tokens after a prompt, if more than one turn's are fed; otherwise 0."""
    page_size: int
    episode_pages: ByPool
    """The most pages that an episode has in each pool."""
    tokens_per_slot: int
    """How many tokens a slot may write in one decode step: 1, or more with drafts or latents."""
    read_slots: int
    """How many episodes read a chunk of known tokens at once."""
    buckets: tuple[DecodeBucket, ...]
    """The full size first, then ever cheaper ones, for while rows are short and for when few remain."""
    step_cost: StepCost
    steps_per_check: int
    """An accelerator waits for the host whenever a loop tests for its end, so it tests less often."""
    cache_type: str
    cache_bytes: int
    work_bytes: int
    """The memory that the engine needs beside its weights and its KV cache."""
    steps_per_call: int = STEPS_PER_CALL
    carries_over: bool = False
    """Whether episodes may come with tokens that other weights sampled."""
    per_request: bool = False
    """Whether each request is one completion with settings of its own, and may run in any row."""

    @property
    def slots(self) -> int:
        return self.buckets[0].slots

    @property
    def pages(self) -> int:
        return self.buckets[0].pages

    @property
    def prefill_shape(self) -> PackShape:
        return PackShape(self.prefill_tokens, self.shards, 1, self.prompt_width, completion_width=1)

    @property
    def pages_per_row(self) -> int:
        return self.episode_pages.full

    def growth(self, steps: int) -> int:
        """Returns how far past its known tokens an episode may write in so many steps. A stream grows by one a step."""
        return steps + self.tokens_per_slot - 1 if self.stream else steps * self.tokens_per_slot

    @property
    def read_tokens(self) -> int:
        """How many known tokens a slot takes at once, where it has many to feed."""
        return min(self.page_size, _READ_TOKENS)

    def pools(self, bucket: DecodeBucket) -> ByPool:
        """Returns the size of each pool. With a stream, an episode keeps its pages while it has no slot."""
        episodes = self.prompts * self.group_size if self.stream else bucket.slots
        return pool_sizes(self.episode_pages, bucket.pages, episodes)

    def pools_for_reading(self, bucket: DecodeBucket) -> ByPool | None:
        """Returns the pools in which tokens are read, if ever. Single turns read only what has lost its pages."""
        if self.stream:
            return self.pools(bucket)
        can_run_out = self.pages < self.slots * self.pages_per_row
        return self.pools(self.buckets[0]) if can_run_out or self.carries_over else None

    def reusable(self, cached: int, unchanged: int) -> int:
        """Returns how many of an episode's `cached` tokens it can keep, if only the first are `unchanged`.

        A recurrent state cannot go back, and nor can a ring that has been written over.
        """
        is_recurrent = self.episode_pages.state > 0
        ring_tokens = self.episode_pages.window * self.page_size
        last_written = cached + max(self.read_tokens, self.tokens_per_slot)
        ring_has_wrapped = ring_tokens > 0 and last_written > ring_tokens
        return 0 if unchanged < cached and (is_recurrent or ring_has_wrapped) else unchanged

    def read_stages(self, bucket: DecodeBucket) -> list[int | None]:
        """Returns the `row_pages` at which tokens are read, in turn. A pass costs by its width; most lie early."""
        if bucket.row_pages:
            return [bucket.row_pages]
        halvings = (6, 4, 2) if self.per_request else (3, 2, 1) if self.carries_over and not self.stream else ()
        narrower = [self.pages_per_row >> count for count in halvings]
        return [*(pages for pages in narrower if pages * self.page_size >= _MIN_READ_STAGE), None]


def bucket_length(tokens: int, usual: int = 0) -> int:
    """Returns the width for prompts of up to `tokens`: that of the `usual` longest prompt, if they fit it.

    Longer ones are rounded up to 16, 32, 48, 64, 96, 128, 192 and so on, so that few widths are ever compiled.
    """
    usual_width = math.ceil(usual / 8) * 8
    if tokens <= usual_width:
        return usual_width
    step = max(16, 1 << max((tokens - 1).bit_length() - 2, 0))
    return math.ceil(tokens / step) * step


def choose_sizes(
    inference_model: InferenceModel,
    config: RolloutConfig,
    prompt_width: int,
    mesh: AnyMesh,
    device: Device,
    reserved: int,
    longest_context: int = 0,
    max_page_size: int = 128,
) -> EngineSizes:
    """Chooses the slots, pages, prefill size and buckets that fit in the device's free memory.

    `reserved` is the memory that stays in use on each device while sampling, the engine's weights included.
    `longest_context` is that of any turn, for episodes that have an environment.
    """
    tokens_per_slot = inference_model.tokens_per_slot
    stream = inference_model.stream_width(config, longest_context)
    shards = batch_shards(mesh)
    limit = stream or config.max_new_tokens
    group_size = config.group_size
    prompts = math.ceil(config.prompts * (1 + config.max_staleness) / shards)
    page_size = _page_size(limit, max_page_size, device)
    if stream:
        page_size = max(page_size, tokens_per_slot)
    row_pages = _pages_per_row(limit, page_size)
    read_tokens = min(page_size, _READ_TOKENS)
    layers = inference_model.cached_layers
    episode_pages = pages_per_episode(layers, row_pages, page_size, max(read_tokens, tokens_per_slot))
    memory = EngineMemory(
        inference_model=inference_model,
        mesh=mesh,
        is_cpu=device.is_cpu,
        prompt_width=prompt_width,
        row_tokens=limit,
        has_stream=stream > 0,
        page_size=page_size,
        episode_pages=episode_pages,
    )
    budget = 0.9 * (device.memory - reserved)

    max_slots = max(1, min(128 if device.is_cpu else 512, int(0.75 * budget / memory.slot(group_size))))
    slots = min(config.slots or _even_share(prompts * group_size, max_slots), prompts * group_size)
    # Prompts beyond those in the slots wait in the cache, so that a slot which comes free is refilled at once.
    pool_prompts = min(prompts, 2 * math.ceil(slots / group_size))
    admitted_at_once = pool_prompts if pool_prompts == prompts else max(1, pool_prompts // 4)
    prefill_room = min(384 if device.is_cpu else 4096, int(budget / 8 / memory.prefill_token))
    widest_prompts = _even_share(admitted_at_once, max(1, prefill_room // prompt_width))
    # Prompts that are short, or mostly alike, fit a pack in greater numbers.
    prefill_prompts = min(pool_prompts, 8 * widest_prompts)
    most_readers = (256 if device.is_cpu else 1024) // read_tokens
    read_slots = max(1, min(slots, most_readers, SCORE_BUDGET // memory.read_scores(read_tokens)))
    work_bytes = memory.records(pool_prompts * group_size) + max(
        memory.prefill(widest_prompts * prompt_width, prefill_prompts, slots),
        memory.reading(read_slots, read_tokens),
        memory.decoding(slots),
    )

    def pools_with(pages: int) -> ByPool:
        return pool_sizes(episode_pages, pages, pool_prompts * group_size if stream else slots)

    def bytes_with(pages: int) -> int:
        return memory.pools(pools_with(pages)) + memory.pool_work(pools_with(pages))

    entry_bytes = pool_prompts * memory.entry
    if config.cache_tokens is None:
        affordable = bisect.bisect(range(1, slots * row_pages + 1), budget - work_bytes - entry_bytes, key=bytes_with)
        pages = max(affordable, row_pages)
    elif config.cache_tokens < limit - 1:
        least = f"{limit}, the longest context and its reply" if stream else f"rollout.max_new_tokens ({limit})"
        raise ConfigError(
            f"rollout.cache_tokens is {config.cache_tokens}, too few for one completion. Raise it to at least {least}."
        )
    else:
        pages = math.ceil(config.cache_tokens / page_size)
    full = DecodeBucket(slots, min(pages, slots * row_pages))
    weight_bytes = bytes_per_device(inference_model.shapes(mesh))
    cost = StepCost.on(device, len(layers), weight_bytes + entry_bytes, memory.page, episode_pages)
    rows_end_together = config.ignore_eos and prompts * group_size % slots == 0 and not longest_context
    carried_rows = prompts * group_size if config.max_staleness else 0
    buckets = plan_buckets(full, limit, page_size, cost, rows_end_together=rows_end_together, carried_rows=carried_rows)
    return EngineSizes(
        shards=shards,
        prompts=pool_prompts,
        prefill_tokens=widest_prompts * prompt_width,
        prefill_prompts=prefill_prompts,
        group_size=group_size,
        prompt_width=prompt_width,
        max_new_tokens=config.max_new_tokens,
        stream=stream,
        page_size=page_size,
        episode_pages=episode_pages,
        tokens_per_slot=tokens_per_slot,
        read_slots=read_slots,
        buckets=buckets,
        step_cost=cost,
        steps_per_check=1 if device.is_cpu else min(4, max(limit - 1, 1)),
        cache_type=memory.cache_type,
        cache_bytes=entry_bytes + memory.pools(pools_with(full.pages)),
        work_bytes=work_bytes + memory.pool_work(pools_with(full.pages)),
        carries_over=config.max_staleness > 0,
    )


def serving_sizes(
    inference_model: InferenceModel, max_model_len: int, slots: int | None, mesh: AnyMesh, device: Device, reserved: int
) -> EngineSizes:
    """Chooses sizes for requests that come one by one, each of up to `max_model_len` tokens with its completion.

    Every slot needs room for its own recurrent states and windows, so by default there are only as many as fit.
    """
    with_slots = functools.partial(_serving_sizes, inference_model, max_model_len, mesh, device, reserved)
    if slots:
        return with_slots(slots)
    most = 64 if device.is_cpu else 256
    for halvings in range(most.bit_length()):
        sizes = with_slots(most >> halvings)
        needed = reserved + sizes.cache_bytes + sizes.work_bytes
        if needed <= device.memory:
            return sizes
    raise ConfigError(
        f"The model and one request of {max_model_len:,} tokens need {needed / GIB:.1f} GiB on a device that has "
        f"{device.memory / GIB:.1f}. Lower --max-model-len, or use more devices."
    )


def _serving_sizes(
    inference_model: InferenceModel, max_model_len: int, mesh: AnyMesh, device: Device, reserved: int, slots: int
) -> EngineSizes:
    shards = batch_shards(mesh)
    slots = math.ceil(slots / shards)
    entries = min(_SERVING_ENTRIES, slots)
    # Every step reads all entries, so they are narrow, unless they have to hold images.
    width = (128 if device.is_cpu else 1024) if inference_model.model.spec.vision is None else _MEDIA_TOKENS
    config = RolloutConfig(
        prompts=entries * shards,
        group_size=math.ceil(slots / entries),
        max_new_tokens=max_model_len,
        slots=slots,
        # A CPU has far more memory than it can read in a step.
        cache_tokens=max(max_model_len, 512 * slots) if device.is_cpu else None,
    )
    page_size = 32 if device.is_cpu else 64
    sizes = choose_sizes(inference_model, config, min(width, max_model_len), mesh, device, reserved, 1, page_size)
    full = sizes.buckets[0]
    few_requests = DecodeBucket(min(4, full.slots), min(32, full.pages), 16 if sizes.pages_per_row > 16 else None)
    return dataclasses.replace(
        sizes,
        buckets=tuple(dict.fromkeys([full, few_requests])),
        # The host reports tokens, and takes in requests, between two calls.
        steps_per_call=4 if device.is_cpu else 8,
        per_request=True,
    )


def _page_size(limit: int, max_page_size: int, device: Device) -> int:
    # Each page has queries and results of its own, which on an accelerator would outweigh a small one's keys.
    min_page_size = 16 if device.is_cpu else 64
    page_size = max(1 << (limit // 32).bit_length(), min_page_size)
    return min(page_size, max_page_size, max(limit - 1, 1))


def _even_share(total: int, most: int) -> int:
    """Returns the size of each of the fewest equal parts, of at most `most`, that cover `total`."""
    return math.ceil(total / math.ceil(total / most))


def _pages_per_row(max_new_tokens: int, page_size: int) -> int:
    # The last token is drawn but never fed.
    return max(1, math.ceil((max_new_tokens - 1) / page_size))

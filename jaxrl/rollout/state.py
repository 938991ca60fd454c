"""Defines the engine's state on the device. Each array has a leading axis of shards; a group stays on one shard."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import NamedSharding
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxrl.kernels.paged_cache import LayerCache
from jaxrl.models.spec import LayerSpec
from jaxrl.rollout.cache.layout import ByPool, block_shapes, entry_width, pool_of
from jaxrl.rollout.inference_model import InferenceModel
from jaxrl.rollout.sampling import MAX_TOP_LOG_PROBS, SampledToken, SamplingParams, Support
from jaxrl.rollout.sizes import EngineSizes
from jaxrl.sharding.mesh import AnyMesh
from jaxrl.sharding.rules import BATCH, fit

# The decode loop feeds up to this many known tokens itself, one a step, beside the other episodes' decoding.
_FEW_TOKENS = 8


class Sequences(struct.PyTreeNode):
    """The episodes of the prompts now in the prompt pool, group after group. Methods see one shard, under `vmap`."""

    episode_id: Int[Array, "*shards episodes"]
    """Counts the episodes as they arrive, and so orders the queue for slots."""
    key: UInt32[Array, "*shards episodes 2"]
    """The data of the key for its random draws."""
    live: Bool[Array, "*shards episodes"]
    """Whether it has tokens to sample: it has not stopped, and does not wait for an environment."""
    turn: Int[Array, "*shards episodes"]
    length: Int[Array, "*shards episodes"]
    """How many tokens this turn has sampled."""
    limit: Int[Array, "*shards episodes"]
    """How many it may sample."""
    ignores_stops: Bool[Array, "*shards episodes"]
    prompt_length: Int[Array, "*shards episodes"]
    """How much of its group's prompt the episode reads."""
    stream: Int[Array, "*shards episodes stream"]
    """All that is fed after the prompt: earlier turns, observations, latents. Empty if that is just `tokens`."""
    unsampled: Int[Array, "*shards episodes"]
    """How many tokens of the stream this turn did not sample."""
    cached: Int[Array, "*shards episodes"]
    """Tokens whose keys are in pages: one fewer than `known`, unless the episode is reading or was preempted."""
    shift: Int[Array, "*shards episodes"]
    """What to add to a token's index to get its rotary position. Images take fewer positions than tokens."""
    tokens: Int[Array, "*shards episodes actions"]
    log_probs: Float[Array, "*shards episodes actions"]
    entropy: Float[Array, "*shards episodes actions"]
    prompt: Int[Array, "*shards episodes width"]
    routing: Int[Array, "*shards episodes positions mixtures k"]
    """The experts that each token of the prompt and the completion went through; empty unless they are recorded."""
    states: Float[Array, "*shards episodes 2 hidden"]
    """For a draft head: the model's hidden states that predicted the first token, and the first that is not cached."""
    drafts: Int[Array, "*shards episodes 2"]
    """How many tokens were drafted, and how many of those kept."""
    support: Any = None
    """For mask replay, the `Support` of each of `tokens`."""
    latents: Any = None
    """The vectors that a stream's negative ids stand for."""
    choices: Any = None
    """Whatever else a step decides, in arrays `[*shards, episodes, actions]`."""

    # Only where the sizes are `per_request`.
    sampling: Any = None
    """`SamplingParams` whose fields are arrays `[*shards, episodes]`."""
    top_count: Any = None
    """How many of the likeliest tokens to report at each place."""
    recent: Any = None
    """What the host is told of the last tokens, by name. Token n is at place n modulo the width."""

    @property
    def known(self) -> Int[Array, "*shards episodes"]:
        """How many tokens follow the prompt so far, cached or not."""
        return self.unsampled + self.length

    @property
    def fed(self) -> Int[Array, "*shards episodes _"]:
        """The ids that follow the prompt. The first `known` of them are set."""
        return self.stream if self.stream.size else self.tokens

    @property
    def kept(self) -> Int[Array, "*shards episodes"]:
        """How many cached tokens may be read again. With a stream, the host sets `cached` to 0 when an episode ends."""
        return self.cached if self.stream.size else self.cached * self.live

    @property
    def has_much_to_read(self) -> Bool[Array, "*shards episodes"]:
        """Whether so many known tokens are not cached that they are better read in chunks than one a step."""
        return self.live & (self.known - 1 - self.cached > _FEW_TOKENS)

    def seen_ids(self, row: Array) -> Int[Array, "_"]:
        """Returns the ids that the repetition penalty applies to. Padding and latents repeat the very first id."""
        very_first = jnp.where(self.prompt_length[row] > 0, self.prompt[row, 0], self.fed[row, 0])

        def first(ids: Array, count: Array) -> Array:
            return jnp.where((jnp.arange(len(ids)) < count) & (ids >= 0), ids, very_first)

        in_prompt = first(self.prompt[row], self.prompt_length[row])
        after_prompt = first(self.fed[row], self.known[row])
        return jnp.concatenate([in_prompt, after_prompt])

    def append(self, rows: Int[Array, "rows"], sampled: SampledToken, is_stop: Bool[Array, "vocab"]) -> "Sequences":
        """Adds a token to each of `rows`, and ends those that are done. A row past the last is ignored."""
        place = self.length[rows]
        has_stopped = is_stop[sampled.token] & ~self.ignores_stops[rows]
        stays_live = ~has_stopped & (place + 1 < self.limit[rows])
        fed = self.fed.at[rows, self.known[rows]].set(sampled.token, mode="drop")
        return self.replace(
            stream=fed if self.stream.size else self.stream,
            live=self.live.at[rows].set(stays_live, mode="drop"),
            length=self.length.at[rows].set(place + 1, mode="drop"),
            tokens=self.tokens.at[rows, place].set(sampled.token, mode="drop"),
            log_probs=self.log_probs.at[rows, place].set(sampled.log_prob, mode="drop"),
            entropy=self.entropy.at[rows, place].set(sampled.entropy, mode="drop"),
            support=jax.tree.map(
                lambda record, new: record.at[rows, place].set(new, mode="drop"), self.support, sampled.support
            ),
        )


class PageTable(struct.PyTreeNode):
    """The owner of each page in one pool."""

    episode: Int[Array, "*shards pages"]
    """The row of the episode that owns the page; one past the last for a free page."""
    index: Int[Array, "*shards pages"]
    """Which of that episode's pages this is."""


PageTables = dict[str, PageTable]


class EngineState(struct.PyTreeNode):
    """All that changes during generation: the episodes, who owns which page of each pool, and each layer's cache."""

    episodes: Sequences
    page_tables: PageTables
    caches: list[LayerCache]
    pool_names: tuple[str, ...] = struct.field(pytree_node=False)
    """The pool that each layer's pages belong to."""

    @property
    def group_size(self) -> int:
        entries = self.caches[0].prompts[0].shape[2]
        return self.episodes.live.shape[1] // entries

    @property
    def pools(self) -> list[Any]:
        """Each layer's pages."""
        return [cache.pages for cache in self.caches]

    @property
    def pool_sizes(self) -> ByPool:
        return ByPool(**{name: table.episode.shape[1] for name, table in self.page_tables.items()})

    def with_pages(self, page_tables: PageTables, pools: Sequence[Any]) -> "EngineState":
        caches = [cache._replace(pages=pool) for cache, pool in zip(self.caches, pools, strict=True)]
        return self.replace(page_tables=page_tables, caches=caches)

    def without_pages(self) -> "EngineState":
        """Returns what prefill works on, which is the same for every size of the pools."""
        return self.with_pages({}, [None] * len(self.caches))


def state_shapes(inference_model: InferenceModel, sizes: EngineSizes, mesh: AnyMesh, pages: ByPool) -> EngineState:
    """Returns the state's shapes and shardings, with pools of `pages`. All zeros is the state with nothing to do."""

    def array(*shape: int, dtype: object = jnp.int32) -> Any:
        shape = (sizes.shards, *shape)
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, fit(BATCH, shape, mesh)))

    def cache(layer: LayerSpec, pool_name: str) -> LayerCache:
        width = entry_width(layer, sizes.prompt_width, has_stream=sizes.stream > 0)
        return LayerCache(
            prompts=block_shapes(layer, sizes.prompts, width, sizes.cache_type, mesh),
            pages=block_shapes(layer, pages.used[pool_name], sizes.page_size, sizes.cache_type, mesh),
        )

    def per_request_fields() -> dict[str, Any]:
        per_token = count, sizes.steps_per_call
        return {
            "sampling": jax.tree.map(lambda value: array(count, dtype=jnp.result_type(value)), SamplingParams()),
            "top_count": array(count),
            "recent": {
                "ids": array(*per_token),
                "log_probs": array(*per_token, dtype=jnp.float32),
                "top_ids": array(*per_token, MAX_TOP_LOG_PROBS),
                "top_log_probs": array(*per_token, MAX_TOP_LOG_PROBS, dtype=jnp.float32),
            },
        }

    model = inference_model.model
    count = sizes.prompts * sizes.group_size
    actions = sizes.max_new_tokens
    support = Support(array(count, actions, inference_model.support_width), array(count, actions, dtype=jnp.float32))
    pool_names = tuple(pool_of(layer, sizes.episode_pages) for layer in inference_model.cached_layers)
    return EngineState(
        episodes=Sequences(
            episode_id=array(count),
            key=array(count, 2, dtype=jnp.uint32),
            live=array(count, dtype=bool),
            turn=array(count),
            length=array(count),
            limit=array(count),
            ignores_stops=array(count, dtype=bool),
            prompt_length=array(count),
            stream=array(count, sizes.stream),
            unsampled=array(count),
            cached=array(count),
            shift=array(count),
            tokens=array(count, actions),
            log_probs=array(count, actions, dtype=jnp.float32),
            entropy=array(count, actions, dtype=jnp.float32),
            prompt=array(count, sizes.prompt_width),
            routing=array(count, sizes.prompt_width + actions, *inference_model.routing_shape, dtype=jnp.int16),
            states=array(count, 2, model.spec.hidden_size if inference_model.draft_tokens else 0, dtype=model.dtype),
            drafts=array(count, 2),
            support=support if inference_model.support_width else None,
            **inference_model.extra_fields(functools.partial(array, count), actions),
            **(per_request_fields() if sizes.per_request else {}),
        ),
        page_tables={name: PageTable(episode=array(size), index=array(size)) for name, size in pages.used.items()},
        caches=list(map(cache, inference_model.cached_layers, pool_names)),
        pool_names=pool_names,
    )

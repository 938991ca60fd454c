"""Chooses the static shapes of the update's micro-batches, from the workload and the device's memory."""

import dataclasses
import math
from typing import NamedTuple

from jaxrl.config.sections import UpdateConfig
from jaxrl.data.packing import PackShape
from jaxrl.kernels.attention import Kernel
from jaxrl.kernels.fused_attention import ALIGNMENT, SKIPS_ONLY_ABOVE_DIAGONAL
from jaxrl.models.decoder import Decoder, parameter_count
from jaxrl.sharding.devices import GIB, Device
from jaxrl.sharding.mesh import AnyMesh, batch_shards
from jaxrl.workers.update_memory import UpdateMemory

_LEAST_COMPLETION_TOKENS = 2048
# Answers this short are mostly equal, so a pack has few targets, and a whole piece of logits would be mostly padding.
_SHORT_ANSWER_TOKENS = 4


class Workload(NamedTuple):
    """The most that one minibatch holds."""

    prompts: int
    group_size: int
    prompt_width: int
    completion_width: int
    is_sampled: bool
    is_even: bool = False
    """Whether all completions have the whole width."""
    segments: int = 1
    """How many times that width the segments of an episode take together."""
    candidates: int = 0
    """How many further ids have their log-probs computed at each target."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class UpdateSizes:
    """How one model's episodes are packed into micro-batches, and the memory that one of those takes."""

    shapes: tuple[PackShape, ...]
    """The longest packs first. Then shorter ones: more of them for short rows, or as many for the last micro-batch."""
    shards: int
    remat: bool
    logit_tokens: int
    """The most tokens of a shard whose logits exist at once."""
    local_axes: tuple[str, ...]
    """The mesh axes along which each device sums its own gradient, to be reduced once after the last micro-batch."""
    work_bytes: int

    @property
    def tokens(self) -> int:
        """The most tokens that a shard takes at once."""
        return max(shape.packs * shape.tokens for shape in self.shapes) // self.shards

    def piece(self, shape: PackShape) -> int:
        """Returns how many targets of each pack have logits at once."""
        most = max(self.logit_tokens * self.shards // shape.packs, 1)
        return math.ceil(shape.targets / math.ceil(shape.targets / most))


def choose_update_sizes(
    model: Decoder,
    kernel: Kernel,
    config: UpdateConfig,
    workload: Workload,
    mesh: AnyMesh,
    device: Device,
    reserved: int,
    may_sum_locally: bool = False,
) -> UpdateSizes:
    """Chooses the largest packs that are of use and fit, and whether to recompute activations.

    `reserved` is the memory that stays in use on each device during the update, the gradient included.
    """
    shards = batch_shards(mesh)
    prompt_width = workload.prompt_width
    completion_width = workload.completion_width
    row_tokens = prompt_width + workload.segments * completion_width - 1
    group_tokens = prompt_width + workload.group_size * (row_tokens - prompt_width)
    shard_tokens = math.ceil(workload.prompts / shards) * group_tokens
    if device.is_cpu:
        logit_tokens = 256
    elif device.memory > 32 * GIB:
        logit_tokens = 2048
    else:
        logit_tokens = 1024
    if completion_width <= _SHORT_ANSWER_TOKENS:
        logit_tokens //= 4
    room = 0.95 * (device.memory - reserved)
    memory = UpdateMemory(
        model, kernel, mesh, device.is_cpu, prompt_width, completion_width, logit_tokens, candidates=workload.candidates
    )

    # Recomputing costs a third more arithmetic, so it is only for when packs would be too small to keep a device busy.
    busy_tokens = max(config.pack_tokens or min(256 if device.is_cpu else 2048, shard_tokens), row_tokens)
    remat = memory.needed(busy_tokens, remat=False) > room if config.remat is None else config.remat
    if may_sum_locally:
        options = (dataclasses.replace(memory, local_axes=axes) for axes in _local_axes(mesh))
        roomy = busy_tokens if config.pack_tokens else max(min(2 * busy_tokens, shard_tokens), row_tokens)
        memory = next((option for option in options if option.needed(roomy, remat) <= room), memory)

    tokens = min(busy_tokens, shard_tokens)
    if config.pack_tokens is None:
        tokens = max(min(768 if device.is_cpu else 9216, shard_tokens), row_tokens)
        while tokens > row_tokens and memory.needed(tokens, remat) > room:
            tokens = max(tokens * 15 // 16, row_tokens)
    if kernel in SKIPS_ONLY_ABOVE_DIAGONAL:
        sizes = _short_packs(_aligned(tokens), row_tokens, workload)
    elif config.pack_tokens is None and workload.is_even and tokens >= group_tokens:
        sizes = [(1, tokens - tokens % group_tokens)]
    elif device.is_cpu and not workload.is_even and parameter_count(model.spec) * tokens > 1e10:
        # A CPU gets through few packs in a step, so padding in the last one counts, unless the model is very small.
        sizes = [(1, tokens >> halvings) for halvings in range(3)]
    else:
        sizes = [(1, tokens)]

    def shape(count: int, length: int) -> PackShape:
        # The losses see [episodes, actions], which this keeps within a fixed multiple of the pack's length.
        most_episodes = max(16 * max(length, tokens // count) // completion_width, 1)
        episodes = min(workload.prompts * workload.group_size, most_episodes)
        return PackShape(math.ceil(length / 8) * 8, count * shards, episodes, prompt_width, completion_width)

    return UpdateSizes(
        shapes=tuple(shape(count, length) for count, length in sizes),
        shards=shards,
        remat=remat,
        logit_tokens=logit_tokens,
        local_axes=memory.local_axes,
        work_bytes=max(memory.needed(count * length, remat, count) for count, length in sizes),
    )


def _local_axes(mesh: AnyMesh) -> list[tuple[str, ...]]:
    """Returns the choices, from that which exchanges least and takes most memory. Experts always need each other."""
    split = tuple(axis for axis in ("data", "fsdp") if mesh.shape[axis] > 1)
    return [split[:count] for count in range(len(split), 0, -1)]


def _short_packs(tokens: int, row_tokens: int, workload: Workload) -> list[tuple[int, int]]:
    """Cuts a shard's `tokens` into packs, for a kernel whose cost for each token follows the length of its pack.

    Returns up to three ways, as a count and a length, so that short rows need not go in packs made for the longest.
    """
    # In a shorter pack, repeating the prompt costs more than attention saves.
    shortest = workload.prompt_width + _LEAST_COMPLETION_TOKENS
    fewest = max(tokens // _aligned(max(row_tokens, shortest)), 1)
    doublings = int(math.log2(max(tokens / fewest / (0.85 * shortest), 1)))
    counts = [fewest] if workload.is_even else sorted({fewest << times for times in (0, doublings // 2, doublings)})
    lengths = [tokens // count // ALIGNMENT * ALIGNMENT for count in counts]
    lengths[0] = max(lengths[0], _aligned(row_tokens))
    if workload.is_even:
        completion = max(row_tokens - workload.prompt_width, 1)
        whole_completions = min((lengths[0] - workload.prompt_width) // completion, workload.group_size)
        if whole_completions < workload.group_size:
            lengths[0] = _aligned(workload.prompt_width + whole_completions * completion)
    return list(zip(counts, lengths, strict=True))


def _aligned(tokens: int) -> int:
    return math.ceil(tokens / ALIGNMENT) * ALIGNMENT

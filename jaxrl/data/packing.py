"""Packs episodes into sequences of a fixed length, in which nothing that they share is repeated.

A pack starts with the opening that all prompts have in common, such as a system prompt. Then comes the rest of each
prompt, followed by its distinct completions; equal ones are common when answers are short. A completion's last token
is a target but never an input, and the last state of a prompt predicts the first token of each of its completions.
A completion of several turns may be several segments, each of which follows the prompt.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from jaxrl.data.vision.media_tokens import before_media
from jaxrl.kernels.attention import Kernel, PackedAttention
from jaxrl.models.decoder import Decoder
from jaxrl.models.vision.inputs import VisionFeatures

NO_TARGET = -1


@dataclasses.dataclass(frozen=True, order=True)
class PackShape:
    """The static sizes of a micro-batch. Each shape is compiled once."""

    tokens: int
    packs: int
    """The number of packs in a micro-batch. Every shard of the batch gets equally many."""
    episodes: int
    """The most episodes in one pack."""
    prompt_width: int
    completion_width: int
    """The most targets in an episode, and one more than the most inputs in a segment."""

    @property
    def row(self) -> int:
        """The most tokens that one prompt and completion take."""
        return self.prompt_width + self.completion_width - 1

    @property
    def targets(self) -> int:
        return min(self.tokens + self.episodes, self.episodes * self.completion_width)


class PackedBatch(struct.PyTreeNode):
    """One micro-batch of packed episodes."""

    ids: Int[Array, "packs tokens"]
    positions: Int[Array, "packs tokens"]
    segment_start: Int[Array, "packs tokens"]
    prefix_start: Int[Array, "packs tokens"]
    prefix_length: Int[Array, "packs tokens"]
    owner: Int[Array, "packs tokens"]
    """An episode that has this token; -1 for padding."""
    shared_length: Int[Array, "packs"]
    target_ids: Int[Array, "packs targets"]
    target_source: Int[Array, "packs targets"]
    """The token whose hidden state predicts each target."""
    episode: Int[Array, "packs episodes"]
    """Each episode's number in the rollout; -1 for an empty slot."""
    first_target: Int[Array, "packs episodes"]
    length: Int[Array, "packs episodes"]
    shape: PackShape = struct.field(pytree_node=False)
    routing: Int[Array, "packs tokens mixtures k"] | None = None
    """The experts to replay; -1 leaves the choice to the router."""
    vision_features: VisionFeatures | None = None
    support_ids: Int[Array, "packs targets width"] | None = None
    """The tokens that each target's log-prob is normalised over, padded with -1. All -1 stands for the vocabulary."""
    teacher_ids: Int[Array, "packs targets k"] | None = None
    teacher_log_probs: Float[Array, "packs targets k"] | None = None
    """For top-k distillation, the teacher's likeliest tokens at each target."""

    def attention(self, kernel: Kernel) -> PackedAttention:
        layout = self.shared_length, self.segment_start, self.prefix_start, self.prefix_length, self.positions
        return PackedAttention(*layout, self.shape.prompt_width, self.shape.completion_width - 1, kernel)


def blank_packs(shape: PackShape, model: Decoder) -> PackedBatch:
    """Returns a micro-batch of padding, to trace a program with."""
    packs = lay_out([], shape)
    vision = model.spec.vision
    return packs.replace(vision_features=vision and VisionFeatures.blank(vision, packs.ids.shape, model.dtype))


def per_pack(array: Array, indices: Array) -> Array:
    """Returns `array[pack, indices[pack]]` for each pack. An index out of range gives an arbitrary value."""
    return jax.vmap(lambda pack, index: pack.at[index].get(mode="clip"))(array, indices)


def by_target(packs: PackedBatch, by_episode: Any, width: int, fill: np.generic) -> np.ndarray:
    """Lays out each episode's array `[length, width]`, if any, as `[packs, targets, width]`. All else is `fill`."""
    laid_out = np.full((*packs.target_ids.shape, width), fill)
    if by_episode is not None:
        for pack, slot in np.argwhere(packs.length > 0):
            rows = by_episode[packs.episode[pack, slot]]
            first = packs.first_target[pack, slot]
            laid_out[pack, first : first + len(rows)] = rows
    return laid_out


class Segment(NamedTuple):
    inputs: tuple[int, ...]
    targets: tuple[int, ...]
    """What the prompt's last token predicts, and then each input; `NO_TARGET` where the next token is only read."""
    variant: bytes = b""
    """Keeps apart equal completions that are scored differently."""


CompletionSegments = tuple[Segment, ...]


def plain_completion(ids: Sequence[int]) -> CompletionSegments:
    """Returns a completion of one turn as a single segment."""
    return (Segment(tuple(ids[:-1]), tuple(ids)),)


def input_count(completion: CompletionSegments) -> int:
    return sum(len(segment.inputs) for segment in completion)


@dataclasses.dataclass(frozen=True)
class PromptGroup:
    """A prompt and its completions, which share the prompt's tokens in a pack."""

    prompt: Sequence[int]
    completions: Mapping[int, CompletionSegments]
    """Each completion under its episode's number in the rollout."""

    @functools.cached_property
    def distinct(self) -> dict[CompletionSegments, list[int]]:
        """Each different completion, with the episodes that sampled it."""
        episodes: dict[CompletionSegments, list[int]] = {}
        for episode, completion in self.completions.items():
            episodes.setdefault(completion, []).append(episode)
        return episodes

    @functools.cached_property
    def tokens(self) -> int:
        return len(self.prompt) + sum(map(input_count, self.distinct))

    @functools.cached_property
    def longest_row(self) -> int:
        return len(self.prompt) + max(map(input_count, self.distinct))

    @functools.cached_property
    def shortest_row(self) -> int:
        return len(self.prompt) + min(map(input_count, self.distinct))


def shared_prefix(prompts: Sequence[Sequence[int]]) -> list[int]:
    """Returns the text tokens that all prompts start with, leaving each prompt at least one token of its own."""
    shareable = [prompt[: min(len(prompt) - 1, before_media(prompt))] for prompt in prompts]
    columns = zip(*shareable, strict=False)
    return [column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns)]


def micro_batches(
    groups: Sequence[PromptGroup], shapes: Sequence[PackShape], local_packs: Callable[[int], Container[int]] = range
) -> Iterator[PackedBatch]:
    """Yields micro-batches, each in the shape with the most packs that holds the longest row still waiting.

    Of shapes with as many packs, the largest is filled, and `_cheapest_shape` is used for the result.
    `local_packs` tells, from the number of packs, which of them this host needs.
    """
    largest_shapes = {shape.packs: shape for shape in sorted(shapes)}.values()
    groups = [group for group in groups if group.completions]
    shared = shared_prefix([group.prompt for group in groups])
    waiting = [PromptGroup(group.prompt[len(shared) :], group.completions) for group in groups]
    waiting.sort(key=lambda group: -group.tokens)
    while waiting:
        longest_row = len(shared) + max(group.longest_row for group in waiting)
        full_shape = min((shape for shape in largest_shapes if shape.tokens >= longest_row), default=max(shapes))
        # Rows that no shorter pack could hold go first.
        urgent_above = max(
            (shape.tokens - len(shared) for shape in largest_shapes if shape < full_shape), default=math.inf
        )
        contents, rest = _fill_packs(waiting, full_shape, len(shared), urgent_above)
        tokens = len(shared) + max(sum(group.tokens for group in content) for content in contents)
        ladder = sorted(shape for shape in shapes if shape.packs == full_shape.packs)
        shape = _cheapest_shape(ladder, tokens, longest_row)
        if shape.tokens < tokens:
            contents, rest = _fill_packs(waiting, shape, len(shared), urgent_above)
        waiting = rest
        yield lay_out(contents, shape, shared, local_packs(shape.packs))


def _cheapest_shape(ladder: Sequence[PackShape], tokens: int, longest_row: int) -> PackShape:
    """Returns the smallest shape that holds `tokens`, or the one below it if the next two together hold them.

    What is left then goes into another micro-batch, which repeats a row's start. So this is only for short rows.
    """
    index = next(index for index, shape in enumerate(ladder) if shape.tokens >= tokens)
    if index < 2:
        return ladder[index]
    first = ladder[index - 1]
    second = ladder[index - 2]
    is_cheaper_in_two = tokens <= first.tokens + second.tokens and longest_row <= second.tokens
    return first if is_cheaper_in_two else ladder[index]


def _fill_packs(
    waiting: list[PromptGroup], shape: PackShape, shared_tokens: int, urgent_above: float
) -> tuple[list[list[PromptGroup]], list[PromptGroup]]:
    """Returns the groups of each pack of one micro-batch, and the groups left."""
    contents = []
    for _ in range(shape.packs):
        content, waiting = _fill(waiting, shape.tokens - shared_tokens, shape.episodes, urgent_above)
        contents.append(content)
    return contents, waiting


def _fill(
    waiting: Sequence[PromptGroup], room: int, slots: int, urgent_above: float
) -> tuple[list[PromptGroup], list[PromptGroup]]:
    """Returns the groups of one pack, which has `room` for tokens and `slots` for episodes, and the groups left.

    It takes what it can of groups with a row longer than `urgent_above`, then whole groups, then parts of groups. A
    part repeats its prompt, but only in room that would have been padding.
    """
    taken: list[PromptGroup] = []
    remaining = list(waiting)
    priorities: tuple[Callable[[PromptGroup], bool], ...] = (
        lambda group: group.longest_row > urgent_above,
        lambda group: group.tokens <= room and len(group.completions) <= slots,
        lambda group: True,
    )
    for qualifies in priorities:
        for index, group in enumerate(remaining):
            if not (group.completions and qualifies(group) and group.shortest_row <= room and slots):
                continue
            part, remaining[index] = _split(group, room, slots)
            taken.append(part)
            room -= part.tokens
            slots -= len(part.completions)
    if waiting and not taken:
        raise ValueError(f"An episode does not fit the {room} tokens of an empty pack.")
    return taken, [group for group in remaining if group.completions]


def _split(group: PromptGroup, room: int, slots: int) -> tuple[PromptGroup, PromptGroup]:
    """Splits a group into the completions that fit, longest first, and the rest."""
    part: dict[int, CompletionSegments] = {}
    room -= len(group.prompt)
    for completion in sorted(group.distinct, key=input_count, reverse=True):
        if input_count(completion) <= room and len(part) < slots:
            part |= dict.fromkeys(group.distinct[completion][: slots - len(part)], completion)
            room -= input_count(completion)
    rest = {episode: completion for episode, completion in group.completions.items() if episode not in part}
    return PromptGroup(group.prompt, part), PromptGroup(group.prompt, rest)


def lay_out(
    contents: Sequence[Sequence[PromptGroup]],
    shape: PackShape,
    shared: Sequence[int] = (),
    local_packs: Container[int] | None = None,
) -> PackedBatch:
    """Builds a micro-batch's arrays from a list of groups for each pack. Their prompts are what follows `shared`.

    A pack outside `local_packs` is another host's to lay out, and gets only the numbers of its episodes.
    """
    ids, positions, segment_start, prefix_start, prefix_length = np.zeros((5, shape.packs, shape.tokens), np.int32)
    target_ids, target_source = np.zeros((2, shape.packs, shape.targets), np.int32)
    episode, first_target, length = np.zeros((3, shape.packs, shape.episodes), np.int32)
    # Padding sees only itself.
    segment_start[:] = np.arange(shape.tokens)
    prefix_start[:] = np.arange(shape.tokens)
    episode[:] = -1
    owner = np.full_like(ids, -1)

    def write_segment(
        pack: int, start: int, segment: Sequence[int], prefix: range, depth: int, owners: Iterable[int]
    ) -> range:
        span = range(start, start + len(segment))
        region = pack, slice(span.start, span.stop)
        ids[region] = segment
        positions[region] = depth + np.arange(len(segment))
        segment_start[region] = start
        prefix_start[region] = prefix.start
        prefix_length[region] = len(prefix)
        owner[region] = next(iter(owners), -1)
        return span

    for pack, groups in enumerate(contents):
        if local_packs is not None and pack not in local_packs:
            numbers = [number for group in groups for duplicates in group.distinct.values() for number in duplicates]
            episode[pack, : len(numbers)] = numbers
            continue
        write_segment(pack, 0, shared, prefix=range(0), depth=0, owners=groups[0].completions if groups else ())
        token = len(shared)
        target = 0
        slot = 0
        for group in groups:
            prompt = write_segment(
                pack, token, group.prompt, prefix=range(token, token), depth=len(shared), owners=group.completions
            )
            token = prompt.stop
            for completion, numbers in group.distinct.items():
                first = target
                for segment in completion:
                    inputs = write_segment(
                        pack, token, segment.inputs, prompt, depth=len(shared) + len(prompt), owners=numbers
                    )
                    targets, sources = np.array([segment.targets, [prompt[-1], *inputs]])
                    is_target = targets != NO_TARGET
                    target_end = target + is_target.sum()
                    target_ids[pack, target:target_end] = targets[is_target]
                    target_source[pack, target:target_end] = sources[is_target]
                    token = inputs.stop
                    target = target_end
                slot_end = slot + len(numbers)
                episode[pack, slot:slot_end] = numbers
                first_target[pack, slot:slot_end] = first
                length[pack, slot:slot_end] = target - first
                slot = slot_end
    per_token = ids, positions, segment_start, prefix_start, prefix_length, owner
    shared_length = np.full(shape.packs, len(shared), np.int32)
    # They stay on the host until a compiled program takes them to its devices.
    arrays: Any = (*per_token, shared_length, target_ids, target_source, episode, first_target, length)
    return PackedBatch(*arrays, shape=shape)  # type: ignore[misc]

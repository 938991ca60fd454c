"""Lays episodes out in packs of a fixed length. A pack holds each of its prompts once, then their completions.

A completion's last token is a target but never an input, and the last state of a prompt predicts the first token of
each of its completions. Equal completions of a prompt, which are common when answers are short, share their tokens.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from flax import struct
from jaxtyping import Array, Int


@dataclasses.dataclass(frozen=True, order=True)
class PackShape:
    tokens: int
    packs: int
    """Packs in a micro-batch: one for each shard of the batch."""
    episodes: int
    """The most episodes in one pack."""
    prompt_width: int
    completion_width: int

    @property
    def row(self) -> int:
        """The most tokens that one prompt and completion take."""
        return self.prompt_width + self.completion_width - 1

    @property
    def targets(self) -> int:
        return min(self.tokens + self.episodes, self.episodes * self.completion_width)


class Packs(struct.PyTreeNode):
    """One micro-batch."""

    ids: Int[Array, "packs tokens"]
    positions: Int[Array, "packs tokens"]
    segment_start: Int[Array, "packs tokens"]
    prefix_start: Int[Array, "packs tokens"]
    prefix_length: Int[Array, "packs tokens"]
    target_ids: Int[Array, "packs targets"]
    target_source: Int[Array, "packs targets"]
    """The token whose hidden state predicts each target."""
    episode: Int[Array, "packs episodes"]
    """Each episode's number in the rollout; -1 for a place left empty."""
    first_target: Int[Array, "packs episodes"]
    length: Int[Array, "packs episodes"]
    shape: PackShape = struct.field(pytree_node=False)


@dataclasses.dataclass(frozen=True)
class Group:
    prompt: Sequence[int]
    completions: Mapping[int, Sequence[int]]
    """By the episode's number in the rollout."""

    @functools.cached_property
    def distinct(self) -> dict[tuple[int, ...], list[int]]:
        """Each different completion, with the episodes that sampled it."""
        episodes: dict[tuple[int, ...], list[int]] = {}
        for episode, ids in self.completions.items():
            episodes.setdefault(tuple(ids), []).append(episode)
        return episodes

    @property
    def tokens(self) -> int:
        return len(self.prompt) + sum(len(ids) - 1 for ids in self.distinct)


def micro_batches(groups: Sequence[Group], shapes: Sequence[PackShape]) -> Iterator[Packs]:
    """Fills packs of the largest shape, then gives each micro-batch the smallest shape that holds it."""
    largest = max(shapes)
    waiting = sorted((group for group in groups if group.completions), key=lambda group: -group.tokens)
    while waiting:
        contents = []
        for _ in range(largest.packs):
            content, waiting = _fill(waiting, largest)
            contents.append(content)
        tokens = max(sum(group.tokens for group in content) for content in contents)
        yield lay_out(contents, min(shape for shape in shapes if shape.tokens >= tokens))


def _fill(waiting: Sequence[Group], shape: PackShape) -> tuple[list[Group], list[Group]]:
    """Takes whole groups while they fit, then part of one more. Returns those taken and those left."""
    taken, left, room, places = [], [], shape.tokens, shape.episodes
    for group in waiting:
        if group.tokens <= room and len(group.completions) <= places:
            taken.append(group)
            room, places = room - group.tokens, places - len(group.completions)
        else:
            left.append(group)
    if left:
        part, rest = _split(left[0], room, places)
        if not taken and not part.completions:
            raise ValueError(f"An episode does not fit a pack of {shape.tokens} tokens.")
        # The part repeats its prompt, which has to pay for itself.
        if not taken or part.tokens >= 2 * len(part.prompt):
            taken.append(part)
            left[0] = rest
    return taken, left


def _split(group: Group, room: int, places: int) -> tuple[Group, Group]:
    part: dict[int, Sequence[int]] = {}
    room -= len(group.prompt)
    for ids in sorted(group.distinct, key=len, reverse=True):
        if len(ids) - 1 <= room and len(part) < places:
            part |= dict.fromkeys(group.distinct[ids][: places - len(part)], ids)
            room -= len(ids) - 1
    rest = {episode: ids for episode, ids in group.completions.items() if episode not in part}
    return Group(group.prompt, part), Group(group.prompt, rest)


def lay_out(contents: Sequence[Sequence[Group]], shape: PackShape) -> Packs:
    """Returns the arrays for one list of groups a pack. Packs beyond `contents` are empty."""
    ids, positions, segment_start, prefix_start, prefix_length = np.zeros((5, shape.packs, shape.tokens), np.int32)
    target_ids, target_source = np.zeros((2, shape.packs, shape.targets), np.int32)
    episode, first_target, length = np.zeros((3, shape.packs, shape.episodes), np.int32)
    # Padding sees only itself.
    segment_start[:] = prefix_start[:] = np.arange(shape.tokens)
    episode[:] = -1

    def put(pack: int, start: int, segment: Sequence[int], prefix: range) -> range:
        span = range(start, start + len(segment))
        at = pack, slice(span.start, span.stop)
        ids[at], positions[at] = segment, len(prefix) + np.arange(len(segment))
        segment_start[at], prefix_start[at], prefix_length[at] = start, prefix.start, len(prefix)
        return span

    for pack, groups in enumerate(contents):
        token = target = place = 0
        for group in groups:
            prompt = put(pack, token, group.prompt, prefix=range(token, token))
            token = prompt.stop
            for completion, numbers in group.distinct.items():
                inputs = put(pack, token, completion[:-1], prefix=prompt)
                at = pack, slice(target, target + len(completion))
                target_ids[at], target_source[at] = completion, [prompt[-1], *inputs]
                at = pack, slice(place, place + len(numbers))
                episode[at], first_target[at], length[at] = numbers, target, len(completion)
                token, target, place = inputs.stop, target + len(completion), place + len(numbers)
    per_token = ids, positions, segment_start, prefix_start, prefix_length
    # They stay on the host until a compiled program takes them to its devices.
    arrays: Any = (*per_token, target_ids, target_source, episode, first_target, length)
    return Packs(*arrays, shape=shape)  # type: ignore[misc]

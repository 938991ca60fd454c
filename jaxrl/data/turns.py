"""Holds an episode's turns as they were sampled, and joins them into the segments that a forward pass reads."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl.data.packing import NO_TARGET, Segment
from jaxrl.data.vision.media_tokens import MultimodalIds, opening_of
from jaxrl.errors import DataError


class TurnLimits(NamedTuple):
    """What ends one turn, beside the engine's own limits."""

    max_new_tokens: int | None = None
    stop_ids: Sequence[int] = ()
    stop_strings: Sequence[str] = ()
    ignore_eos: bool = False
    """Whether it goes on past the engine's own stop ids."""


class Turn(NamedTuple):
    context: Sequence[int]
    """All the ids that the turn was sampled after."""
    ids: list[int]
    log_probs: Any = None
    entropy: Any = None
    is_cut: bool = False
    choices: Any = None
    """Anything else that the sampler decided, by name, in arrays with an entry for each id."""
    fed: list[int] | None = None
    """The ids as the model read them, with the negative ids of latents among them, if there are any."""
    targets: list[int] | None = None
    """What is predicted in place of each id, if not that id."""
    policy_versions: Any = None
    """For each id, how many steps of training the weights that sampled it had had."""
    draft_counts: Sequence[int] = (0, 0)
    """How many tokens speculative decoding drafted, and how many of those it kept."""
    routing: Any = None
    """The experts that the context and the ids went through, `[positions, layers, k]`."""
    support_ids: Any = None
    """For mask replay, the tokens that each id was drawn from, `[ids, width]`. See `Support`."""
    support_log_mass: Any = None
    """What to subtract from `log_probs`, to normalise them over those tokens."""


def segments_of(turns: Sequence[Turn], prompt_length: int) -> tuple[Segment, ...]:
    """Joins an episode's turns into segments.

    A turn whose context extends the turn before it goes on in the same segment. Any other starts a new one.
    """
    segments: list[tuple[list[int], list[int]]] = []
    for turn in turns:
        context = list(turn.context[prompt_length:])
        earlier_targets: list[int] = []
        if segments:
            last_ids, last_targets = segments[-1]
            if context[: len(last_ids)] == last_ids:
                earlier_targets = last_targets
                segments.pop()
        fed = turn.fed or turn.ids
        context_targets = [NO_TARGET] * (len(context) - len(earlier_targets))
        turn_targets = turn.targets or [max(id_, NO_TARGET) for id_ in fed]
        segments.append((context + fed, earlier_targets + context_targets + turn_targets))
    return tuple(Segment(tuple(ids[:-1]), tuple(targets)) for ids, targets in segments)


def joined(episodes: Sequence[Sequence[Any]], dtype: type, usual: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Concatenates each episode's turns in a padded row, of the `usual` width if all fit. Also returns the lengths."""
    rows = list(map(np.concatenate, episodes))
    length = np.array(list(map(len, rows)), np.int32)
    width = power_of_two(length.max()) if 0 < usual < length.max() else max(usual, length.max())
    return np.array([np.pad(row, (0, width - len(row))) for row in rows], dtype), length


def share_prompt(prompt: Sequence[int], group: Sequence[Sequence[Turn]]) -> Sequence[int]:
    """Returns as much of `prompt` as every context of a group starts with, and each has a token beyond."""
    contexts = [turn.context for turns in group for turn in turns]
    if any(context[0] != prompt[0] for context in contexts):
        raise DataError("The turns of a group do not all start with one token, as they would under a chat template.")
    length = max(min(usable_length(prompt, context[:-1]) for context in contexts), 1)
    return opening_of(prompt, length)


def usable_length(prompt: Sequence[int], context: Sequence[int]) -> int:
    """Returns how much of `prompt` a context starts with. That has to cover all media, which only the prompt holds."""
    length = common_length(prompt, context)
    if isinstance(prompt, MultimodalIds) and prompt.is_placeholder[length:].any():
        raise DataError(
            "A turn's context differs from its group's prompt before the last image or video. The chat template must "
            "leave the text up to there as it is, and so must the environment for the same row and seed."
        )
    return length


def common_length(first: Any, second: Any) -> int:
    """Returns the length of the longest prefix that two sequences share."""
    length = min(len(first), len(second))
    is_equal = np.equal(first[:length], second[:length])
    return int(np.argmin(np.append(is_equal, False)))


def power_of_two(tokens: int, at_least: int = 16) -> int:
    """Rounds a length that is not known in advance up to a power of two, so that few widths are ever compiled."""
    return 2 ** math.ceil(math.log2(max(tokens, at_least)))


def object_array(items: Sequence[Any]) -> np.ndarray:
    """Returns an array with one entry for each item, whatever that is, so that it is indexed like the others."""
    return np.fromiter(items, object, len(items))

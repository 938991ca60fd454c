"""Gives a turn its context in a row of `Sequences`, and works out how much of the cache it can use."""

from collections.abc import Sequence
from typing import Any

from jaxrl.data.turns import TurnLimits, common_length
from jaxrl.data.vision.media_tokens import MultimodalIds
from jaxrl.rollout.sizes import EngineSizes
from jaxrl.rollout.trackers.tracker import Location

# The fields of `Sequences` that `write_context` changes.
CONTEXT_FIELDS = "live", "length", "cached", "prompt_length", "stream", "unsampled", "limit", "ignores_stops"
# A chat template may write the last tokens of a prompt, which open the reply, in another way once the reply is history.
_UNSETTLED_TOKENS = 8


def entry_length(prompt: Sequence[int], sizes: EngineSizes) -> int:
    """Returns how much of a prompt to prefill for episodes that have a stream.

    They can go on from any of an entry's keys, but only from the end of a recurrent layer's state.
    """
    if not sizes.episode_pages.state:
        return len(prompt)
    if isinstance(prompt, MultimodalIds) and prompt.is_placeholder.any():
        # Only an entry can hold media, so every context has to be able to read it.
        return min(int(prompt.is_placeholder.nonzero()[0][-1]) + 1, len(prompt) - 1)
    return max(len(prompt) - _UNSETTLED_TOKENS, 1)


def readable_tokens(entry_tokens: int, in_common: int, sizes: EngineSizes) -> int:
    """Returns how many of an entry's tokens a context can read, if it starts with `in_common` of them."""
    return 0 if sizes.episode_pages.state and in_common < entry_tokens else min(in_common, entry_tokens)


def reusable_tokens(host: Any, location: Location, ids: Any, sizes: EngineSizes) -> int:
    """Returns how many of a row's cached tokens it can keep, if `ids` are to follow its prompt."""
    cached = host.cached[location]
    return sizes.reusable(cached, common_length(host.stream[location][:cached], ids))


def write_context(
    host: Any, location: Location, context: Sequence[int], prompt_length: int, limits: TurnLimits, sizes: EngineSizes
) -> None:
    """Starts a turn in the host's copy of `Sequences`, keeping as much of the row's cache as still holds.

    The row reads `prompt_length` tokens of its entry. The rest of the context is its own stream.
    """
    after_prompt = context[prompt_length:]
    stream = host.stream[location]
    cached = 0
    if prompt_length == host.prompt_length[location]:
        cached = reusable_tokens(host, location, after_prompt[:-1], sizes)
    stream[: len(after_prompt)] = after_prompt
    host.live[location] = True
    host.length[location] = 0
    host.prompt_length[location] = prompt_length
    host.unsampled[location] = len(after_prompt)
    host.cached[location] = cached
    host.limit[location] = min(limits.max_new_tokens or sizes.max_new_tokens, sizes.max_new_tokens)
    host.ignores_stops[location] = limits.ignore_eos

"""Carries per-token scores from a reward model's tokens to the policy's, through the text that both spell."""

import numpy as np
from jaxtyping import Int

from jaxrl.rewards.judge import BREAK


def places_in(rendered: str, completion: str) -> Int[np.ndarray, "characters+1"]:
    """Returns, for each length of a prefix of `completion`, where it ends in a text that ends with `completion`.

    A template may have changed its white space or dropped its beginning, so the two are matched from their ends.
    """
    places = np.zeros(len(completion) + 1, int)
    ours = len(completion)
    theirs = len(rendered)
    while ours:
        other = rendered[theirs - 1] if theirs else ""
        if completion[ours - 1] == other:
            places[ours] = theirs
            ours = ours - 1
            theirs = theirs - 1
        elif other == BREAK or (other.isspace() and not completion[ours - 1].isspace()):
            theirs -= 1
        elif completion[ours - 1].isspace():
            places[ours] = theirs
            ours = ours - 1
        else:
            break
    places[: ours + 1] = theirs
    return places


def last_whole_tokens(token_ends: Int[np.ndarray, "tokens"], places: np.ndarray) -> Int[np.ndarray, "places"]:
    """Returns the last token that has ended by each place, so that no score has seen any later text."""
    return np.maximum(np.searchsorted(np.maximum.accumulate(token_ends), places, side="right") - 1, 0)

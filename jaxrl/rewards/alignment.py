"""Carries per-token scores from a reward model's tokens to the policy's, through the text that both spell."""

import numpy as np
from jaxtyping import Int

from jaxrl.rewards.judge import BREAK


def prefix_ends_in(rendered: str, completion: str) -> Int[np.ndarray, "characters+1"]:
    """Returns, for each length of a prefix of `completion`, where it ends in a text that ends with `completion`.

    A template may have changed its white space or dropped its beginning, so the two are matched from their ends.
    """
    places = np.zeros(len(completion) + 1, int)
    completion_end = len(completion)
    rendered_end = len(rendered)
    while completion_end:
        rendered_char = rendered[rendered_end - 1] if rendered_end else ""
        if completion[completion_end - 1] == rendered_char:
            places[completion_end] = rendered_end
            completion_end -= 1
            rendered_end -= 1
        elif rendered_char == BREAK or (rendered_char.isspace() and not completion[completion_end - 1].isspace()):
            rendered_end -= 1
        elif completion[completion_end - 1].isspace():
            places[completion_end] = rendered_end
            completion_end -= 1
        else:
            break
    places[: completion_end + 1] = rendered_end
    return places


def last_whole_tokens(token_ends: Int[np.ndarray, "tokens"], places: np.ndarray) -> Int[np.ndarray, "places"]:
    """Returns the last token that has ended by each place, so that no score has seen any later text."""
    return np.maximum(np.searchsorted(np.maximum.accumulate(token_ends), places, side="right") - 1, 0)

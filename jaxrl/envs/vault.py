"""Provides the `vault` environment, a text game: follow a trail of notes to the code of a vault.

The code is nowhere but in an observation.
"""

import functools
import itertools
import random
import re
from collections.abc import Callable

import pydantic

from jaxrl.data.replies.readers import after_thought
from jaxrl.data.rows import Messages, as_messages, text_of
from jaxrl.settings import BaseConfig

_PLACES = ("desk", "shelf", "rug", "clock", "vase", "chair", "lamp", "mirror")
_COMMANDS = 'Reply with one command: "look PLACE" or "open CODE".'
_COMMAND = re.compile(rf"\blook\b[^.\n]*?\b({'|'.join(_PLACES)})\b|\bopen\b[^.\n\d]*(\d+)")


class VaultOptions(BaseConfig):
    notes: int = pydantic.Field(default=2, ge=1, le=len(_PLACES))
    """The length of the trail. The last note has the code."""
    digits: int = pydantic.Field(default=4, ge=1, le=12)
    """The length of the code."""

    def maker(self) -> Callable[[], "Vault"]:
        return functools.partial(Vault, self)


class Vault:
    def __init__(self, options: VaultOptions):
        self._options = options
        self._is_open = False
        self.metrics = {"malformed": 0}

    def reset(self, prompt: str | Messages, seed: int) -> str:
        # As text, a seed is the same whether it comes from JSON or from CSV.
        rng = random.Random(str(seed))
        digits = self._options.digits
        trail = rng.sample(_PLACES, self._options.notes)
        self._code = str(rng.randrange(10 ** (digits - 1), 10**digits))
        self._notes = {here: f"Look at the {there}." for here, there in itertools.pairwise(trail)}
        self._notes[trail[-1]] = f"The code is {self._code}."
        scene = text_of(as_messages(prompt)[-1])
        return f"{scene}\nYou have one try at the vault's code. {_COMMANDS} Start by looking at the {trail[0]}.".strip()

    def step(self, action: str) -> tuple[str, bool]:
        command = _COMMAND.search((after_thought(action) or "").lower())
        if not command:
            self.metrics["malformed"] += 1
            return _COMMANDS, False
        place, code = command.groups()
        if place:
            return f"A note says: {self._notes[place]}" if place in self._notes else "There is nothing there.", False
        self._is_open = code == self._code
        return "", True

    def score(self) -> float:
        return float(self._is_open)

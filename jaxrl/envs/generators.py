"""Gives each episode its own state of the global random generators, which many environments draw from."""

import asyncio
import random
from collections.abc import Callable
from typing import Any

import numpy as np

GENERATORS_LOCK = asyncio.Lock()
"""Held during `GlobalGenerators.call`, since all threads share those generators."""


class GlobalGenerators:
    """One episode's state of `random` and `numpy.random`. Its draws follow from its seed alone."""

    def __init__(self, seed: Any):
        # As text, a seed is the same whether it comes from JSON or from CSV.
        generator = random.Random(str(seed))
        numpy_state = np.random.RandomState(generator.getrandbits(32)).get_state()
        self._states = generator.getstate(), numpy_state

    def call(self, function: Callable[[], Any]) -> Any:
        """Calls `function` with this state in place, and then puts the previous one back."""
        outer = _swap(self._states)
        try:
            return function()
        finally:
            self._states = _swap(outer)


def _swap(states: tuple[Any, Any]) -> tuple[Any, Any]:
    previous = random.getstate(), np.random.get_state()
    random.setstate(states[0])
    np.random.set_state(states[1])
    return previous

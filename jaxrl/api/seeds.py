"""Chooses the seeds of `Trainer.sample`. Each step starts from 0 again, so a checkpoint has no need of them."""

import collections
import dataclasses
import sys
from collections.abc import Hashable

import numpy as np

from jaxrl.workers.state import TrainState


class Seeds:
    """Counts a step's calls for each set of prompts, so that a look at other prompts leaves the run as it is."""

    def __init__(self) -> None:
        self._calls = collections.Counter[Hashable]()
        self._step = 0
        self._stop = _last_stop()

    def take(self, step: int, prompts: Hashable) -> int:
        """Returns the next seed for these prompts at this step."""
        stop = _last_stop()
        if step != self._step or stop not in (None, self._stop):
            self.restart()
        self._step = step
        self._stop = stop
        self._calls[prompts] += 1
        return self._calls[prompts] - 1

    def restart(self) -> None:
        """Counts from 0 again: a cell that was stopped, and is run again, has to draw what it drew before."""
        self._calls.clear()


def _last_stop() -> BaseException | None:
    """Returns the last Ctrl-C, which may have come in the user's own code. Notebooks and Python leave it in `sys`."""
    error = getattr(sys, "last_value", None)
    return error if isinstance(error, KeyboardInterrupt) else None


def with_seed(state: TrainState, seed: int) -> TrainState:
    """Returns a state to sample from.

    Seed 0 draws what the built-in step does; others are like another `run.seed`.
    """
    if seed == 0:
        return state
    (mixed,) = np.random.SeedSequence([state.progress.seed, seed % 2**64]).generate_state(1)
    return state.replace(progress=dataclasses.replace(state.progress, seed=int(mixed)))

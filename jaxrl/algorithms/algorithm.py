"""Defines what the training loop asks of an algorithm."""

import abc
import dataclasses

from jaxrl.job.job import Job
from jaxrl.reporting.stopwatch import Stopwatch
from jaxrl.workers.model_set import ModelSet
from jaxrl.workers.state import TrainState
from jaxrl.workers.update import TrainBatch


@dataclasses.dataclass(frozen=True)
class Algorithm(abc.ABC):
    """The source of each step's minibatches. The loop then trains on them in the same way for every algorithm."""

    job: Job
    models: ModelSet

    @abc.abstractmethod
    def prepare(self, state: TrainState, stopwatch: Stopwatch) -> TrainBatch:
        """Returns the minibatches of the next step. It changes no state, so it can be stopped or done again."""

    def close(self) -> None:  # noqa: B027
        """Lets go of what it keeps open between steps. It can still be used afterwards."""

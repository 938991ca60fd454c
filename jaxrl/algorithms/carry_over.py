"""Samples the prompts of later steps beside a step's own, and carries over what has come of them.

Each step trains on the same prompts as it would without carry-over, once their groups are whole. So no prompt is
dropped, or put off, for being long, and no token is older than the number of steps that are admitted early.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from jaxrl.algorithms.replay import replay, snapshot
from jaxrl.data.batch import RolloutBatch
from jaxrl.data.carried import Carried
from jaxrl.data.prompts import PromptBatch
from jaxrl.errors import JaxrlError
from jaxrl.job.job import Job
from jaxrl.rollout.engine import MakeEngine
from jaxrl.rollout.episodes import OpenRollout


class _Admitted(NamedTuple):
    prompts: PromptBatch[list[int]]
    end: int
    """The position in the data after its prompts."""
    rollout: OpenRollout


class CarryOver:
    """Keeps the admitted rollouts open from step to step, since an environment cannot be saved.

    The run's state holds only their tokens. Given any state but the last that it handed out, as after a resume, it
    opens them anew from those.
    """

    def __init__(self) -> None:
        self._queue: list[_Admitted] = []
        self._handed_out: Carried | None = None
        weakref.finalize(self, _abandon, self._queue)

    def generate(
        self,
        job: Job,
        carried: Carried,
        position: int,
        steps_ahead: int,
        key_for: Callable[[int], PRNGKeyArray],
        make_engine: MakeEngine,
    ) -> RolloutBatch:
        """Returns the whole groups of the prompts at `position`, with what is `carried` after them.

        Args:
            steps_ahead: How many more steps' prompts may be sampled meanwhile.
            key_for: Gives the key of the rollout that is so many steps ahead.
        """
        is_current = carried is self._handed_out
        self._handed_out = None
        if not is_current:
            self._reopen(job, carried, position)
        if not (self._queue and all(request.is_done for request in self._queue[0].rollout.requests)):
            while len(self._queue) <= steps_ahead:
                self._admit(job, position, key_for(len(self._queue)))
            requests = [request for admitted in self._queue for request in admitted.rollout.requests]
            engine = make_engine([request.prompt_ids for request in requests])
            engine.run(requests, until=self._queue[0].rollout.requests)

        prompts, end, rollout = self._queue.pop(0)
        with rollout:
            batch = job.with_texts(rollout.finish())
        self._handed_out = tuple(snapshot(admitted.rollout.requests) for admitted in self._queue)
        return dataclasses.replace(
            batch, data_position=end, dropped=prompts.dropped, skipped=prompts.skipped, carried=self._handed_out
        )

    def close(self) -> None:
        self._handed_out = None
        _abandon(self._queue)

    def _admit(self, job: Job, first_position: int, key: PRNGKeyArray) -> OpenRollout:
        position = self._queue[-1].end if self._queue else first_position
        prompts, end = job.stream.take(position, job.config.rollout.prompts)
        rollout = OpenRollout(job.environments, job.config.sampled, prompts.rows, prompts.ids, key)
        self._queue.append(_Admitted(prompts, end, rollout))
        return rollout

    def _reopen(self, job: Job, carried: Carried, position: int) -> None:
        self.close()
        for stored in carried:
            rollout = self._admit(job, position, jax.random.wrap_key_data(jnp.asarray(stored.key)))
            replay(rollout.requests, stored)


def _abandon(queue: list[_Admitted]) -> None:
    while queue:
        # Nothing is learned from these episodes, so what went wrong in them no longer matters.
        with contextlib.suppress(JaxrlError):
            queue.pop().rollout.close()

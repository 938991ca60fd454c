"""Plays a task of verifiers against an episode's URL, and reads the reward from its trace."""

import asyncio
import atexit
import contextlib
import copy
import json
import statistics
from typing import Any

from verifiers.v1.clients import ModelContext
from verifiers.v1.configs.client import EvalClientConfig
from verifiers.v1.env import RunSlot
from verifiers.v1.utils.loaders import load_environment

from jaxrl.credentials import redact, secrets_in
from jaxrl.data.readers.verifiers import TASK_COLUMN, VERIFIERS, as_config_error
from jaxrl.data.rows import Row
from jaxrl.envs.config import EnvironmentConfig
from jaxrl.errors import DataError
from jaxrl.serving.agents.function import AgentFunction
from jaxrl.serving.agents.verifiers.settings import env_config

# The errors of verifiers for which a machine or a connection is to blame, rather than the task's code.
_OUTAGES = ("SandboxError", "InterceptionError", "TunnelError")
# A variable that nobody sets. Under verifiers' default name, the user's key for its vendor would be sent along.
_NO_KEY = "JAXRL_EPISODE_KEY"
_STOP_SECONDS = 10


class VerifiersAgent(AgentFunction):
    """The agent for rows from `verifiers:NAME`. It loads an environment for each taskset that the rows name."""

    def __init__(self, config: EnvironmentConfig, model: str):
        super().__init__(self._play, "verifiers", {}, model)
        self._config = config
        self._environments: dict[str, ServedEnvironment] = {}

    def check(self, row: Row) -> None:
        if not row.columns.get(TASK_COLUMN):
            raise DataError(f"{row.place} is no task of verifiers. Take the rows from a source {VERIFIERS}NAME.")
        if row.system_prompt or row.prompt != row.bare_prompt:
            raise DataError(
                f"{row.place} gets its messages from verifiers, so data.system_prompt and data.input_template cannot "
                "apply. Use the taskset's own options."
            )
        self._environment(json.loads(row.columns[TASK_COLUMN])["taskset"])

    def _environment(self, taskset: dict[str, Any]) -> "ServedEnvironment":
        key = json.dumps(taskset)
        if key not in self._environments:
            with as_config_error(f"The environment of {taskset['id']}", "environment.options"):
                config = env_config(taskset, self._config.options, self._config.max_turns)
                self._environments[key] = ServedEnvironment(load_environment(config))
        return self._environments[key]

    async def _play(self, base_url: str, model: str, verifiers_task: str) -> dict[str, float]:
        task = json.loads(verifiers_task)
        client = EvalClientConfig(base_url=base_url, api_key_var=_NO_KEY)
        episode = await self._environment(task["taskset"]).run(task["data"], ModelContext(model, client))
        if not episode.ok:
            errors = [*(error for trace in episode.traces for error in trace.errors), *episode.errors]
            message = redact(f"{errors[-1].type}: {errors[-1].message}", secrets_in([self._config.options, task]))
            is_outage = episode.is_timeout or errors[-1].type in _OUTAGES or (errors[-1].status_code or 0) >= 429
            raise ConnectionError(message) if is_outage else RuntimeError(message)
        traces = [trace for trace in episode.traces if trace.agent.config.client == client]
        if not any(trace.agent.trainable for trace in traces):
            raise RuntimeError("The environment ran no trainable role on the model in training")
        return _mean_scores(list(map(_scores, traces)))


class ServedEnvironment:
    """An environment whose shared tool servers start with its first episode, and last as long as the process."""

    def __init__(self, environment: Any):
        self._environment = environment
        self._starting: asyncio.Future[None] | None = None

    async def run(self, data: dict[str, Any], context: ModelContext) -> Any:
        self._starting = self._starting or asyncio.ensure_future(self._start())
        await asyncio.shield(self._starting)
        environment = copy.copy(self._environment)
        # A shared server keeps a client open for every URL that it has seen. Without one, a rollout starts its own.
        environment._interception = None
        task_class = environment.taskset.task_type()
        task = task_class(task_class.data_type().model_validate(data), environment.taskset.config.task)
        return await environment.run_slot(RunSlot(task), context)

    async def _start(self) -> None:
        stack = contextlib.AsyncExitStack()
        await stack.enter_async_context(self._environment.serving())
        atexit.register(_stop, stack, asyncio.get_running_loop())


def _stop(stack: contextlib.AsyncExitStack, loop: asyncio.AbstractEventLoop) -> None:
    # Threads cannot be started by now, which some clean-ups need. verifiers then ends its runtimes by itself.
    with contextlib.suppress(RuntimeError, TimeoutError):
        asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result(_STOP_SECONDS)


def _scores(trace: Any) -> dict[str, float]:
    """Returns a trace's metrics, each of its rewards before weighting, and their weighted sum as `reward`."""
    metrics = {name: value for name, value in trace.metrics.items() if value is not None}
    rewards = {name: reward.score for name, reward in trace.rewards.items() if reward is not None}
    return metrics | rewards | {"reward": trace.reward}


def _mean_scores(scores: list[dict[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for of_trace in scores for name in of_trace)
    return {name: statistics.fmean(of_trace[name] for of_trace in scores if name in of_trace) for name in names}

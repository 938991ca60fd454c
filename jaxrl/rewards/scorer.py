"""Calls reward functions as TRL does, and adds up what they return."""

import asyncio
import collections
import copy
import dataclasses
import inspect
import reprlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxrl.data.rows import Row
from jaxrl.errors import DataError, RewardError, suggest
from jaxrl.rewards.config import RewardConfig
from jaxrl.rewards.rules import ExactMatch
from jaxrl.user_code import accepted, describe_exception, import_function

ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
# Losses are float32, and a critic's squares the scores.
_LARGEST = 1e15


@dataclasses.dataclass(frozen=True)
class TrainerState:
    """The part of transformers' `TrainerState` that rewards read."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0


@dataclasses.dataclass(frozen=True)
class Scores:
    """NaN stands for "not scored"."""

    total: Float[np.ndarray, "episodes"]
    parts: dict[str, Float[np.ndarray, "episodes"]]
    """Each reward's own values, before its weight."""
    metrics: dict[str, float]
    """The means of what rewards gave `log_metric`."""
    extras: dict[str, list[Any]]
    """What rewards gave `log_extra`."""
    dense: Float[np.ndarray, "episodes actions+1"] | None = None
    """The weighted sum for the bare prompt and after each token. A reward that gives one score adds to the last."""


@dataclasses.dataclass(frozen=True)
class _Reward:
    config: RewardConfig
    title: str
    function: Callable[..., Any]


class Scorer:
    def __init__(
        self,
        configs: Sequence[RewardConfig],
        answer_column: str,
        dense_limit: int | None = None,
        modules: dict[str, ModuleType] | None = None,
    ):
        """With `dense_limit`, the most tokens in a completion, a reward may score every token."""
        self._dense_limit = dense_limit
        built_in = {"exact_match": ExactMatch(answer_column)}
        modules = {} if modules is None else modules
        self._rewards = []
        for index, config in enumerate(configs):
            key = f"rewards.{index}.name"
            if ":" not in config.name and config.name not in built_in:
                raise RewardError(
                    f"{key} is {config.name!r}, which is no built-in reward. {suggest(config.name, built_in)} "
                    "Name your own as file.py:function."
                )
            function = built_in.get(config.name) or import_function(config.name, key, modules, RewardError)
            self._rewards.append(_Reward(config, f"rewards.{index} ({config.name})", function))
        # One loop for the whole run, since an async client is tied to the loop that first used it.
        self._event_loop = asyncio.Runner()

    def check(self, rows: Sequence[Row], *, needs_scores: bool = True) -> None:
        """Refuses rows that the rewards could not be called with."""
        columns = list(rows[0].columns)
        if taken := [name for name in columns if name in ARGUMENTS]:
            raise DataError(f"{rows[0].place} has a column {taken[0]!r}, the name of a reward's argument. Rename it.")
        for reward in self._rewards:
            if isinstance(reward.function, ExactMatch) and needs_scores:
                reward.function.check(rows, only_reward=len(self._rewards) == 1)
            try:
                inspect.signature(reward.function).bind(
                    **accepted(reward.function, dict.fromkeys([*ARGUMENTS, *columns]))
                )
            except TypeError as error:
                raise RewardError(
                    f"{reward.title} cannot be called on {rows[0].place}: {error}. "
                    f"A reward is given {', '.join([*ARGUMENTS, *columns])}, by name."
                ) from None

    def __call__(
        self, rows: Sequence[Row], texts: Sequence[str], ids: Sequence[list[int]], state: TrainerState
    ) -> Scores:
        """Scores completions; `rows` has an entry for each."""
        metrics, extras = collections.defaultdict(list), collections.defaultdict(list)
        batch = {
            **{name: [row.columns[name] for row in rows] for name in rows[0].columns},
            "prompts": [row.prompt for row in rows],
            "completions": [
                text if isinstance(row.prompt, str) else [{"role": "assistant", "content": text}]
                for row, text in zip(rows, texts, strict=True)
            ],
        }
        parts, dense = {}, np.zeros((len(rows), self._dense_limit + 1)) if self._dense_limit else None
        for reward in self._rewards:
            # A reward that edits its arguments must not change the data, or what the next reward sees.
            arguments = {name: [copy.deepcopy(value) for value in values] for name, values in batch.items()} | {
                "completion_ids": [list(row) for row in ids],
                "trainer_state": state,
                "log_metric": lambda name, value: metrics[str(name)].append(float(value)),
                "log_extra": lambda column, values: extras[str(column)].extend(values),
            }
            result = self._call(reward, arguments)
            if dense is not None and isinstance(result, list | tuple | np.ndarray) and len(result) == len(rows):
                result = [_last_score(*entry, reward) for entry in zip(result, ids, rows, dense, strict=True)]
            parts[reward.config.label] = _as_scores(result, reward, rows)
        weighted = np.stack([reward.config.weight * parts[reward.config.label] for reward in self._rewards])
        total = np.where(np.isnan(weighted).all(0), np.nan, np.nansum(weighted, 0))
        if dense is not None:
            dense[np.arange(len(rows)), list(map(len, ids))] = np.nan_to_num(total)
        means = {name: float(np.mean(values)) for name, values in metrics.items()}
        return Scores(total, parts, means, dict(extras), dense)

    def _call(self, reward: _Reward, arguments: dict[str, Any]) -> Any:
        try:
            result = reward.function(**accepted(reward.function, arguments))
            return self._event_loop.run(result) if inspect.iscoroutine(result) else result
        except (Exception, SystemExit) as error:
            raise RewardError(f"{reward.title} raised {describe_exception(error)}") from error


def mean_score(scores: np.ndarray) -> float:
    """Returns the mean of those that are scored; NaN if none is."""
    scored = scores[~np.isnan(scores)]
    return float(scored.mean()) if len(scored) else np.nan


def _last_score(given: Any, ids: list[int], row: Row, dense: np.ndarray, reward: _Reward) -> Any:
    """Adds a completion's list of scores into `dense`, and returns its last. A single score is passed on."""
    if not (isinstance(given, list | tuple) or getattr(given, "ndim", 0) > 0):
        return given
    try:
        scores = np.array(given, float)
    except (TypeError, ValueError):
        scores = np.empty(0)
    if scores.shape != (len(ids) + 1,) or not (np.abs(scores) <= _LARGEST).all():
        raise RewardError(
            f"{reward.title} returned {reprlib.repr(given)} for {row.place}. A dense reward is {len(ids) + 1} finite "
            f"numbers here: one for the bare prompt, and one after each of the {len(ids)} completion_ids."
        )
    dense[: len(scores)] += reward.config.weight * scores
    return scores[-1]


def _as_scores(result: Any, reward: _Reward, rows: Sequence[Row]) -> np.ndarray:
    wrong = f"{reward.title} returned {reprlib.repr(result)}; it should return a list with a number or None for each"
    try:
        scores = np.array([np.nan if score is None else score.__float__() for score in result])
    except (TypeError, AttributeError, OverflowError):
        raise RewardError(f"{wrong} completion.") from None
    if len(scores) != len(rows) or isinstance(result, dict | set):
        raise RewardError(f"{wrong} of the {len(rows)} completions, and this has {len(scores)} entries.")
    if (too_large := np.flatnonzero(np.abs(scores) > _LARGEST)).size:
        raise RewardError(
            f"{reward.title} returned {scores[too_large[0]]} for {rows[too_large[0]].place}. "
            "A score must be finite and within 1e15 of zero; None means not scored."
        )
    return scores

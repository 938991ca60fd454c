"""Scores a batch of completions with the run's rewards, and adds up their weighted scores."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.rows import Row
from jaxrl.data.scores import Scores, mean_score
from jaxrl.envs.adapters.pool import is_from_this_host
from jaxrl.envs.agent_loop import EpisodeResult
from jaxrl.errors import DataError, suggest
from jaxrl.rewards.background import in_background
from jaxrl.rewards.code.reward import CodeReward
from jaxrl.rewards.config import RewardConfig, ScoringConfig, check_rewards
from jaxrl.rewards.functions import FunctionReward
from jaxrl.rewards.judge import RemoteJudge
from jaxrl.rewards.maths.reward import MathReward
from jaxrl.rewards.reasoning_gym.reward import ReasoningGymReward
from jaxrl.rewards.remote import RemoteReward
from jaxrl.rewards.reward import EnvironmentScore, Reward, RewardBatch, RewardInput, TrainerState
from jaxrl.rewards.rules import ExactMatch, Format, Regex, Rule, is_blank
from jaxrl.rewards.scores import read_result
from jaxrl.rewards.think_tags import ThinkTagRestorer
from jaxrl.sharding import multihost

_BUILT_IN = {
    "exact_match": ExactMatch,
    "regex": Regex,
    "format": Format,
    "math": MathReward,
    "code": CodeReward,
    "reasoning_gym": ReasoningGymReward,
    "judge": RemoteJudge,
}


class _RewardResult(NamedTuple):
    """One reward's scores for the episodes that it was asked about."""

    label: str
    indices: list[int]
    """The positions of those episodes in the batch."""
    scores: np.ndarray
    token_scores: np.ndarray
    """Their scores after each token."""


class RewardManager:
    """Runs every reward of a run, at the same time where it can, and combines the results into `Scores`.

    A row's recipe (`scoring.recipes`) names the rewards that score it, with their weights; by default all do.
    """

    def __init__(
        self,
        configs: Sequence[RewardConfig],
        answer_column: str,
        dense_limit: int | None = None,
        modules: dict[str, ModuleType] | None = None,
        *,
        scoring: ScoringConfig | None = None,
        encoder: PromptEncoder | None = None,
        models: Iterable[Reward] = (),
        has_factory: bool = False,
    ):
        """Builds a reward for each config.

        With `dense_limit`, the most tokens in a completion, a reward may score every token. `encoder` is the policy's.
        `models` are the rewards with a `path`, which a higher layer knows how to run. With `has_factory`, functions
        are given `environments`.
        """
        scoring = scoring or ScoringConfig()
        check_rewards(configs, scoring)
        self._scoring = scoring
        self._answer_column = answer_column
        self._restore_think_tags = ThinkTagRestorer(encoder)
        self._dense_width = dense_limit + 1 if dense_limit else 0
        modules = {} if modules is None else modules
        model_rewards = {model.key: model for model in models}

        def make(config: RewardConfig, key: str) -> Reward:
            if config.path:
                return model_rewards[key]
            if config.name == "environment":
                return EnvironmentScore(config, key)
            if config.name == "remote":
                assert encoder is not None
                return RemoteReward(config, key, answer_column, encoder)
            if config.name in _BUILT_IN:
                return _BUILT_IN[config.name](config, key, answer_column)
            return FunctionReward(config, key, modules, encoder, gets_environments=has_factory)

        self._rewards = {config.label: make(config, f"rewards.{index}") for index, config in enumerate(configs)}

    def check(self, rows: Iterable[Row], *, needs_scores: bool = True) -> None:
        """Refuses rows that the rewards could not be called with. It reads each once, and keeps none.

        With `needs_scores`, every row needs a reward that can score it, and every reward in use needs such a row.
        """
        usable = set[str]()
        first_places = dict[str, str]()
        for row in rows:
            recipe = self.recipe(row)
            usable_on_row = {label for label in recipe if self._rewards[label].check(row)}
            if needs_scores and not usable_on_row:
                raise self._missing_column_error(next(iter(recipe)), row.place)
            usable |= usable_on_row
            first_places = dict.fromkeys(recipe, row.place) | first_places
        for label, place in first_places.items():
            if needs_scores and label not in usable:
                raise self._missing_column_error(label, place)

    def load(self, reserved: int) -> None:
        """Reads the reward models' weights. `reserved` is the memory in use on each device, with those weights."""
        for reward in self._rewards.values():
            reward.load(reserved)

    def __call__(
        self,
        rows: Sequence[Row],
        texts: Sequence[str],
        ids: Sequence[list[int]],
        state: TrainerState,
        episode_results: Iterable[EpisodeResult] | None = None,
    ) -> Scores:
        """Scores completions; `rows` has an entry for each."""
        with self.started(rows, texts, ids, state, episode_results) as finish:
            return finish()

    @contextlib.contextmanager
    def started(
        self,
        rows: Sequence[Row],
        texts: Sequence[str],
        ids: Sequence[list[int]],
        state: TrainerState,
        episode_results: Iterable[EpisodeResult] | None = None,
    ) -> Iterator[Callable[[], Scores]]:
        """Starts the async rewards, and yields a function that runs the others, waits for all and returns the scores.

        Those others stay on the caller's thread: a user's function may need signals, and devices need their programs
        in one order.
        """
        results = None if episode_results is None else list(episode_results)
        responses = self._restore_think_tags(rows, texts, ids, results)
        results_per_row: Sequence[EpisodeResult | None] = results or [None] * len(rows)
        row_labels = map(self._row_label, rows)
        episodes = list(map(RewardInput, rows, row_labels, texts, ids, responses, results_per_row))
        recipes = [self.recipe(row) for row in rows]
        assigned = self._assign_episodes(episodes, recipes)
        metrics = collections.defaultdict[str, list](list)
        extras = collections.defaultdict[str, list](list)
        waits = dict[str, Callable[[], Any]]()

        def log_metric(name: str, value: float) -> None:
            metrics[str(name)].append(float(value))

        def log_extra(column: str, values: Sequence[Any]) -> None:
            extras[str(column)].extend(values)

        def collect(labels: Iterable[str]) -> list[_RewardResult]:
            # The async rewards come last, so that they go on working while the others run.
            ordered = sorted(labels, key=lambda label: self._rewards[label].is_async)
            return [self._wait_for_result(label, assigned[label], waits[label], episodes) for label in ordered]

        def finish() -> Scores:
            model_labels = [label for label in assigned if self._rewards[label].config.path]
            host_labels = [label for label in assigned if label not in model_labels]
            results = collect(model_labels)
            per_host = multihost.gather(lambda: (collect(host_labels), metrics, extras))
            host_results, host_metrics, host_extras = zip(*per_host, strict=True)
            # Between hosts, JSON turns each result into a plain list.
            results += [_RewardResult(*fields) for fields in itertools.chain(*host_results)]
            sums = self._add_up(results, episodes, recipes)
            means = {name: float(np.mean(values)) for name, values in _merge_logs(host_metrics).items()}
            return Scores(**sums, metrics=means, extras=_merge_logs(host_extras))

        with contextlib.ExitStack() as stack:
            for label, indices in assigned.items():
                reward = self._rewards[label]
                inputs = [episodes[index] for index in indices]
                if not isinstance(reward, FunctionReward | Rule):
                    inputs = [episode.with_history() for episode in inputs]
                batch = RewardBatch(inputs, state, log_metric, log_extra)
                waits[label] = stack.enter_context(_start_reward(reward, batch))
            yield finish

    def score_references(self, rows: Sequence[Row]) -> dict[str, float]:
        """Returns each rule's mean score for the rows' own reference answers, put into the form that it asks for.

        A rule that no row has an answer for is left out. No model is loaded, no test run and no server asked.
        """
        means = {}
        for label, rule in self._rewards.items():
            if not isinstance(rule, Rule):
                continue
            ideal_responses = ((row, rule.ideal_response(row)) for row in rows if label in self.recipe(row))
            episodes = [
                RewardInput(row, label="", text=text, ids=(), response=text)
                for row, text in ideal_responses
                if text is not None
            ]
            if episodes:
                batch = RewardBatch(episodes, TrainerState(), log_metric=lambda *_: None, log_extra=lambda *_: None)
                with _start_reward(rule, batch) as wait:
                    means[label] = mean_score(np.array(wait(), float))
        return means

    def _assign_episodes(
        self, episodes: Sequence[RewardInput], recipes: Sequence[Mapping[str, float]]
    ) -> dict[str, list[int]]:
        """Returns the indices of the episodes that each reward scores on this host. A reward with none is left out."""
        host_indices = _host_share(episodes)
        assigned = {}
        for label, reward in self._rewards.items():
            # A model on the mesh needs every host for every completion.
            candidates = range(len(episodes)) if reward.config.path else host_indices
            indices = [index for index in candidates if label in recipes[index]]
            if indices:
                assigned[label] = indices
        return assigned

    def _wait_for_result(
        self, label: str, indices: list[int], wait: Callable[[], Any], episodes: Sequence[RewardInput]
    ) -> _RewardResult:
        inputs = [episodes[index] for index in indices]
        reward = self._rewards[label]
        returned = reward.watchdog(wait) if isinstance(reward, FunctionReward) else wait()
        scores, token_scores = read_result(returned, inputs, reward.title, self._dense_width)
        return _RewardResult(label, indices, scores, token_scores)

    def _add_up(
        self, results: Iterable[_RewardResult], episodes: Sequence[RewardInput], recipes: Sequence[Mapping[str, float]]
    ) -> dict[str, Any]:
        """Returns the array fields of `Scores`. A total is `(weighted sum - bias) * scale`; NaN if nothing scored."""
        labels = list(self._rewards)
        parts = {label: np.full(len(episodes), np.nan) for label in labels}
        in_recipe = {label: np.array([label in recipe for recipe in recipes]) for label in labels}
        total = np.zeros(len(episodes))
        dense = np.zeros((len(episodes), self._dense_width))
        for label, indices, scores, token_scores in sorted(results, key=lambda result: labels.index(result.label)):
            recipe_weights = np.array([recipes[index][label] for index in indices])
            weights = self._rewards[label].config.weight * recipe_weights
            parts[label][indices] = scores
            total[indices] += weights * np.nan_to_num(scores)
            dense[indices] += weights[:, None] * token_scores
        bias = self._scoring.bias
        scale = self._scoring.scale
        is_unscored = np.isnan(list(parts.values())).all(0)
        total = np.where(is_unscored, np.nan, (total - bias) * scale)
        sums = {"total": total, "parts": parts, "in_recipe": in_recipe}
        if self._dense_width:
            dense = dense * scale
            # Like a reward with one score, the bias falls on the last token.
            lengths = [len(episode.ids) for episode in episodes]
            dense[np.arange(len(episodes)), lengths] = np.nan_to_num(total)
            sums["dense"] = dense
        return sums

    def _row_label(self, row: Row) -> str:
        """Returns the label that picks the row's recipe."""
        column = self._scoring.label_column
        if column is None:
            return row.source
        label = row.columns.get(column)
        if is_blank(label):
            raise DataError(f"{row.place} has nothing in the column {column!r}, which scoring.label_column names.")
        return str(label).strip()

    def recipe(self, row: Row) -> Mapping[str, float]:
        """Returns the weight of each reward that scores this row."""
        label = self._row_label(row)
        recipes = self._scoring.recipes
        if recipes and label not in recipes:
            origin = self._scoring.label_column or "data_source, or else the source's name"
            raise DataError(
                f"{row.place} has the label {label!r} ({origin}), which is not in scoring.recipes. "
                f"{suggest(label, recipes)}"
            )
        return recipes[label] if recipes else dict.fromkeys(self._rewards, 1.0)

    def _missing_column_error(self, label: str, place: str) -> DataError:
        reward = self._rewards[label]
        if reward.config.prompt:
            return DataError(f"{place} has nothing in a column that {reward.key}.prompt names.")
        return DataError(
            f"{place} has nothing in the column {self._answer_column!r}, which {reward.title} compares with. "
            "data.answer_column sets the name."
        )


def _host_share(episodes: Sequence[RewardInput]) -> list[int]:
    """Returns the indices that this host scores: whole groups, since a reward may compare a prompt's completions."""
    lease_ids = [episode.episode_result.lease_id if episode.episode_result else None for episode in episodes]
    if all(lease_ids):  # Rewards may read the environments, which stay where they were played.
        return [index for index, lease_id in enumerate(lease_ids) if lease_id and is_from_this_host(lease_id)]
    runs_of_one_row = itertools.groupby(range(len(episodes)), lambda index: id(episodes[index].row))
    groups = [list(indices) for _, indices in runs_of_one_row]
    return [index for group in multihost.share(len(groups)) for index in groups[group]]


def _merge_logs(logs: Sequence[Mapping[str, list]]) -> dict[str, list]:
    """Joins the values that the hosts logged under each name."""
    names = sorted(set().union(*logs))
    return {name: [value for log in logs for value in log.get(name, ())] for name in names}


def _start_reward(reward: Reward, batch: RewardBatch) -> contextlib.AbstractContextManager[Callable[[], Any]]:
    """Returns a context that yields a function for the reward's result. Only an async reward starts on entry."""
    if reward.is_async:
        return in_background(
            functools.partial(reward.score_async, batch), is_user_code=isinstance(reward, FunctionReward)
        )
    return contextlib.nullcontext(functools.partial(reward.score, batch))

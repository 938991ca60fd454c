"""Gives each completion to the rewards of its row's recipe, all at once, and adds up what they return."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.rows import Row
from jaxrl.data.scores import Scores, mean_score
from jaxrl.envs.agent_loop import EpisodeResult
from jaxrl.errors import DataError, suggest
from jaxrl.rewards.background import in_background
from jaxrl.rewards.code.reward import CodeReward
from jaxrl.rewards.config import RewardConfig, ScoringConfig, check_rewards
from jaxrl.rewards.functions import FunctionReward
from jaxrl.rewards.judge import RemoteJudge
from jaxrl.rewards.maths.reward import MathReward
from jaxrl.rewards.remote import RemoteReward
from jaxrl.rewards.reward import EnvironmentScore, Reward, RewardBatch, RewardInput, TrainerState
from jaxrl.rewards.rules import ExactMatch, Format, Regex, Rule, is_blank
from jaxrl.rewards.scores import read_result
from jaxrl.rewards.think_tags import ThinkTagRestorer
from jaxrl.sharding import multihost

# A reward's label, the episodes that it was asked about, their scores, and those after each token.
_Result = tuple[str, list[int], np.ndarray, np.ndarray]
_BUILT_IN = {
    "exact_match": ExactMatch,
    "regex": Regex,
    "format": Format,
    "math": MathReward,
    "code": CodeReward,
    "judge": RemoteJudge,
}


class RewardManager:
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
    ):
        """With `dense_limit`, the most tokens in a completion, a reward may score every token.

        `encoder` is the policy's. `models` are the rewards with a `path`, which a higher layer knows how to run.
        """
        scoring = scoring or ScoringConfig()
        check_rewards(configs, scoring)
        self._scoring = scoring
        self._column = answer_column
        self._responses = ThinkTagRestorer(encoder)
        self._dense_width = dense_limit + 1 if dense_limit else 0
        modules = {} if modules is None else modules
        given = {model.key: model for model in models}

        def make(config: RewardConfig, key: str) -> Reward:
            if config.path:
                return given[key]
            if config.name == "environment":
                return EnvironmentScore(config, key)
            if config.name == "remote":
                assert encoder is not None
                return RemoteReward(config, key, answer_column, encoder)
            if config.name in _BUILT_IN:
                return _BUILT_IN[config.name](config, key, answer_column)
            return FunctionReward(config, key, modules)

        self._rewards = {config.label: make(config, f"rewards.{index}") for index, config in enumerate(configs)}

    def check(self, rows: Iterable[Row], *, needs_scores: bool = True) -> None:
        """Refuses rows that the rewards could not be called with. It reads each once, and keeps none."""
        served = set[str]()
        unserved = dict[str, str]()
        for row in rows:
            recipe = self.recipe(row)
            able = {label for label in recipe if self._rewards[label].check(row)}
            if needs_scores and not able:
                raise self._lacking(next(iter(recipe)), row.place)
            served = served | able
            unserved = dict.fromkeys(recipe, row.place) | unserved
        for label in (label for label in unserved if needs_scores and label not in served):
            raise self._lacking(label, unserved[label])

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
        """Starts the rewards that work in the background. Gives a function that runs the others, and waits for all.

        Those others stay on the caller's thread: a user's function may need signals, and devices need their programs
        in one order.
        """
        responses = self._responses(rows, texts, ids)
        played = [None] * len(rows) if episode_results is None else episode_results
        episodes = list(map(RewardInput, rows, map(self._label, rows), texts, ids, responses, played))
        recipes = list(map(self.recipe, rows))
        metrics = collections.defaultdict(list)
        extras = collections.defaultdict(list)
        logs = (
            lambda name, value: metrics[str(name)].append(float(value)),
            lambda column, values: extras[str(column)].extend(values),
        )

        own = _own_share(rows)
        asked = dict[str, list[int]]()
        for label, reward in self._rewards.items():
            # A model on the mesh needs every host for every completion.
            places = [at for at in (range(len(rows)) if reward.config.path else own) if label in recipes[at]]
            asked |= {label: places} if places else {}

        def results(labels: Iterable[str]) -> list[_Result]:
            in_order = sorted(labels, key=lambda label: self._rewards[label].is_async)
            return [self._result(label, asked[label], waits[label], episodes) for label in in_order]

        def finish() -> Scores:
            on_mesh = results(label for label in asked if self._rewards[label].config.path)
            others = [label for label in asked if not self._rewards[label].config.path]
            given, all_metrics, all_extras = zip(
                *multihost.gather(lambda: (results(others), metrics, extras)), strict=True
            )
            sums = self._add_up([*on_mesh, *itertools.chain(*given)], episodes, recipes)
            means = {name: float(np.mean(values)) for name, values in _merged(all_metrics).items()}
            return Scores(**sums, metrics=means, extras=_merged(all_extras))

        with contextlib.ExitStack() as stack:
            waits = {}
            for label, places in asked.items():
                reward = self._rewards[label]
                its = [episodes[at] for at in places]
                its = its if isinstance(reward, FunctionReward | Rule) else list(map(RewardInput.with_history, its))
                waits[label] = stack.enter_context(_started(reward, RewardBatch(its, state, *logs)))
            yield finish

    def score_references(self, rows: Sequence[Row]) -> dict[str, float]:
        """Returns each rule's mean score for the rows' own reference answers, put into the form that it asks for.

        A rule that no row has an answer for is left out. No model is loaded, no program run and no server asked.
        """
        means = {}
        for label, rule in self._rewards.items():
            if isinstance(rule, Rule):
                ideal = ((row, rule.ideal_response(row)) for row in rows if label in self.recipe(row))
                if episodes := [RewardInput(row, "", text, (), text) for row, text in ideal if text is not None]:
                    with _started(
                        rule, RewardBatch(episodes, TrainerState(), lambda *_: None, lambda *_: None)
                    ) as wait:
                        means[label] = mean_score(np.array(wait(), float))
        return means

    def _result(
        self, label: str, places: list[int], wait: Callable[[], Any], episodes: Sequence[RewardInput]
    ) -> _Result:
        asked = [episodes[at] for at in places]
        reward = self._rewards[label]
        returned = reward.watchdog(wait) if isinstance(reward, FunctionReward) else wait()
        return label, places, *read_result(returned, asked, reward.title, self._dense_width)

    def _add_up(
        self, results: Iterable[_Result], episodes: Sequence[RewardInput], recipes: Sequence[Mapping[str, float]]
    ) -> dict[str, Any]:
        parts = {label: np.full(len(episodes), np.nan) for label in self._rewards}
        in_recipe = {label: np.array([label in recipe for recipe in recipes]) for label in self._rewards}
        total = np.zeros(len(episodes))
        dense = np.zeros((len(episodes), self._dense_width))
        for label, places, scores, per_token in sorted(results, key=lambda it: list(self._rewards).index(it[0])):
            weights = self._rewards[label].config.weight * np.array([recipes[at][label] for at in places])
            parts[label][places] = scores
            total[places] += weights * np.nan_to_num(scores)
            dense[places] += weights[:, None] * per_token
        bias = self._scoring.bias
        scale = self._scoring.scale
        total = np.where(np.isnan(list(parts.values())).all(0), np.nan, (total - bias) * scale)
        sums = {"total": total, "parts": parts, "in_recipe": in_recipe}
        if self._dense_width:
            # Like a reward with one score, the bias falls on the last token.
            sums["dense"] = dense = dense * scale
            dense[np.arange(len(episodes)), [len(episode.ids) for episode in episodes]] = np.nan_to_num(total)
        return sums

    def _label(self, row: Row) -> str:
        if (column := self._scoring.label_column) is None:
            return row.source
        if is_blank(label := row.columns.get(column)):
            raise DataError(f"{row.place} has nothing in the column {column!r}, which scoring.label_column names.")
        return str(label).strip()

    def recipe(self, row: Row) -> Mapping[str, float]:
        """Returns the weight of each reward that scores this row."""
        label = self._label(row)
        recipes = self._scoring.recipes
        if recipes and label not in recipes:
            origin = self._scoring.label_column or "data_source, or else the source's name"
            raise DataError(
                f"{row.place} has the label {label!r} ({origin}), which is not in scoring.recipes. "
                f"{suggest(label, recipes)}"
            )
        return recipes[label] if recipes else dict.fromkeys(self._rewards, 1.0)

    def _lacking(self, label: str, place: str) -> DataError:
        if (reward := self._rewards[label]).config.prompt:
            return DataError(f"{place} has nothing in a column that {reward.key}.prompt names.")
        return DataError(
            f"{place} has nothing in the column {self._column!r}, which {reward.title} compares with. "
            "data.answer_column sets the name."
        )


def _own_share(rows: Sequence[Row]) -> list[int]:
    """A host scores whole groups, since a reward may compare a prompt's completions."""
    groups = [list(places) for _, places in itertools.groupby(range(len(rows)), lambda at: id(rows[at]))]
    return [at for group in multihost.share(len(groups)) for at in groups[group]]


def _merged(logs: Sequence[Mapping[str, list]]) -> dict[str, list]:
    return {name: [value for log in logs for value in log.get(name, ())] for name in sorted(set().union(*logs))}


def _started(reward: Reward, batch: RewardBatch) -> contextlib.AbstractContextManager[Callable[[], Any]]:
    if reward.is_async:
        return in_background(functools.partial(reward.score_async, batch), is_users=isinstance(reward, FunctionReward))
    return contextlib.nullcontext(functools.partial(reward.score, batch))

"""Detects changes to the user's code and to the evaluation. A resumed run allows them, but always reports them."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from jaxrl.checkpoint.code_fingerprints import fingerprint_code
from jaxrl.errors import ConfigError
from jaxrl.job.job import EvaluationJob
from jaxrl.sharding import multihost
from jaxrl.user_code import import_function
from jaxrl.workers.fingerprints import fingerprint_objects, fingerprint_rows, fingerprint_values

_REWARD = "the reward "


@dataclasses.dataclass(frozen=True)
class CodeVersions:
    """Fingerprints of the user's code and of the evaluation, to compare with a checkpoint's."""

    code: dict[str, str]
    """A fingerprint of each piece of the user's code, by what a message calls it."""
    evaluation: str
    """A fingerprint of all that decides an evaluation's scores, other than the weights."""

    @classmethod
    def of(cls, job: EvaluationJob, tests: EvaluationJob | None = None) -> "CodeVersions":
        """Fingerprints a job. `tests` is the job that evaluates, if that is another.

        Hosts have to agree, so host 0 decides.
        """

        def fingerprint() -> dict[str, Any]:
            jobs = [job, tests] if tests else [job]
            return {"code": _code_of(job), "evaluation": fingerprint_values(list(map(_evaluation_of, jobs)))}

        return cls(**multihost.on_first(fingerprint))


def _code_of(job: EvaluationJob) -> dict[str, str]:
    algorithm = job.config.algorithm
    names = {"algorithm.loss": algorithm.loss, "algorithm.estimator": algorithm.estimator}
    return _scoring_code_of(job) | _fingerprints(names, job)


def _scoring_code_of(job: EvaluationJob) -> dict[str, str]:
    environment = job.config.environment
    names = {_REWARD + reward.label: reward.name for reward in job.config.rewards}
    names |= {f"the tool {name.rpartition(':')[2]}": name for name in environment.tools}
    names |= {f"the environment {name.rpartition(':')[2]}": name for name in environment.factories.values()}
    names |= {f"environment.{key}": getattr(environment, key) or "" for key in ("parse_action", "format_observation")}
    return _fingerprints(names | {"the environment": environment.name or environment.agent or ""}, job)


def _fingerprints(names: Mapping[str, str], job: EvaluationJob) -> dict[str, str]:
    """Fingerprints each piece of the user's code, by its title. Built-in names have no colon, and are skipped."""
    user_code = {title: name for title, name in names.items() if ":" in name}
    return {
        title: fingerprint_code(import_function(name, title, job.modules, ConfigError))
        for title, name in user_code.items()
    }


def _evaluation_of(job: EvaluationJob) -> list[Any]:
    sets = {
        name: [
            fingerprint_rows(prompts.rows),
            fingerprint_objects(prompts.rows),
            prompts.rows[0].system_prompt,
            len(prompts.left_out),
        ]
        for name, prompts in (job.eval_sets or job.loss_sets).items()
    }
    return [sets, job.config.evaluation.model_dump(), _scoring_code_of(job)]


def changed_code(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Returns the titles of the code that is in both, with different fingerprints."""
    return [title for title, fingerprint in now.items() if before.get(title, fingerprint) != fingerprint]


def kind_of_change(title: str) -> str:
    return "reward" if title.startswith(_REWARD) else "code"


def scores_differ(old: Mapping[str, float], new: Mapping[str, float]) -> bool:
    return any(not math.isclose(value, new.get(key, math.inf), abs_tol=1e-6) for key, value in old.items())

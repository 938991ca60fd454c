"""Configures a run's rewards, and how their scores are added up."""

import re
import urllib.parse
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import pydantic
from pydantic import PositiveInt

from jaxrl.errors import ConfigError, suggest
from jaxrl.settings import BaseConfig, NameOrCode

AnswerForm = Literal["box", "line", "hashes", "tags"]
_Text = Annotated[str, pydantic.Field(min_length=1)]


class EndpointConfig(BaseConfig):
    """How a server is reached. All of it may differ when a run is resumed."""

    url: _Text | None = None
    """Where requests are sent: the whole address or, for a served judge, the base of its API."""
    api_key_env: _Text | None = None
    """The environment variable that holds a bearer token."""
    timeout: Annotated[float, pydantic.Field(gt=0, le=86_400)] | None = None
    """Seconds for one request; by default 120."""
    attempts: PositiveInt = 10
    """How often a request is tried. The pauses double from a second to a minute, so ten take over four minutes."""
    concurrency: PositiveInt | None = None
    """The most requests at once; by default 8."""

    def check_endpoint(self, key: str) -> None:
        """Checks `url` and `api_key_env`. The errors quote no value, since it may be a secret in the wrong place."""
        if self.api_key_env and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.api_key_env):
            raise ConfigError(f"{key}.api_key_env should be the name of an environment variable, such as MY_API_KEY.")
        if self.url is None:
            return
        try:
            parts = urllib.parse.urlsplit(self.url)
            is_http = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_http = False
        if not is_http or not self.url.isprintable():
            raise ConfigError(f"{key}.url should be an HTTP address, such as http://localhost:8000/reward.")
        if "@" in parts.netloc or re.search(r"(key|token|secret|password|sig)=", parts.query, re.IGNORECASE):
            raise ConfigError(
                f"{key}.url holds a secret, which would be saved with the run. "
                f"Put it in an environment variable, and name that in {key}.api_key_env."
            )


_ENDPOINT = " ".join(EndpointConfig.model_fields)
# For each built-in reward, the keys that it needs and those that it may have.
_KEYS = {
    "environment": ("", ""),
    "exact_match": ("", "answer_form"),
    "regex": ("pattern", "timeout"),
    "format": ("", "answer_form"),
    "math": ("", "answer_form lenient timeout concurrency"),
    "code": ("", "allow_execution timeout memory_mib concurrency"),
    "reasoning_gym": ("", "answer_form partial_credit allow_execution timeout memory_mib concurrency"),
    "reward_model": ("path", "per_token chat_template_kwargs"),
    "judge": ("prompt path", "pattern max_new_tokens chat_template_kwargs"),
    "remote": ("url", f"dialect batch_size send_images {_ENDPOINT}"),
}
_FUNCTION = ("", "timeout")
_SERVED_JUDGE = ("prompt url model", f"pattern max_new_tokens options send_images {_ENDPOINT}")


class RewardConfig(EndpointConfig):
    """A list, in which an entry may be just its name. See docs/rewards.md for each kind.

    The default is `exact_match` or, with an environment or an agent, `environment`. A key that belongs to another
    kind is an error.

    `timeout` also limits a test of `code` (6 s), a comparison of `math` or a search of `regex` (5 s), and the wait for
    a function of your own (no limit). `concurrency` also limits the processes of `math` and `code` (one for each core,
    up to 16). `reasoning_gym` has the limits of `code`, for each answer.
    """

    name: NameOrCode
    """`exact_match`, `regex`, `format`, `math`, `code`, `reasoning_gym`, `reward_model`, `judge`, `remote`,
    `environment`, `file.py:function` or `package.module:function`."""
    weight: float = 1.0
    """Multiplies this reward's term in the sum."""
    alias: Annotated[str, pydantic.Field(pattern=r"^[\w-]+$")] | None = None
    """What metrics, recipes and other keys call it; by default its name, or its function's."""

    answer_form: AnswerForm | None = None
    """Where a response puts its answer, for `math`, `format`, `exact_match` and `reasoning_gym`. By default in a
    box, but the last two take the whole response."""
    partial_credit: bool = False
    """Has `reasoning_gym` pay what its scorers give an answer that is not right. See docs/adapters.md#reasoning-gym."""
    lenient: bool = False
    """Lets `math` fall back on the other forms, on "answer is", and on the last number."""
    pattern: _Text | None = None
    """What `regex` looks for, or what finds the verdict in a judge's reply."""
    allow_execution: bool = False
    """Where no sandbox works, lets `code` and `reasoning_gym` run without one. See docs/rewards.md#the-sandbox."""
    memory_mib: int = pydantic.Field(default=1024, gt=0, le=2**24)
    """The address space of such a program."""

    path: _Text | None = None
    """The reward model or the local judge."""
    per_token: bool = False
    """Has a reward model score after each token. It needs `shaping.dense_rewards`."""
    chat_template_kwargs: dict[str, pydantic.JsonValue] = pydantic.Field(default_factory=dict)
    """Variables for that model's own chat template."""
    prompt: _Text | None = None
    """What a judge is asked, with `{completion}`, `{prompt}`, `{answer}` and any `{column}` filled in."""
    max_new_tokens: int = pydantic.Field(default=256, ge=1, le=2**20)
    """The most tokens in a judge's reply."""
    model: _Text | None = None
    """The judge's name at `url`."""
    options: dict[str, pydantic.JsonValue] = pydantic.Field(default_factory=dict)
    """Further fields of the request to that judge; null removes one."""
    send_images: bool = True
    """Whether that judge, or `remote`, is sent a row's images."""

    dialect: Literal["lightrft", "openrlhf"] = "lightrft"
    """The names in a request of `remote`."""
    batch_size: PositiveInt = 64
    """The most completions in such a request."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _allow_bare_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) or callable(value) else value

    @pydantic.model_serializer(mode="wrap")
    def _leave_out_foreign_keys(self, dump: pydantic.SerializerFunctionWrapHandler) -> dict[str, Any]:
        values = dump(self)
        return {name: values[name] for name in self._allowed_keys if name in values}

    def __hash__(self) -> int:
        return hash((self.name, self.alias))

    @property
    def label(self) -> str:
        """The name in metrics."""
        return self.alias or self.name.rpartition(":")[2]

    @property
    def resume_keys(self) -> dict[str, Any]:
        """The settings that have to stay the same when a run is resumed."""
        return self.model_dump(
            mode="json", exclude={"allow_execution", "memory_mib", "batch_size", *EndpointConfig.model_fields}
        )

    def check(self, key: str) -> None:
        if ":" not in self.name and self.name not in _KEYS:
            raise ConfigError(
                f"{key}.name is {self.name!r}, which is no built-in reward. {suggest(self.name, _KEYS)} "
                "Name your own as file.py:function."
            )
        self.check_endpoint(key)
        kind = f"judge with{'' if self.url else 'out'} a url" if self.name == "judge" else self.name
        for name, field in RewardConfig.model_fields.items():
            if name not in self._allowed_keys and getattr(self, name) != field.get_default(call_default_factory=True):
                raise ConfigError(f"{key}.{name} cannot apply: {kind} takes only {', '.join(self._allowed_keys[1:])}.")
        required_keys, _ = self._keys
        for name in required_keys.split():
            if getattr(self, name) is None:
                raise ConfigError(f"{key}.{name} is missing, which {kind} needs.")

    @property
    def _keys(self) -> tuple[str, str]:
        """The required and the optional keys of this kind of reward, each separated by spaces."""
        return _SERVED_JUDGE if self.name == "judge" and self.url else _KEYS.get(self.name, _FUNCTION)

    @property
    def _allowed_keys(self) -> list[str]:
        return list(dict.fromkeys(" ".join(("name weight alias", *self._keys)).split()))


class ScoringConfig(BaseConfig):
    """A completion's score is `(weighted sum - bias) * scale`. See docs/rewards.md#recipes."""

    recipes: dict[str, dict[str, float]] = pydantic.Field(default_factory=dict)
    """For each label of a row, the rewards that score it and their weights. By default all rewards score all rows."""
    label_column: _Text | None = None
    """The column that holds that label; by default `data_source`, or else the name of the row's source."""
    bias: float = 0.0
    """Is taken from the sum."""
    scale: float = 1.0
    """Then multiplies it."""

    def __hash__(self) -> int:
        return hash((self.label_column, self.bias, self.scale))

    @property
    def zero_reward_total(self) -> float:
        """The score of a completion that every reward gives 0."""
        return 0.0 - self.bias * self.scale


def check_rewards(rewards: Sequence[RewardConfig], scoring: ScoringConfig) -> None:
    labels = [reward.label for reward in rewards]
    for index, reward in enumerate(rewards):
        reward.check(f"rewards.{index}")
        if reward.label in (*labels[:index], "mean", "std", "unscored", "tied_groups"):
            raise ConfigError(f"rewards.{index}: the metric reward/{reward.label} is taken. Set rewards.{index}.alias.")
    for label, recipe in scoring.recipes.items():
        if not recipe:
            raise ConfigError(f"scoring.recipes.{label} is empty. Give rewards and weights, as in {{{labels[0]}: 1}}.")
        for name in recipe:
            if name not in labels:
                raise ConfigError(f"scoring.recipes.{label}.{name} is not among the rewards. {suggest(name, labels)}")
    for index, label in enumerate(labels):
        if scoring.recipes and not any(label in recipe for recipe in scoring.recipes.values()):
            raise ConfigError(f"rewards.{index} ({label}) is in none of scoring.recipes, so it would score nothing.")
    if scoring.label_column and not (scoring.recipes or any(reward.name == "remote" for reward in rewards)):
        raise ConfigError("scoring.label_column cannot apply: it needs scoring.recipes, or a remote reward.")

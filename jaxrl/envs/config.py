"""Configures what answers the model between its turns, and how long an episode may be."""

import re
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import PositiveInt

from jaxrl.errors import ConfigError
from jaxrl.settings import BaseConfig, NameOrCode, builtin_or_custom

# Each of these names an environment, of which every episode gets an instance, or an agent that plays it.
INSTANCE_KEYS = ("name", "factory", "url", "agent")
_KEYS_OF_AGENTS = {"agent", "options", "max_turns", "max_context_tokens", "timeout"}


class EnvironmentConfig(BaseConfig):
    """With a `name`, `factory`, `url`, `agent` or `tools`, an episode has several turns. See docs/environments.md."""

    name: Annotated[str, builtin_or_custom("search", "vault", own="Class")] | None = None
    """A built-in environment, `file.py:Class` or `package.module:Class`; from Python, also the class itself."""
    api: Literal["gym", "openenv"] | None = None
    """The interface that `name` or `url` has, if it is not jaxrl's own. See docs/adapters.md."""
    url: str | None = None
    """The address of an OpenEnv server, in place of a `name`. It may differ when a run is resumed."""
    factory: NameOrCode | dict[str, NameOrCode] | None = None
    """TRL's `environment_factory`, in place of a `name`: a class or function, or a mapping from names to these."""
    agent: Annotated[str, builtin_or_custom("verifiers")] | None = None
    """In place of a `name`, a function that calls the model through the OpenAI API and returns the reward: `verifiers`,
    `file.py:function` or `package.module:function`; from Python, also the function itself. See docs/agents.md."""
    options: dict[str, pydantic.JsonValue] = pydantic.Field(default_factory=dict)
    """The arguments of the environment's constructor, or further arguments of the agent."""
    tools: tuple[Annotated[str, builtin_or_custom("calculator")], ...] = ()
    """What the model may call: `calculator`, `file.py:function` or `package.module:function`; from Python, also
    functions."""
    max_turns: PositiveInt = 30
    """The most replies in an episode."""
    max_context_tokens: PositiveInt = 4096
    """An episode ends when its next context and `rollout.max_new_tokens` would come to more."""
    max_observation_tokens: int = pydantic.Field(default=512, ge=4)
    """A longer observation keeps its head and ends in `...`, within this limit."""
    timeout: float = pydantic.Field(default=60.0, gt=0, le=86_400)
    """Seconds for one call of a tool or of an environment's method, or for an agent between two of its calls."""
    concurrency: PositiveInt = 64
    """The most such calls at once."""
    parse_action: NameOrCode | None = None
    """With an `api`, `file.py:function`, which makes an action of a reply."""
    format_observation: NameOrCode | None = None
    """With an `api`, `file.py:function`, which makes a text of an observation and its info."""
    seed_globals: bool = True
    """With an `api`, gives each episode its own state of `random` and `numpy.random`. Plain methods then run one at a
    time."""

    @pydantic.field_validator("tools", mode="before")
    @classmethod
    def _allow_one_tool(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) or callable(value) else value

    @pydantic.model_validator(mode="after")
    def _check_use(self) -> Self:
        if self.options and not (self.name or self.factory or self.agent):
            raise ConfigError("environment.options cannot apply: it needs environment.name.")
        unused = self.model_dump(exclude_defaults=True).keys() - _KEYS_OF_AGENTS if self.agent else ()
        if unused:
            raise ConfigError(f"environment.{min(unused)} cannot apply: environment.agent runs its episodes by itself.")
        changed = {} if self.is_on else self.model_dump(exclude_defaults=True)
        if changed:
            raise ConfigError(
                f"environment.{min(changed)} cannot apply: it needs environment.name or environment.tools."
            )
        return self

    @pydantic.model_validator(mode="after")
    def _check_adapter(self) -> Self:
        given = [key for key in INSTANCE_KEYS if getattr(self, key)]
        if len(given) > 1:
            raise ConfigError(f"environment.{given[0]} and environment.{given[1]} each name an environment. Keep one.")
        if self.url and self.api != "openenv":
            raise ConfigError("environment.url cannot apply: it needs environment.api: openenv.")
        if self.url and not re.fullmatch(r"https?://[^\s@?#/][^\s@?#]*", self.url):
            raise ConfigError("environment.url should be such as http://localhost:8000, without a password or a query.")
        if self.api and not (self.url or ":" in (self.name or "")):
            raise ConfigError("environment.api cannot apply: it needs a class in environment.name, or environment.url.")
        for key in ("parse_action", "format_observation"):
            if getattr(self, key) and not self.api:
                raise ConfigError(f"environment.{key} cannot apply: it needs environment.api.")
        if not self.seed_globals and not (self.api and self.name):
            raise ConfigError("environment.seed_globals cannot apply: it needs environment.api and environment.name.")
        for name in filter(None, [self.parse_action, self.format_observation, *self.factories.values()]):
            if ":" not in name:
                raise ConfigError(f"environment has {name!r}, which should be file.py:name or package.module:name.")
        return self

    def check_room_for(self, max_new_tokens: int) -> None:
        if max_new_tokens >= self.max_context_tokens:
            raise ConfigError(
                f"environment.max_context_tokens ({self.max_context_tokens}) leaves no room for a prompt beside "
                f"rollout.max_new_tokens ({max_new_tokens}). Raise it."
            )

    def __hash__(self) -> int:
        return hash(self.model_dump_json(exclude={"options"}))

    @property
    def is_on(self) -> bool:
        return bool(self.has_instances or self.tools)

    @property
    def has_instances(self) -> bool:
        return any(getattr(self, key) for key in INSTANCE_KEYS)

    @property
    def main_key(self) -> str:
        """The key that turns episodes on, for errors."""
        return next((key for key in INSTANCE_KEYS if getattr(self, key)), "tools")

    @property
    def factories(self) -> dict[str | None, str]:
        """Each `factory`, by what a row's `environment` column calls it. An only one is under None."""
        if isinstance(self.factory, dict):
            return dict(self.factory.items())
        return {None: self.factory} if self.factory else {}

"""Configures what answers the model between its turns, and how long an episode may be."""

from typing import Annotated, Any, Self

import pydantic
from pydantic import PositiveInt

from jaxrl.errors import ConfigError
from jaxrl.settings import BaseConfig, builtin_or_custom


class EnvironmentConfig(BaseConfig):
    """With a `name` or `tools`, an episode has several turns. See docs/environments.md."""

    name: Annotated[str, builtin_or_custom("search", "vault", own="Class")] | None = None
    """A built-in environment, `file.py:Class` or `package.module:Class`; from Python, also the class itself."""
    options: dict[str, pydantic.JsonValue] = pydantic.Field(default_factory=dict)
    """The arguments of its constructor."""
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
    """Seconds for one call of a tool or of an environment's method."""
    concurrency: PositiveInt = 64
    """The most such calls at once."""

    @pydantic.field_validator("tools", mode="before")
    @classmethod
    def _allow_one_tool(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) or callable(value) else value

    @pydantic.model_validator(mode="after")
    def _check_use(self) -> Self:
        if self.options and not self.name:
            raise ConfigError("environment.options cannot apply: it needs environment.name.")
        changed = {} if self.is_on else self.model_dump(exclude_defaults=True)
        if changed:
            raise ConfigError(
                f"environment.{min(changed)} cannot apply: it needs environment.name or environment.tools."
            )
        return self

    def __hash__(self) -> int:
        return hash(self.model_dump_json(exclude={"options"}))

    @property
    def is_on(self) -> bool:
        return bool(self.name or self.tools)

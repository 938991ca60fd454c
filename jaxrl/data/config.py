"""Configures where prompts and pretraining texts come from."""

import datetime
import json
import math
import os
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import PositiveFloat, PositiveInt

from jaxrl.errors import ConfigError
from jaxrl.inline import InlineObject
from jaxrl.settings import KEEP_INLINE, BaseConfig, NameOrCode

PLACEHOLDER = "{prompt}"
_Name = Annotated[str, pydantic.Field(min_length=1)]


def _has_placeholder(template: str) -> str:
    # Not `{}`, and not `str.format`: instructions are full of braces, as in \boxed{}.
    if PLACEHOLDER not in template:
        raise ValueError(f"it should have {PLACEHOLDER} where the prompt goes")
    return template


_Template = Annotated[str, pydantic.AfterValidator(_has_placeholder)]


class Source(BaseConfig):
    """One data set. The last five keys override those of `data`, for this source alone.

    In a list of sources, a key is written as `data.train.0.split`.
    """

    path: Annotated[_Name, KEEP_INLINE]
    """A file, a glob, a folder, a Hub id, `reasoning_gym:TASK`, `verifiers:TASKSET`, or `problems:N` for N that the
    environment makes."""
    options: dict[str, pydantic.JsonValue] = pydantic.Field(default_factory=dict)
    """The settings of that task or taskset. See docs/adapters.md#reasoning-gym and docs/agents.md#verifiers."""
    name: _Name | None = None
    """The name that results are reported under; by default the last part of the path. A row's `data_source` column
    overrides it."""
    subset: _Name | None = None
    """The subset of a Hub data set, or of a folder laid out like one."""
    revision: _Name | None = None
    """A branch, tag or commit of a Hub data set; by default its main branch. A run keeps the commit it began with."""
    split: _Name | None = None
    """The split of a folder or a Hub data set; by default `train` for training and `test` for evaluation. One that is
    missing is an error."""
    probability: Annotated[float, pydantic.Field(gt=0, le=1)] | None = None
    """The chance that a row of the training blend is from this source. They add up to 1, and are by default equal."""
    max_rows: PositiveInt | None = None
    """Uses only this many rows, from the first on."""
    prompt_column: _Name | None = None
    """Overrides `data.prompt_column`."""
    answer_column: _Name | None = None
    """The column that this source has its answers in. Rewards still find them under `data.answer_column`."""
    input_template: _Template | None = None
    """Overrides `data.input_template`."""
    system_prompt: str | None = None
    """Overrides `data.system_prompt`."""
    transform: NameOrCode | None = None
    """Overrides `data.transform`."""

    @pydantic.model_serializer(mode="wrap")
    def _leave_out_empty_options(self, dump: pydantic.SerializerFunctionWrapHandler) -> dict[str, Any]:
        # A resumed run compares its sources whole, and release 0.1.0 stored them without this key.
        return {name: value for name, value in dump(self).items() if name != "options" or value}

    def __hash__(self) -> int:
        return hash((self.path, self.name, self.subset, self.split))


def _as_source(value: Any) -> Any:
    return {"path": os.fspath(value)} if isinstance(value, str | os.PathLike) else value


_SOURCE_LIST = pydantic.TypeAdapter[tuple[Source, ...]](
    Annotated[tuple[Annotated[Source, pydantic.BeforeValidator(_as_source)], ...], pydantic.Field(min_length=1)]
)


def _validate_by_form(value: Any) -> Any:
    """Validates a value as the one form that it has, so that an error names the key that the user wrote."""
    if isinstance(value, list | tuple):
        return _SOURCE_LIST.validate_python(value)
    if isinstance(value, dict | InlineObject):
        return Source.model_validate(_as_source(value))
    if isinstance(value, bool):
        raise ValueError("it should be a path, a mapping with `path`, or a list of these")
    return os.fspath(value) if isinstance(value, os.PathLike) else value


_Sources = Annotated[str | Source | tuple[Source, ...] | None, pydantic.BeforeValidator(_validate_by_form)]


class DataConfig(BaseConfig):
    """Where prompts come from, and how a row becomes one. See docs/data.md."""

    train: _Sources = None
    """What to train on: a path, a source with options, or a list of these to blend."""
    eval: _Sources = None
    """What to evaluate on, in the same forms. Each source is a set of its own."""
    blend_until: Literal["first_exhausted", "all_exhausted"] = "first_exhausted"
    """A blend ends when one source runs out, or when all have, the shorter ones starting again."""
    max_rows: PositiveInt | None = None
    """Trains on only this many rows of the blend, from the first on."""
    max_eval_rows: PositiveInt | None = None
    """Evaluates on only this many rows of each evaluation set, from the first on."""
    holdout: float = pydantic.Field(default=0.0, ge=0, lt=1)
    """The share of each training source that is held out and evaluated on."""
    holdout_seed: int | None = pydantic.Field(default=0, ge=0)
    """The seed that decides which prompts are held out, and which a memory is validated on. A run begun by release
    0.1.0 has null, and keeps the rows that `run.seed` gave it."""
    prompt_column: _Name = "prompt"
    """The column that holds the prompt, as text or as chat messages."""
    answer_column: _Name = "answer"
    """The column in which rewards find the reference answer."""
    transform: NameOrCode | None = None
    """`file.py:function`, which is given a row as a dict and returns the columns to add or replace."""
    input_template: _Template | None = None
    """A template for the prompt's text, with `{prompt}` where the prompt goes."""
    system_prompt: str | None = None
    """A system message for the prompts that have none."""
    chat_template: bool | None = None
    """Whether prompts go through the model's chat template; by default they do if it has one. `true` insists on one."""
    chat_template_kwargs: dict[str, pydantic.JsonValue] = pydantic.Field(default_factory=dict)
    """Variables for the chat template, such as `{enable_thinking: false}`."""
    date: datetime.date | None = None
    """The day that a chat template takes for today, such as `2026-01-31`; by default the one on which the run began."""
    max_prompt_tokens: PositiveInt = 1024
    """Longer prompts are dropped and counted, never cut."""

    def sources(self, use: Literal["train", "eval"]) -> dict[str, Source]:
        """Returns the sources by their config keys."""
        value = getattr(self, use)
        if isinstance(value, tuple):
            return {f"data.{use}.{index}": source for index, source in enumerate(value)}
        return {f"data.{use}": Source.model_validate(_as_source(value))} if value else {}

    @pydantic.model_validator(mode="after")
    def _check_blend(self) -> Self:
        probabilities = {key: source.probability for key, source in self.sources("train").items()}
        stated = [probability for probability in probabilities.values() if probability]
        missing = [key for key, probability in probabilities.items() if not probability]
        if stated and missing:
            raise ConfigError(f"{missing[0]}.probability is missing. Give one for every source, or for none.")
        if stated and not math.isclose(sum(stated), 1, abs_tol=0.011):  # Three times 0.33 will do.
            raise ConfigError(f"The probabilities of data.train add up to {sum(stated):g}; they should add up to 1.")
        if len(probabilities) < 2 and self.blend_until != "first_exhausted":
            raise ConfigError("data.blend_until cannot apply: it needs a list of sources in data.train.")
        if self.max_eval_rows and not (self.eval or self.holdout):
            raise ConfigError("data.max_eval_rows cannot apply: it needs data.eval or data.holdout.")
        for key, source in self.sources("eval").items():
            if source.probability:
                raise ConfigError(f"{key}.probability cannot apply: evaluation sets are not blended.")
        return self

    @pydantic.model_validator(mode="after")
    def _check_chat(self) -> Self:
        owners: dict[str, DataConfig | Source] = {"data": self, **self.sources("train"), **self.sources("eval")}
        keys = [f"{key}.system_prompt" for key, owner in owners.items() if owner.system_prompt]
        keys += [f"data.chat_template_kwargs.{name}" for name in self.chat_template_kwargs]
        if keys and self.chat_template is False:
            raise ConfigError(f"{keys[0]} cannot apply: data.chat_template is false.")
        if reserved := self.chat_template_kwargs.keys() & {"messages", "add_generation_prompt", "tokenize"}:
            raise ConfigError(f"data.chat_template_kwargs.{min(reserved)} is set by jaxrl itself. Remove it.")
        return self

    def __hash__(self) -> int:
        return hash(json.dumps(self.model_dump(), sort_keys=True, default=str))


class PretrainConfig(BaseConfig):
    """Text whose next-token loss is added to every update, so that the model keeps what it knew."""

    data: str | None = None
    """A file, glob, folder or Hub id of texts. Each update takes as many texts as it has rows."""
    revision: _Name | None = None
    """A branch, tag or commit of a Hub data set, as in `data.train.revision`."""
    column: str = "text"
    """The column that holds the texts, as text or as messages."""
    coef: PositiveFloat = 0.05
    """The weight of the loss on these texts."""
    max_tokens: int | None = pydantic.Field(default=None, ge=2, le=2**20)
    """The length at which a text is cut; by default the limits for a prompt and a completion together."""

    @property
    def source(self) -> Source:
        return Source(path=self.data or "", revision=self.revision)

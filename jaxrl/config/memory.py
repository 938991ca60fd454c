"""Configures a latent memory (MemGen), and the stages that train it."""

from typing import Any, Literal, Self, get_args

import pydantic
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from jaxrl.errors import ConfigError, suggest
from jaxrl.inline import InlineObject
from jaxrl.settings import BaseConfig, OneOrMany

Mode = Literal["always", "never", "random", "learned"]
StageName = Literal["weaver_sft", "weaver_grpo", "trigger_grpo"]
STAGES: tuple[StageName, ...] = get_args(StageName)


class MemoryShape(BaseConfig):
    """The settings that a trained memory is bound to. A saved memory stores these fields by name."""

    weaver: str | None = None
    """The weaver's model; by default the reasoner's, whose weights it then shares."""
    trigger: str | None = None
    """The trigger's model, which needs the reasoner's vocabulary; by default the reasoner's, whose weights it then
    shares."""
    prompt_latents: int = pydantic.Field(default=8, ge=0, le=127)
    """The number of latents before each reply."""
    inference_latents: int = pydantic.Field(default=8, ge=1, le=127)
    """The number of latents in each insertion within a reply."""
    max_insertions: int = pydantic.Field(default=5, ge=0, le=64)
    """The most insertions within a reply."""
    delimiters: OneOrMany[str] = pydantic.Field(default=(",", ".", "\n"), min_length=1)
    """An insertion may follow a token whose text ends with one of these."""
    gate_prompt: bool = False
    """Whether the insertion before a reply is decided like the others, rather than always made."""
    query_norm: bool = True
    """Whether the weaver's queries go through a layer norm and a gain of their own."""
    rank: int = pydantic.Field(default=16, ge=1, le=4096)
    """The rank of the weaver's and the trigger's adapters."""
    alpha: PositiveFloat = 32.0
    """The adapters' output is multiplied by alpha / rank."""
    targets: OneOrMany[str] = pydantic.Field(default=("q_proj", "v_proj"), min_length=1)
    """Patterns for the projections that get adapters, as in `lora.targets`."""

    @property
    def most_latents(self) -> int:
        """The most latents in one turn."""
        return self.prompt_latents + self.max_insertions * self.inference_latents


class MemoryConfig(MemoryShape):
    """MemGen's latent memory, which `stages` switches on. See docs/memory.md."""

    stages: dict[StageName, dict[str, Any]] = pydantic.Field(default_factory=dict)
    """The stages to run: a list of names, or for each the sections that differ from the job's. See
    docs/memory.md#stages."""
    mode: Mode | None = None
    """How insertions are decided; by default `learned` once a trigger is trained, and before that `always`. With a
    saved memory, it overrides the saved mode."""
    probability: float = pydantic.Field(default=0.5, ge=0, le=1)
    """The probability of an insertion, in the mode `random`."""
    dropout: float = pydantic.Field(default=0.1, ge=0, lt=1)
    """The dropout rate of the weaver's adapters, in `weaver_sft` alone."""
    turns: PositiveInt = 1
    """The most turns of a conversation that `weaver_sft` learns in one step."""
    sparsity: NonNegativeFloat = 0.0
    """The penalty that `trigger_grpo` takes from the reward for an insertion."""
    validation: float = pydantic.Field(default=0.1, gt=0, lt=1)
    """The share of each training source that is held out to choose the best checkpoints."""
    max_validation_rows: PositiveInt = 256
    """The most validation rows from one source."""

    @pydantic.field_validator("stages", mode="before")
    @classmethod
    def _in_order(cls, stages: Any) -> Any:
        if isinstance(stages, str):
            stages = [stages]
        if isinstance(stages, list):
            stages = dict.fromkeys(stages)
        if not isinstance(stages, dict):
            return stages
        for name in stages:
            if name not in STAGES:
                raise ConfigError(f"memory.stages.{name} is not a stage. {suggest(str(name), STAGES)}")
        return {name: stages[name] or {} for name in STAGES if name in stages and stages[name] is not False}

    @pydantic.field_serializer("stages", when_used="json")
    def _with_names_for_code(self, stages: dict[StageName, dict[str, Any]]) -> Any:
        return pydantic.TypeAdapter(dict).dump_python(
            stages, mode="json", fallback=lambda function: str(InlineObject.code(function))
        )

    @pydantic.model_validator(mode="after")
    def _check_use(self) -> Self:
        if not self.most_latents:
            raise ConfigError("memory.prompt_latents and memory.max_insertions are both 0, which leaves no memory.")
        if "" in self.delimiters:
            raise ConfigError("memory.delimiters has an empty text. Remove it.")
        if self.gate_prompt and not self.prompt_latents:
            raise ConfigError("memory.gate_prompt cannot apply: memory.prompt_latents is 0.")
        if self.probability != 0.5 and self.mode != "random":
            raise ConfigError("memory.probability cannot apply: it needs memory.mode random.")
        return self

    def __hash__(self) -> int:
        return hash(self.model_dump_json(exclude={"stages"}))

    @property
    def is_on(self) -> bool:
        return bool(self.stages)

    @property
    def shape(self) -> MemoryShape:
        return MemoryShape(**self.model_dump(include=set(MemoryShape.model_fields)))

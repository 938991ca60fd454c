"""Defines the config of LoRA adapters."""

import pydantic
from pydantic import PositiveFloat

from jaxrl.settings import BaseConfig, OneOrMany


class LoraConfig(BaseConfig):
    """Low-rank adapters. See docs/algorithms.md#lora-and-frozen-weights."""

    rank: int = pydantic.Field(default=0, ge=0, le=4096)
    """The rank of each adapter; 0 trains the model's own weights."""
    alpha: PositiveFloat | None = None
    """An adapter's output is multiplied by alpha / rank; by default 16."""
    dropout: float = pydantic.Field(default=0.0, ge=0, lt=1)
    """The share of an adapter's inputs that is dropped in the update. Routed experts' adapters drop none."""
    targets: OneOrMany[str] = pydantic.Field(default=("*",), min_length=1)
    """Patterns for the projections that get an adapter, among those of the decoder's layers."""
    experts: bool = True
    """Whether `targets` also matches routed experts, each of which then gets adapters of its own."""
    four_bit: bool = False
    """QLoRA: holds the frozen projections as NF4."""
    adapter: str | None = None
    """A PEFT adapter to start from: a Hub id, a folder or a run. It brings its own rank, alpha and targets."""

    @property
    def is_on(self) -> bool:
        return bool(self.rank or self.adapter)

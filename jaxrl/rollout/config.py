"""How completions are sampled."""

import pydantic
from pydantic import NonNegativeInt, PositiveInt

from jaxrl.settings import Settings


class RolloutConfig(Settings):
    prompts: PositiveInt = 16
    """Prompts in one step."""
    group_size: PositiveInt = 8
    """Completions sampled for each prompt."""
    max_new_tokens: int = pydantic.Field(default=256, ge=1, le=2**20)
    """The most tokens in a completion, its stop token included."""
    temperature: float = pydantic.Field(default=1.0, ge=0)
    """Divides the logits, for the sampler, the policy and the reference alike."""
    top_k: NonNegativeInt = 0
    """Samples among the k likeliest tokens; 0 keeps all."""
    top_p: float = pydantic.Field(default=1.0, gt=0, le=1)
    """Samples among the fewest likeliest tokens that hold this share of what `top_k` leaves."""
    ignore_eos: bool = False
    """Runs every completion to `max_new_tokens`, for benchmarks."""
    slots: PositiveInt | None = None
    """Completions decoded at once on each shard of the batch; by default chosen from device memory."""
    cache_tokens: PositiveInt | None = None
    """Completion tokens that each shard's cache holds; by default chosen from device memory."""

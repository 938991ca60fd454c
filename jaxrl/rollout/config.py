"""Defines the config's `rollout` and `draft` sections."""

from typing import Annotated, Literal

import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from jaxrl.settings import BaseConfig, OneOrMany

_NUCLEUS_WIDTH = 128


class RolloutConfig(BaseConfig):
    """How completions are sampled. The sampling settings in a model's `generation_config.json` are not used.

    A completion ends at any id that `config.json`, `generation_config.json` or the tokenizer declares as an end. That
    token is trained on, and is left out of the text that rewards see. `slots` and `cache_tokens` change speed and
    memory; in float32 they do not change the samples, rounding aside.
    """

    prompts: PositiveInt = 16
    """Prompts in one step, over all devices; rows or pairs, for `sft`, `dpo` and `reward_model`."""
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
    min_p: float = pydantic.Field(default=0.0, ge=0, lt=1)
    """Samples among tokens that are at least this share as likely as the likeliest."""
    mask_replay: bool = True
    """Under `top_k`, `top_p` or `min_p`, normalises log-probs over the tokens that those left to draw from. See
    docs/algorithms.md#mask-replay."""
    mask_replay_width: PositiveInt | None = None
    """The most ids that mask replay records for a token; by default `top_k`, or else 128."""
    repetition_penalty: PositiveFloat = 1.0
    """Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or the completion so
    far."""
    first_token_temperature: PositiveFloat | None = None
    """FIRE: a temperature for the first token alone, such as 10. Never in an evaluation."""
    min_new_tokens: NonNegativeInt = 0
    """Nothing ends a completion within this many tokens."""
    stop_ids: OneOrMany[NonNegativeInt] = ()
    """Token ids that end a completion, beside the model's own."""
    stop_strings: OneOrMany[Annotated[str, pydantic.Field(min_length=1)]] = ()
    """A completion ends at the token that completes one of these. Rewards see that token's whole text."""
    ignore_eos: bool = False
    """Runs every completion to `max_new_tokens`, for benchmarks."""
    quantization: Literal["wint8"] | None = None
    """Samples with projections and experts in eight bits. See docs/models.md#sampling-in-int8."""
    routing_replay: bool = False
    """Has the update use the experts that the sampler chose. See docs/models.md#mixtures-of-experts."""
    max_staleness: int = pydantic.Field(default=0, ge=0, le=64)
    """How many updates a completion may go on through. Above 0, the prompts of so many later steps are sampled beside a
    step's own. See docs/algorithms.md#carrying-rollouts-over."""
    slots: PositiveInt | None = None
    """Completions decoded at once on each shard of the batch; by default chosen from device memory."""
    cache_tokens: PositiveInt | None = None
    """Completion tokens that each shard's cache holds; at least one whole completion. By default chosen from device
    memory."""

    @property
    def has_filter(self) -> bool:
        return bool(self.top_k or self.top_p < 1 or self.min_p)

    @property
    def replays_mask(self) -> bool:
        return self.mask_replay and self.has_filter

    def support_width(self, vocab_size: int) -> int:
        """Returns how many ids are recorded with each token that is sampled for training."""
        return min(self.mask_replay_width or self.top_k or _NUCLEUS_WIDTH, vocab_size) if self.replays_mask else 0


class DraftConfig(BaseConfig):
    """The model's multi-token-prediction head. See docs/models.md#speculation."""

    tokens: int = pydantic.Field(default=0, ge=0, le=15)
    """Tokens that it drafts for each pass of the model; 0 samples without it."""
    path: str | None = None
    """Its own folder or Hub id; by default it is in the model's files."""
    quantization: Literal["same", "wint8"] | None = "same"
    """For the head alone; by default as `rollout.quantization`."""
    loss_coef: NonNegativeFloat = 0.0
    """The weight of a loss that trains it on the policy's samples; at 0 it stays as it is."""

"""Where prompts come from."""

import pydantic
from pydantic import PositiveFloat, PositiveInt

from jaxrl.settings import Settings


class DataConfig(Settings):
    train: str | None = None
    """A JSON Lines file of prompts to train on."""
    eval: str | None = None
    """A JSON Lines file of prompts to evaluate on."""
    prompt_column: str = "prompt"
    """The column that holds the prompt, as text or as chat messages."""
    answer_column: str = "answer"
    """The column that `exact_match` compares with."""
    chat_template: bool | None = None
    """Whether prompts go through the model's chat template; by default they do if it has one."""
    max_prompt_tokens: PositiveInt = 1024
    """Longer prompts are dropped and counted, never cut."""


class PretrainConfig(Settings):
    """Text whose next-token loss is added to every update, so that the model keeps what it knew."""

    data: str | None = None
    """A JSON Lines file of texts."""
    column: str = "text"
    """The column that holds them."""
    coef: PositiveFloat = 0.05
    """The weight of their loss."""
    max_tokens: int | None = pydantic.Field(default=None, ge=2, le=2**20)
    """Where a text is cut; by default at the limits for a prompt and a completion together."""

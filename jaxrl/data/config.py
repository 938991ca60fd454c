"""Where prompts come from."""

from pydantic import PositiveInt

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

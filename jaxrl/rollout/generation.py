"""From a user's prompts to completions, for weights that are already in the sampler's form."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.rows import Row, checked_prompt
from jaxrl.display import html_table
from jaxrl.errors import ConfigError, DataError, suggest
from jaxrl.models.trainable import Params
from jaxrl.rollout.config import RolloutConfig
from jaxrl.rollout.decode_step import DecodeStep
from jaxrl.rollout.engine import Engine
from jaxrl.rollout.sampling import SamplingParams
from jaxrl.rollout.sizes import bucket_length, choose_sizes
from jaxrl.rollout.stops import StopCriteria, check_stop_ids
from jaxrl.settings import checked
from jaxrl.sharding.devices import Device
from jaxrl.sharding.rules import bytes_per_device
from jaxrl.weights.saved_model import SavedModel

_FIXED = {"prompts", "quantization", "routing_replay"}


@dataclasses.dataclass(frozen=True)
class Completion:
    text: str
    """Empty if the model has no tokenizer."""
    token_ids: list[int]
    log_probs: list[float]
    """At the sampling temperature, before any filter."""
    truncated: bool
    insertions: tuple[int, ...] = ()
    """With a memory, the tokens that latents came before, by their place in `token_ids`."""

    def __repr__(self) -> str:
        return f"<Completion {self.text!r}: {self._length}>"

    def _repr_html_(self) -> str:
        return html_table(f"Completion: {self._length}", [[self.text]])

    @property
    def _length(self) -> str:
        return f"{len(self.token_ids)} token{'s' * (len(self.token_ids) != 1)}{', cut off' * self.truncated}"


class TextGenerator:
    """Loads the tokenizer only when it is needed, so that a model without one still takes token ids."""

    def __init__(self, saved: SavedModel, mesh: Mesh, encoder: PromptEncoder | None = None):
        self._saved = saved
        self._mesh = mesh
        self._encoders: dict[bool | None, PromptEncoder] = {None: encoder} if encoder else {}

    def generate(
        self,
        step_with: Callable[[SamplingParams], DecodeStep],
        params: Params,
        prompts: Any,
        seed: int,
        chat_template: bool | None,
        sampling: dict[str, Any],
    ) -> list[Completion]:
        if isinstance(prompts, str | dict) or not isinstance(prompts, Iterable) or not (prompts := list(prompts)):
            raise DataError("prompts should be a list of texts, of conversations or of lists of token ids.")
        ids = [self._ids(prompt, f"Prompt {number}", chat_template) for number, prompt in enumerate(prompts, 1)]
        return self.complete(step_with, params, ids, seed, sampling, reserved=bytes_per_device(params))

    def complete(
        self,
        step_with: Callable[[SamplingParams], DecodeStep],
        params: Params,
        prompts: list[list[int]],
        seed: int,
        sampling: dict[str, Any],
        *,
        reserved: int,
    ) -> list[Completion]:
        """`reserved` is the memory in use on each device, `params` included."""
        if fixed := sampling.keys() & _FIXED:
            raise ConfigError(f"{fixed.pop()} cannot be set for one call of generate.")
        for key in sampling.keys() - RolloutConfig.model_fields.keys():
            known = [name for name in RolloutConfig.model_fields if name not in _FIXED]
            raise ConfigError(f"generate has no argument {key}. {suggest(key, known)}")
        if not isinstance(seed, int | np.integer):
            raise ConfigError(f"seed is {seed!r}; it should be a whole number.")
        config = checked(RolloutConfig, "", **{"group_size": 1} | sampling, prompts=len(prompts))
        step = step_with(SamplingParams.of(config))
        key_seed = int(seed) % 2**32
        check_stop_ids(config.stop_ids, step.inference_model.model.spec.vocab_size, "stop_ids")
        encoder = self._encoder(None) if self._saved.has_tokenizer or config.stop_strings else None
        stops = StopCriteria.of(config, encoder or self._saved)
        width = bucket_length(max(map(len, prompts)))
        sizes = choose_sizes(step.inference_model, config, width, self._mesh, Device.at_hand(), reserved)
        rollout = Engine(step, params, self._mesh, stops).generate(prompts, sizes, jax.random.key(key_seed))
        texts = encoder.decode(rollout.completion_ids, stops.ids) if encoder else [""] * len(rollout.lengths)

        def completion(at: int, ids: list[int]) -> Completion:
            inserted: Any = [] if rollout.turns is None else np.flatnonzero(rollout.turns[at][0].choices["insertions"])
            log_probs = rollout.sampler_log_probs[at, : len(ids)].tolist()
            return Completion(texts[at], ids, log_probs, bool(rollout.truncated[at]), tuple(map(int, inserted)))

        return list(itertools.starmap(completion, enumerate(rollout.completion_ids)))

    def _ids(self, prompt: Any, place: str, chat_template: bool | None) -> list[int]:
        columns = dict(prompt) if isinstance(prompt, dict) else {"prompt": prompt}
        if "prompt" not in columns or columns.keys() - {"prompt", "images", "videos"}:
            raise DataError(f"{place} has the keys {list(columns)}; a dict should have prompt, and images or videos.")
        prompt = columns.pop("prompt")
        is_chat = isinstance(prompt, list) and any(isinstance(it, dict) for it in prompt)
        if columns or isinstance(prompt, str) or is_chat:
            encoder = self._encoder(chat_template)
            row = Row(checked_prompt(prompt, place), columns, place)
            encoder.check(row)
            return encoder.encode(row)
        ids = np.asarray(prompt, object).tolist()
        vocab = self._saved.spec.vocab_size
        if not (
            isinstance(ids, list) and ids and all(isinstance(it, int | np.integer) and 0 <= it < vocab for it in ids)
        ):
            raise DataError(f"{place} should be text, chat messages, or a list of token ids from 0 to {vocab - 1}.")
        return list(map(int, ids))

    def _encoder(self, chat_template: bool | None) -> PromptEncoder:
        if chat_template not in self._encoders:
            switch = "Turn the template off (chat_template=False, or --no-chat-template)"
            self._encoders[chat_template] = PromptEncoder(self._saved, chat_template, switch)
        return self._encoders[chat_template]

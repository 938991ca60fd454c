"""Generates completions for a user's prompts, from weights that are already in the engine's layout."""

import dataclasses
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

_NOT_PER_CALL = {"prompts", "quantization", "routing_replay", "mask_replay", "mask_replay_width", "max_staleness"}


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
        count = len(self.token_ids)
        length = "1 token" if count == 1 else f"{count} tokens"
        return f"{length}, cut off" if self.truncated else length


class TextGenerator:
    """The text interface to the engine: it encodes prompts, checks settings, and decodes completions.

    It loads the tokenizer only when it is needed, so that a model without one still takes token ids.
    """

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
        """Encodes the prompts and completes them. `step_with` makes the model's step for given sampling settings."""
        is_collection = isinstance(prompts, Iterable) and not isinstance(prompts, str | dict)
        prompts = list(prompts) if is_collection else []
        if not prompts:
            raise DataError("prompts should be a list of texts, of conversations or of lists of token ids.")
        ids = [self._encode(prompt, f"Prompt {number}", chat_template) for number, prompt in enumerate(prompts, 1)]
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
        """Completes encoded prompts. `reserved` is the memory in use on each device, `params` included."""
        if fixed := sampling.keys() & _NOT_PER_CALL:
            raise ConfigError(f"{fixed.pop()} cannot be set for one call of generate.")
        if unknown := sampling.keys() - RolloutConfig.model_fields.keys():
            key = next(iter(unknown))
            known = [name for name in RolloutConfig.model_fields if name not in _NOT_PER_CALL]
            raise ConfigError(f"generate has no argument {key}. {suggest(key, known)}")
        if not isinstance(seed, int | np.integer):
            raise ConfigError(f"seed is {seed!r}; it should be a whole number.")
        config = checked(RolloutConfig, "", **{"group_size": 1} | sampling, prompts=len(prompts))
        step = step_with(SamplingParams.of(config))
        key_seed = int(seed) % 2**32
        spec = step.inference_model.model.spec
        check_stop_ids(config.stop_ids, spec.vocab_size, "stop_ids")
        spec.rope.check_length(max(map(len, prompts)) + config.max_new_tokens, "A prompt with its completion")
        encoder = self._encoder(None) if self._saved.has_tokenizer or config.stop_strings else None
        stops = StopCriteria.of(config, encoder or self._saved)
        width = bucket_length(max(map(len, prompts)))
        sizes = choose_sizes(step.inference_model, config, width, self._mesh, Device.local(), reserved)
        engine = Engine(step, params, self._mesh, stops, sizes)
        batch = engine.generate(prompts, jax.random.key(key_seed))
        texts = encoder.decode(batch.completion_ids, stops.ids) if encoder else [""] * len(batch.lengths)

        completions = []
        for episode, ids in enumerate(batch.completion_ids):
            insertions: tuple[int, ...] = ()
            if batch.turns is not None:
                first_turn = batch.turns[episode][0]
                insertions = tuple(map(int, np.flatnonzero(first_turn.choices["insertions"])))
            log_probs = batch.sampler_log_probs[episode, : len(ids)].tolist()
            completions.append(Completion(texts[episode], ids, log_probs, bool(batch.truncated[episode]), insertions))
        return completions

    def _encode(self, prompt: Any, place: str, chat_template: bool | None) -> list[int]:
        columns = dict(prompt) if isinstance(prompt, dict) else {"prompt": prompt}
        if "prompt" not in columns or columns.keys() - {"prompt", "images", "videos"}:
            raise DataError(f"{place} has the keys {list(columns)}; a dict should have prompt, and images or videos.")
        prompt = columns.pop("prompt")
        is_chat = isinstance(prompt, list) and any(isinstance(item, dict) for item in prompt)
        if columns or isinstance(prompt, str) or is_chat:
            encoder = self._encoder(chat_template)
            row = Row(checked_prompt(prompt, place), columns, place)
            encoder.check(row)
            return encoder.encode(row)
        ids = np.asarray(prompt, object).tolist()
        vocab = self._saved.spec.vocab_size

        def is_token_id(value: Any) -> bool:
            return isinstance(value, int | np.integer) and 0 <= int(value) < vocab

        if not (isinstance(ids, list) and ids and all(map(is_token_id, ids))):
            raise DataError(f"{place} should be text, chat messages, or a list of token ids from 0 to {vocab - 1}.")
        return list(map(int, ids))

    def _encoder(self, chat_template: bool | None) -> PromptEncoder:
        if chat_template not in self._encoders:
            switch = "Turn the template off (chat_template=False, or --no-chat-template)"
            self._encoders[chat_template] = PromptEncoder(self._saved, chat_template, switch)
        return self._encoders[chat_template]

"""A model that only samples, fed with weights by a trainer outside jaxrl. Its interface is FastDeploy's."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import jax
import numpy as np
import pydantic

from jaxrl.data.encoder import Encoder
from jaxrl.data.rows import Messages, Row, checked_prompt
from jaxrl.errors import ConfigError, DataError, ModelError
from jaxrl.models.decoder import Decoder, parameter_shapes
from jaxrl.models.tuning import Params, by_path
from jaxrl.rollout.config import DraftConfig, RolloutConfig
from jaxrl.rollout.sampler import sample
from jaxrl.rollout.sampling import Sampling
from jaxrl.rollout.served import Served
from jaxrl.rollout.sizes import choose_sizes, width_class
from jaxrl.rollout.speculation import step_for
from jaxrl.rollout.stops import Stops
from jaxrl.settings import first_problem
from jaxrl.sharding.devices import Device, prepare_runtime
from jaxrl.sharding.mesh import MeshConfig, make_mesh
from jaxrl.sharding.rules import bytes_per_device, path_name
from jaxrl.weights.fastdeploy import FastDeployNames, Naming, ungrouped
from jaxrl.weights.lazy import Lazy
from jaxrl.weights.names import Leaves, checkpoint_table, draft_prefix
from jaxrl.weights.reading import in_type, leaves_of, to_devices
from jaxrl.weights.saved_model import SavedModel


@dataclasses.dataclass(frozen=True)
class Completion:
    text: str
    """Empty if the model has no tokenizer."""
    token_ids: list[int]
    log_probs: list[float]
    """At the sampling temperature, before any filter."""
    truncated: bool


class RolloutModel:
    """Holds weights in the sampler's form, and samples from them. It starts with none.

    Args:
        path: A Hub id or a folder. It needs only `config.json`, and a tokenizer to take text.
        dtype: "float32", "bfloat16" or "auto".
        quantization: "wint8" holds projections and experts in eight bits.
        draft_tokens: Above 0, the model's multi-token-prediction head is held too, and drafts this many tokens a step.
        draft_quantization: "wint8" or None, for the head alone; by default as the model.
        tensor_parallel_size: Devices that share the model; by default all.
        naming: FastDeploy's "current" names, or its "older" ones.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        dtype: str = "auto",
        quantization: Literal["wint8"] | None = None,
        draft_tokens: int = 0,
        draft_quantization: Literal["wint8", "same"] | None = "same",
        tensor_parallel_size: int | None = None,
        naming: Naming = "current",
    ):
        prepare_runtime()
        rollout = _settings(RolloutConfig, quantization=quantization)
        draft = _settings(DraftConfig, "draft_", tokens=draft_tokens, quantization=draft_quantization)
        self._path, self._saved, self._device = path, SavedModel.open(path, weights=False), Device.at_hand()
        if draft.tokens and not self._saved.spec.draft:
            raise ModelError(f"draft_tokens is {draft.tokens}, but {path} has no multi-token-prediction head.")
        if naming == "older" and quantization:
            raise ConfigError("FastDeploy's older names have none for quantised weights.")
        self._mesh = make_mesh(MeshConfig(fsdp=-1, tensor=tensor_parallel_size or jax.device_count()))
        self._naming, self._dtype, self._settings = naming, self._device.compute_type(dtype), (rollout, draft)
        self._params: Params | None = None
        self._encoders: dict[bool | None, Encoder] = {}
        self._describe(self._saved)

    def _describe(self, saved: SavedModel) -> None:
        rollout, draft = self._settings
        spec = saved.spec if draft.tokens else dataclasses.replace(saved.spec, draft=None)
        omits_head = self._naming == "older" and bool(saved.config.get("weight_sharing"))
        self._names = FastDeployNames(saved.family, spec, self._naming, omits_head)
        self._served = Served.of(Decoder(spec, self._dtype), rollout, draft)

    def load_weights(
        self,
        weights: Iterable[tuple[str, Any]] | None = None,
        *,
        names: Literal["checkpoint", "training", "inference"] = "checkpoint",
        grouped_qkv: bool = False,
    ) -> None:
        """Replaces all weights or, if a tensor is missing, unknown or misshapen, raises and replaces none.

        Args:
            weights: Pairs of a name and a NumPy or JAX array; by default those saved at the model's path.
            names: "checkpoint" tensors are Hugging Face's, `[out, in]`, with projections split or fused. "training"
                ones are the values of `get_name_mappings_to_training`, and "inference" ones its keys; both `[in, out]`.
            grouped_qkv: Whether a fused `qkv_proj` is ordered by KV head, as in PaddleFormers.
        """
        if weights is None:
            saved = SavedModel.open(self._path)
            if self._served.draft_tokens and not saved.spec.draft:
                raise ModelError(
                    f"draft_tokens is set, but the files of {self._path} hold no multi-token-prediction head."
                )
            leaves = leaves_of(saved)
            self._describe(saved)
        else:
            leaves = self._gather(weights, names, grouped_qkv)
        served = self._served

        def finish(path: str, leaf: jax.Array) -> Any:
            return served.quantised_leaf(leaf, path, self._mesh) if served.quantises(path) else leaf

        params = to_devices(
            in_type(leaves, self._dtype), served.model.spec, self._mesh, for_sampling=True, finish=finish
        )
        self._params = jax.block_until_ready(params)

    def _gather(self, weights: Iterable[tuple[str, Any]], names: str, grouped_qkv: bool) -> Leaves:
        spec, tensors = self._served.model.spec, dict[str, Lazy]()
        if names not in ("checkpoint", "training", "inference"):
            raise ConfigError(f"names is {names!r}; it should be 'checkpoint', 'training' or 'inference'.")
        for name, given in weights.items() if hasattr(weights, "items") else weights:
            if name in tensors:
                raise ModelError(f"{name} is given twice.")
            # A trainer may reuse its buffer for the next tensor, or change it after this call.
            tensors[name] = tensor = Lazy.of(np.array(np.asarray(given)))
            if not jax.numpy.issubdtype(tensor.dtype, np.floating):
                raise ModelError(f"{name} is {tensor.dtype}. Give weights as floats; they are quantised here.")
            if grouped_qkv and "qkv_proj" in name:
                tensors[name] = ungrouped(tensor, spec.layers[0], axis=0 if names == "checkpoint" else -1)
        if self._saved.spec.draft and not spec.draft:
            tensors = {name: it for name, it in tensors.items() if not name.startswith(draft_prefix(spec))}
        table = {"training": self._names.training_table, "inference": self._names.table}.get(names)
        table = table or checkpoint_table(self._saved.family, spec)
        return table.gather(tensors, by_path(parameter_shapes(spec)), f"These {names} tensors do not fit {self._path}")

    def state_dict(self) -> dict[str, np.ndarray]:
        """Returns a copy of every tensor under its inference name, with the scales of those that are quantised."""
        leaves = {path_name(path): Lazy.of(leaf) for path, leaf in jax.tree.leaves_with_path(self._loaded())}
        return {name: np.ascontiguousarray(tensor[:]) for name, tensor in self._names.export(leaves).items()}

    def get_name_mappings_to_training(self, trainer_degree: int | None = None) -> dict[str, str | list[str]]:
        """Maps each inference name to a training name, or to those that are stacked on a new first axis.

        `trainer_degree` changes only the numbering of experts that come in several modalities; a text model has one.
        """
        if trainer_degree is not None and trainer_degree < 0:
            raise ConfigError(f"trainer_degree is {trainer_degree}; it should be a number of devices, or None.")
        return {tensor.stored.name: tensor.training for tensor in self._names.tensors() if tensor.training}

    def get_quantization_infer_keys(self) -> list[str]:
        """Returns the inference names of the weights that have a scale."""
        return [entry.name for entry in self._names.table.written if self._served.quantises(entry.paths[0])]

    def generate(
        self,
        prompts: Sequence[str | Messages | Sequence[int]],
        *,
        seed: int = 0,
        chat_template: bool | None = None,
        **sampling: Any,
    ) -> list[Completion]:
        """Returns `group_size` completions for each prompt, in order.

        Args:
            prompts: Each is text, chat messages or token ids.
            seed: The same seed gives the same samples.
            chat_template: Whether text goes through the model's chat template; by default it does if there is one.
            sampling: Keys of the config's `rollout` section, such as `max_new_tokens`. `group_size` is 1 by default.
        """
        if isinstance(prompts, str) or not len(prompts):
            raise DataError("prompts should be a list of texts, of conversations or of lists of token ids.")
        if fixed := sampling.keys() & {"prompts", "quantization", "routing_replay"}:
            raise ConfigError(f"{fixed.pop()} cannot be set for one call of generate.")
        params, config = (
            self._loaded(),
            _settings(RolloutConfig, "", **{"group_size": 1} | sampling, prompts=len(prompts)),
        )
        ids = [self._ids(prompt, f"Prompt {number}", chat_template) for number, prompt in enumerate(prompts, 1)]
        encoder = self._encoder(chat_template) if self._saved.has_tokenizer or config.stop_strings else None
        own_stops = () if config.ignore_eos else self._saved.stop_ids | set(config.stop_ids)
        stops = Stops.of(config, encoder) if encoder else Stops(own_stops)
        served, width = self._served, width_class(max(map(len, ids)))
        sizes = choose_sizes(served, config, width, self._mesh, self._device, bytes_per_device(params))
        step = step_for(served, Sampling.of(config))
        rollout = sample(step, sizes, self._mesh, params, ids, key=jax.random.key(seed % 2**32), stops=stops)
        texts = encoder.decode(rollout.completions, stops.ids) if encoder else [""] * len(rollout.length)
        return [
            Completion(text, tokens, log_probs[: len(tokens)].tolist(), bool(truncated))
            for text, tokens, log_probs, truncated in zip(
                texts, rollout.completions, rollout.log_probs, rollout.truncated, strict=True
            )
        ]

    def _ids(self, prompt: Any, place: str, chat_template: bool | None) -> list[int]:
        if isinstance(prompt, str) or not len(prompt) or isinstance(prompt[0], dict):
            encoder, row = self._encoder(chat_template), Row(checked_prompt(prompt, place), {}, place)
            encoder.check(row)
            return encoder.encode(row)
        ids, vocab = np.asarray(prompt), self._saved.spec.vocab_size
        if ids.ndim != 1 or not np.issubdtype(ids.dtype, np.integer) or not 0 <= ids.min() <= ids.max() < vocab:
            raise DataError(f"{place} should be text, chat messages, or token ids from 0 to {vocab - 1}.")
        return ids.tolist()

    def _encoder(self, chat_template: bool | None) -> Encoder:
        if chat_template not in self._encoders:
            switch = "Turn the template off (chat_template=False, or --no-chat-template)"
            self._encoders[chat_template] = Encoder(self._saved, chat_template, switch)
        return self._encoders[chat_template]

    def _loaded(self) -> Params:
        if self._params is None:
            raise ModelError("This RolloutModel has no weights yet. Call load_weights first.")
        return self._params


def _settings(kind: Any, prefix: str = "", /, **values: Any) -> Any:
    try:
        return kind(**values)
    except pydantic.ValidationError as error:
        raise ConfigError(f"{prefix}{' '.join(first_problem(error))}.") from None

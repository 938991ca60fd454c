"""Defines `RolloutModel`, which only samples, with weights from a trainer outside jaxrl. Its API is FastDeploy's."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import jax
import numpy as np

from jaxrl.data.rows import Messages
from jaxrl.display import ReprMixin
from jaxrl.errors import ConfigError, ModelError
from jaxrl.models.decoder import Decoder, parameter_shapes
from jaxrl.models.families import FAMILIES
from jaxrl.models.trainable import Params, by_path
from jaxrl.rollout.config import DraftConfig, RolloutConfig
from jaxrl.rollout.generation import Completion, TextGenerator
from jaxrl.rollout.inference_model import InferenceModel
from jaxrl.rollout.speculation import step_for
from jaxrl.settings import checked
from jaxrl.sharding.devices import Device, prepare_runtime
from jaxrl.sharding.mesh import MeshConfig, make_mesh
from jaxrl.sharding.rules import path_name
from jaxrl.weights.fastdeploy import FastDeployNames, Naming, ungrouped
from jaxrl.weights.lazy import LazyTensor
from jaxrl.weights.loader import in_type, lazy_params, to_devices
from jaxrl.weights.mapping import Leaves, checkpoint_table, has_transposed_experts
from jaxrl.weights.saved_model import SavedModel


class RolloutModel(ReprMixin):
    """Holds weights in the engine's layout, and samples from them. It starts with none.

    Args:
        path: A Hub id or a folder. It needs only `config.json`, and a tokenizer to take text.
        dtype: "float32", "bfloat16" or "auto", which is float32 on any CPU.
        quantization: "wint8" holds projections and experts in eight bits.
        draft_tokens: Above 0, the model's multi-token-prediction head is held too, and drafts this many tokens a step.
        draft_path: The head's own folder or Hub id, for `load_weights()` without pairs.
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
        draft_path: str | os.PathLike[str] | None = None,
        draft_quantization: Literal["wint8", "same"] | None = "same",
        tensor_parallel_size: int | None = None,
        naming: Naming = "current",
    ):
        prepare_runtime()
        rollout = checked(RolloutConfig, quantization=quantization)
        draft_path = draft_path and os.fspath(draft_path)
        draft = checked(DraftConfig, "draft_", tokens=draft_tokens, path=draft_path, quantization=draft_quantization)
        devices = jax.device_count()
        if tensor_parallel_size is not None and (tensor_parallel_size < 1 or devices % tensor_parallel_size):
            raise ConfigError(
                f"tensor_parallel_size is {tensor_parallel_size}; it should divide the {devices} devices."
            )
        if not draft.tokens and draft != DraftConfig():
            raise ConfigError("draft_path and draft_quantization cannot apply without draft_tokens.")
        if naming == "older" and quantization:
            raise ConfigError("FastDeploy's older names have none for quantised weights.")
        self._path = path
        self._naming = naming
        self._rollout = rollout
        self._draft = draft
        self._dtype = Device.local().loading_type(dtype)
        self._mesh = make_mesh(MeshConfig(tensor=tensor_parallel_size or devices))
        self._saved, self._names, self._inference_model = self._open(weights=False)
        self._generator = TextGenerator(self._saved, self._mesh)
        self._params: Params | None = None

    def _open(self, *, weights: bool) -> tuple[SavedModel, FastDeployNames, InferenceModel]:
        saved = SavedModel.open(self._path, weights=weights)
        draft = self._draft
        if draft.path:
            saved = saved.with_draft_from(draft.path)
        if draft.tokens and not saved.spec.draft:
            raise ModelError(f"draft_tokens is {draft.tokens}, but {self._path} has no multi-token-prediction head.")
        spec = saved.spec if draft.tokens else dataclasses.replace(saved.spec, draft=None)
        omits_head = self._naming == "older" and bool(saved.config.get("weight_sharing"))
        names = FastDeployNames(saved.family, spec, self._naming, omits_head)
        return saved, names, InferenceModel.of(Decoder(spec, self._dtype), self._rollout, draft)

    def load_weights(
        self,
        weights: Iterable[tuple[str, Any]] | None = None,
        *,
        names: Literal["checkpoint", "training", "inference"] = "checkpoint",
        grouped_qkv: bool = False,
        trainer_degree: int | None = None,
    ) -> None:
        """Replaces all weights or, if a tensor is missing, unknown or misshapen, raises and replaces none.

        Args:
            weights: Pairs of a name and a NumPy, JAX or PyTorch array; by default those saved with the model.
            names: "checkpoint" tensors are Hugging Face's, `[out, in]`, with projections split or fused. "training"
                ones are the values of `get_name_mappings_to_training`, and "inference" ones its keys; both `[in, out]`.
            grouped_qkv: Whether a fused `qkv_proj` is ordered by KV head, as in PaddleFormers.
            trainer_degree: For "training" names, as in `get_name_mappings_to_training`.
        """
        if weights is None and (names != "checkpoint" or grouped_qkv):
            raise ConfigError("names and grouped_qkv describe the pairs given to load_weights, and there are none.")
        if trainer_degree is not None and names != "training":
            raise ConfigError("trainer_degree applies only to names='training'.")
        if weights is None:
            # The files may show a head of their own where config.json says that it is tied.
            saved, naming, inference_model = self._open(weights=True)
            leaves = lazy_params(saved)
        else:
            saved = self._saved
            naming = self._names
            inference_model = self._inference_model
            leaves = self._gather(_on_host(weights), names, grouped_qkv, trainer_degree)

        def quantise(path: str, leaf: jax.Array) -> Any:
            return inference_model.quantised_leaf(leaf, path, self._mesh) if inference_model.quantises(path) else leaf

        params = to_devices(
            in_type(leaves, self._dtype), inference_model.model.spec, self._mesh, for_sampling=True, finish=quantise
        )
        self._params = jax.block_until_ready(params)
        self._saved = saved
        self._names = naming
        self._inference_model = inference_model

    def _gather(
        self, tensors: dict[str, LazyTensor], names: str, grouped_qkv: bool, trainer_degree: int | None
    ) -> Leaves:
        """Returns the model's parameters from tensors that follow the naming scheme `names`."""
        spec = self._inference_model.model.spec
        saved = self._saved
        family = FAMILIES[saved.family.model_type]
        if has_transposed_experts(family, spec, tensors):
            family = family.with_transposed_experts()
        tables = {
            "checkpoint": lambda spec: checkpoint_table(family, spec),
            "training": lambda spec: dataclasses.replace(self._for_trainer(trainer_degree), spec=spec).training_table,
            "inference": lambda spec: dataclasses.replace(self._names, spec=spec).table,
        }
        if names not in tables:
            raise ConfigError(f"names is {names!r}; it should be 'checkpoint', 'training' or 'inference'.")
        if grouped_qkv:
            fused = [name for name in tensors if "qkv_proj" in name]
            if not fused:
                raise ConfigError("grouped_qkv cannot apply: no tensor is a fused qkv_proj.")
            axis = 0 if names == "checkpoint" else -1
            tensors = tensors | {name: ungrouped(tensors[name], spec.layers[0], axis) for name in fused}
        # A draft head that the model declares is known, even where it is not used.
        table = tables[names](spec)
        with_head = tables[names](saved.spec)
        unused = with_head.names - table.names
        tensors = {name: tensor for name, tensor in tensors.items() if name not in unused}
        return table.gather(tensors, by_path(parameter_shapes(spec)), f"These {names} tensors do not fit {self._path}")

    def state_dict(self) -> dict[str, np.ndarray]:
        """Returns a copy of every tensor under its inference name, with the scales of those that are quantised."""
        leaves = {path_name(path): LazyTensor.of(leaf) for path, leaf in jax.tree.leaves_with_path(self._loaded())}
        return {name: np.asarray(tensor[:], order="C") for name, tensor in self._names.export(leaves).items()}

    def get_name_mappings_to_training(self, trainer_degree: int | None = None) -> dict[str, str | list[str]]:
        """Maps each inference name to a training name, or to those that are stacked on a new first axis.

        `trainer_degree` changes only the numbering of experts that come in two modalities, as ERNIE 4.5 VL's do. By
        default it is `tensor_parallel_size`.
        """
        tensors = self._for_trainer(trainer_degree).tensors()
        return {tensor.stored.name: tensor.training for tensor in tensors if tensor.training}

    def _for_trainer(self, trainer_degree: int | None) -> FastDeployNames:
        if trainer_degree is not None and trainer_degree < 0:
            raise ConfigError(f"trainer_degree is {trainer_degree}; it should be a number of devices, or None.")
        return dataclasses.replace(self._names, trainer_ranks=trainer_degree or self._mesh.shape["tensor"])

    def get_quantization_infer_keys(self) -> list[str]:
        """Returns the inference names of the weights that have a scale."""
        return [entry.name for entry in self._names.table.written if self._inference_model.quantises(entry.paths[0])]

    def generate(
        self,
        prompts: Sequence[str | Messages | Sequence[int] | dict[str, Any]],
        *,
        seed: int = 0,
        chat_template: bool | None = None,
        **sampling: Any,
    ) -> list[Completion]:
        """Returns `group_size` completions for each prompt, in order.

        Args:
            prompts: Each is text, chat messages or token ids, or a dict such as `{"prompt": text, "images": [file]}`.
            seed: The same seed gives the same samples.
            chat_template: Whether text goes through the model's chat template; by default it does if there is one.
            sampling: Keys of the config's `rollout` section, such as `max_new_tokens`. `group_size` is 1 by default.
        """
        step_with = functools.partial(step_for, self._inference_model)
        return self._generator.generate(step_with, self._loaded(), prompts, seed, chat_template, sampling)

    def _facts(self) -> dict[str, Any]:
        weights = "none yet" if self._params is None else self._rollout.quantization or "loaded"
        return {"model": os.fspath(self._path), **self._inference_model.model.facts(), "weights": weights}

    def _loaded(self) -> Params:
        if self._params is None:
            raise ModelError("This RolloutModel has no weights yet. Call load_weights first.")
        return self._params


def _on_host(weights: Any) -> dict[str, LazyTensor]:
    """Copies pairs of a name and an array, or a dict of them, to the host."""
    if isinstance(weights, str | os.PathLike):
        raise ModelError("load_weights takes pairs of a name and an array. For a folder, make a RolloutModel of it.")
    tensors: dict[str, LazyTensor] = {}
    pairs = weights.items() if hasattr(weights, "items") else weights
    for name, array in pairs:
        if name in tensors:
            raise ModelError(f"{name} is given twice.")
        if hasattr(array, "detach"):
            # NumPy takes no bfloat16 from PyTorch.
            array = (array.float() if array.is_floating_point() else array).detach().cpu()
        # A trainer may reuse its buffer for the next tensor.
        tensor = LazyTensor.of(np.asarray(array).copy())
        if not jax.numpy.issubdtype(tensor.dtype, np.floating):
            raise ModelError(f"{name} is {tensor.dtype}. Give weights as floats; they are quantised here.")
        tensors[name] = tensor
    return tensors

"""Describes a model as the engine runs it: the layout of its weights, its KV caches, and what it records."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxrl.kernels.quantised import Int8
from jaxrl.models.decoder import Decoder, parameter_shapes, weight_shapes
from jaxrl.models.layers.linear import FUSED
from jaxrl.models.spec import LayerSpec, ModelSpec
from jaxrl.models.trainable import Params, SplitParams, by_path, from_paths, is_draft, is_layers_matrix
from jaxrl.rollout.config import DraftConfig, RolloutConfig
from jaxrl.sharding.devices import oom_hint
from jaxrl.sharding.mesh import AnyMesh
from jaxrl.sharding.rules import bytes_per_device, parameter_shardings, placed


@dataclasses.dataclass(frozen=True)
class InferenceModel:
    """A decoder with the engine's options: int8, a draft head, routing records and fused projections."""

    model: Decoder
    int8: bool = False
    draft_tokens: int = 0
    draft_int8: bool = False
    records_routing: bool = False
    fuses: bool = False
    """Whether projections of one input are stacked into one matrix, so that a token takes fewer kernels."""
    support_width: int = 0
    """For mask replay, the most ids that are recorded of the set that a token is drawn from."""

    @classmethod
    def of(
        cls, model: Decoder, rollout: RolloutConfig, draft: DraftConfig, *, may_fuse: bool = False
    ) -> "InferenceModel":
        draft_scheme = rollout.quantization if draft.quantization == "same" else draft.quantization
        # The stacked copy takes the room of the gradient, so only where all weights have one.
        fuses = may_fuse and not model.tuning.is_partial and not rollout.quantization
        return cls(model, bool(rollout.quantization), draft.tokens, bool(draft_scheme), rollout.routing_replay, fuses)

    @property
    def cached_layers(self) -> tuple[LayerSpec, ...]:
        spec = self.model.spec
        return (*spec.layers, spec.draft) if self.draft_tokens and spec.draft else spec.layers

    @property
    def tokens_per_slot(self) -> int:
        """The most places in an episode's pages that one step writes to."""
        return self.draft_tokens + 1

    def stream_width(self, config: RolloutConfig, longest_context: int) -> int:
        """Returns the room that an episode needs for its `stream`. `longest_context` is 0 for single turns."""
        return longest_context + config.max_new_tokens if longest_context else 0

    def extra_fields(self, array: Callable[..., Any], actions: int) -> dict[str, Any]:
        """Returns the optional fields of `Sequences` that this model's step uses. `array` takes one episode's shape."""
        return {}

    @property
    def routing_shape(self) -> tuple[int, int]:
        """The shape of a token's record of routing: the experts that it chose in each MoE layer."""
        mixtures = self.model.spec.mixtures
        return (len(mixtures), mixtures[0].top_k) if self.records_routing else (0, 0)

    def shapes(self, mesh: AnyMesh) -> Params:
        """Returns the shapes and shardings of the engine's parameters."""
        return placed(_shapes(self), mesh, for_sampling=True)

    def params(self, weights: SplitParams, mesh: Mesh) -> Params:
        """Returns the engine's parameters from the trainer's. A leaf already in the engine's layout is not copied."""
        leaves = self._used_leaves(weights.whole)
        changed = from_paths({path: leaves[path] for path in self._copied_paths(mesh)})
        with oom_hint("making the engine's weights", "raise mesh.tensor"):
            converted = by_path(_converted(self, mesh, changed)) if changed else {}
        unfused = {path: leaf for path, leaf in leaves.items() if not self._fused_path(path)}
        return from_paths(unfused | converted)

    def quantised_leaf(self, leaf: jax.Array, path: str, mesh: Mesh) -> Int8:
        # Under the first layer's name, so that like layers share a program.
        path = re.sub(r"layer_\d+", "layer_0", path)
        return by_path(_converted(self, mesh, from_paths({path: leaf})))[path]

    def copied_bytes(self, mesh: AnyMesh) -> int:
        """Returns the memory on each device that `params` takes beyond the trainer's weights."""
        shapes = by_path(self.shapes(mesh))
        engine_paths = {self._fused_path(path) or path for path in self._copied_paths(mesh)}
        return bytes_per_device([shapes[path] for path in engine_paths])

    def quantises(self, path: str) -> bool:
        return is_layers_matrix(path) and (self.draft_int8 if is_draft(path) else self.int8)

    def _used_leaves(self, params: Params) -> dict[str, Any]:
        return {path: leaf for path, leaf in by_path(params).items() if self.draft_tokens or not is_draft(path)}

    def _copied_paths(self, mesh: AnyMesh) -> list[str]:
        """Returns the leaves that the engine cannot share with the trainer: quantised, fused or gathered ones."""
        weights = weight_shapes(self.model)
        in_trainer = by_path(placed(weights.trained, mesh, for_sampling=False))
        in_engine = by_path(placed(weights.trained, mesh, for_sampling=True))
        gathered = {
            path for path, leaf in in_trainer.items() if bytes_per_device(leaf) != bytes_per_device(in_engine[path])
        }
        used = self._used_leaves(weights.whole)
        return [path for path in used if self.quantises(path) or self._fused_path(path) or path in gathered]

    def _fused_path(self, path: str) -> str | None:
        """Returns the path of the stack that this leaf becomes part of, if any."""
        found = re.fullmatch(r"(layer_\d+/(?:attention|mlp|mlp/shared))/(\w+)/(weight|bias)", path)
        if not (self.fuses and found):
            return None
        module, projection, kind = found.groups()
        for name, parts in FUSED.items():
            # A layer may lack its keys' or values' projection.
            if projection in parts and f"{module}/{parts[-1]}/{kind}" in _paths(self.model.spec):
                return f"{module}/{name}/{kind}"
        return None

    def _in_engine_layout(self, params: Params) -> Params:
        leaves = self._used_leaves(params)
        converted = {}
        for path, leaf in leaves.items():
            fused = self._fused_path(path)
            if fused is None:
                converted[path] = Int8.of(leaf) if self.quantises(path) else leaf
            elif fused not in converted:
                module, name, kind = fused.rsplit("/", 2)
                converted[fused] = jnp.concatenate([leaves[f"{module}/{part}/{kind}"] for part in FUSED[name]])
        return from_paths(converted)


@functools.lru_cache(maxsize=16)
def _paths(spec: ModelSpec) -> frozenset[str]:
    return frozenset(by_path(parameter_shapes(spec)))


@functools.lru_cache(maxsize=16)
def _shapes(inference_model: InferenceModel) -> Params:
    return jax.eval_shape(inference_model._in_engine_layout, weight_shapes(inference_model.model).whole)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _converted(inference_model: InferenceModel, mesh: Mesh, params: Params) -> Params:
    params = inference_model._in_engine_layout(params)
    return jax.lax.with_sharding_constraint(params, parameter_shardings(params, mesh, for_sampling=True))

"""Splits a model's weights into trained and frozen ones, and says how each is held. Paths are pytree paths."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import traverse_util

from jaxrl.kernels.quantised import NF4
from jaxrl.models.lora import merge_lora

Params = dict[str, Any]
CARRIED = "carried"
PER_LAYER = "per_layer"


def by_path(params: Params) -> dict[str, Any]:
    """Flattens parameters to `{path: leaf}`. A quantised matrix counts as one leaf."""
    return traverse_util.flatten_dict(params, sep="/")


def from_paths(leaves: Mapping[str, Any]) -> Params:
    return traverse_util.unflatten_dict(dict(leaves), sep="/")


def is_draft(path: str) -> bool:
    return path.startswith("draft/")


def is_carried(path: str) -> bool:
    """Whether this is one of `ModelSpec.carried`, which are never trained."""
    return path.startswith(f"{CARRIED}/")


def is_vision(path: str) -> bool:
    return path.startswith("vision_")


def tower_of(params: Params) -> Params:
    return {name: module for name, module in params.items() if is_vision(name)}


def is_router(path: str) -> bool:
    return "/router/" in path


def is_expert(path: str) -> bool:
    """Whether this belongs to a layer's routed experts."""
    return "/experts/" in path


def is_correction(path: str) -> bool:
    """Whether this is a router's correction bias, which is never trained."""
    return path.endswith("/correction")


def is_buffer(path: str) -> bool:
    """Whether the model computes with this leaf, but never trains it."""
    is_bound = path.endswith(("input_min", "input_max", "output_min", "output_max"))
    return is_correction(path) or is_bound or path.endswith(("/output_scale", "/std_bias", "/std_scale"))


def _is_delta_gate(path: str) -> bool:
    """Whether this small matrix sets how fast a gated delta net writes or forgets, where errors compound."""
    return path.endswith(("/beta/weight", "/time_step/weight", "/beta_time_step/weight"))


def is_layers_matrix(path: str) -> bool:
    """Whether this is a decoder layer's matrix, or stack of them, that may be quantised."""
    is_weight = path.startswith(("layer_", "draft/layer/")) and path.endswith("/weight")
    return is_weight and not (is_router(path) or _is_delta_gate(path))


def is_projection(path: str) -> bool:
    return is_layers_matrix(path) and not is_draft(path)


def can_be_adapted(path: str) -> bool:
    if is_vision(path):
        return path.endswith("/weight") and not path.startswith("vision_input/")
    if _is_delta_gate(path):
        return not is_draft(path)
    return is_projection(path)


def factor_paths(module: str) -> tuple[str, str]:
    """Returns the paths of an adapter's `a` and `b`.

    The experts' gate and up share their `a`, since transformers holds them as one matrix, which PEFT adapts whole.
    """
    owner = re.sub("/experts/(gate|up)$", "/experts/gate_up", module)
    return f"{owner}/adapter/a", f"{module}/adapter/b"


def stays_float32(path: str) -> bool:
    """Rounding would change a router's choices, and a gated delta net's decay, which compounds from token to token."""
    return is_router(path) or path.endswith(("/log_rate", "/step_bias"))


def held_type(path: str, dtype: Any) -> Any:
    """Returns the type to hold a leaf in, in a model of `dtype`."""
    return "float32" if stays_float32(path) else dtype


class SplitParams(NamedTuple):
    """A model's parameters, as a tree of trained ones and a tree of frozen ones."""

    trained: Params
    frozen: Params

    @property
    def whole(self) -> Params:
        return from_paths(by_path(self.trained) | by_path(self.frozen))


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainableSpec:
    """Which weights are trained, adapted or quantised.

    The default trains the whole model, but not its draft head. A checkpoint stores these fields by name.
    """

    frozen: tuple[str, ...] = ()
    adapted: tuple[str, ...] = ()
    """The projections that have an adapter. With any, the layers' own weights are all frozen."""
    rank: int = 0
    alpha: float = 0.0
    dropout: float = 0.0
    four_bit: bool = False
    trains_draft: bool = False

    @property
    def is_partial(self) -> bool:
        return bool(self.frozen or self.adapted)

    def shapes(self, base: Params, dtype: str) -> SplitParams:
        """Returns the shapes of the weights as a model computes with them, from those of the untuned model."""
        trained = {}
        frozen = {}
        leaves = by_path(base)
        for path, leaf in leaves.items():
            shape = jax.ShapeDtypeStruct(leaf.shape, held_type(path, dtype))
            if self._trains(path):
                trained[path] = shape
            elif self.four_bit and is_projection(path):
                frozen[path] = jax.eval_shape(NF4.of, shape)
            else:
                frozen[path] = shape
        for module in self.adapted:
            *stack, outputs, inputs = leaves[f"{module}/weight"].shape
            a, b = factor_paths(module)
            trained[a] = jax.ShapeDtypeStruct((*stack, self.rank, inputs), dtype)
            trained[b] = jax.ShapeDtypeStruct((*stack, outputs, self.rank), dtype)
            frozen[f"{module}/adapter/scale"] = jax.ShapeDtypeStruct((), jnp.float32)
        return SplitParams(from_paths(trained), from_paths(frozen))

    def _trains(self, path: str) -> bool:
        if is_buffer(path) or is_carried(path):
            return False
        if is_draft(path):
            return self.trains_draft
        return path == "score/weight" or not (self.adapted or path in self.frozen)

    def changes(self, path: str) -> bool:
        """Whether a frozen leaf is quantised or adapted."""
        return (self.four_bit and is_projection(path)) or path.removesuffix("/weight") in self.adapted

    def merged(self, path: str, base: Any, trained: Mapping[str, Any]) -> jax.Array:
        """Returns one leaf of the ordinary model that computes what the tuned one does. `trained` is by path."""
        if self.four_bit and is_projection(path) and not isinstance(base, NF4):
            base = NF4.of(base)
        weight = _expand(base, "float32") if isinstance(base, NF4) else base
        a, b = factor_paths(path.removesuffix("/weight"))
        if b not in trained:
            return weight
        return merge_lora(weight, trained[a][:], trained[b][:], self.alpha / self.rank)


WHOLE_MODEL = TrainableSpec()
_expand = jax.jit(NF4.expand, static_argnums=1)

"""Defines MemGen's model: a frozen reasoner, a weaver that makes latents from its input, and a trigger that says when.

The reasoner's parameters keep their usual paths. The other two lie under `weaver` and `trigger`, each with a decoder
as its `body`. A body from the reasoner's own checkpoint holds only its adapters.
"""

import dataclasses
import functools
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl.config.memory import MemoryShape, Mode
from jaxrl.kernels.matmul import project
from jaxrl.models.decoder import Decoder, DecoderOutput, parameter_shapes
from jaxrl.models.layers.linear import Hidden
from jaxrl.models.spec import LayerSpec, ModelSpec
from jaxrl.models.trainable import Params, SplitParams, TrainableSpec, by_path, from_paths, held_type, is_draft
from jaxrl.models.vision.inputs import VisionFeatures

SubmodelName = Literal["weaver", "trigger"]
# Latents count down from here among the ids of a stream or a pack. Above is `NO_TARGET`.
FIRST_LATENT = -2


class Submodel(NamedTuple):
    """The decoder of the weaver or the trigger, and its adapters."""

    spec: ModelSpec
    tuning: TrainableSpec
    is_shared: bool
    """Whether it uses the reasoner's weights."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class MemorySpec:
    shape: MemoryShape
    weaver: Submodel
    trigger: Submodel | None
    """Only in the mode `learned`."""
    mode: Mode
    probability: float = 0.5
    trains: SubmodelName | None = None

    @property
    def parts(self) -> dict[SubmodelName, Submodel]:
        return {"weaver": self.weaver, "trigger": self.trigger} if self.trigger else {"weaver": self.weaver}

    @property
    def block(self) -> int:
        """The room for one insertion. Block 0 comes before a reply, and the others within it."""
        return max(self.shape.prompt_latents, self.shape.inference_latents if self.shape.max_insertions else 0)

    def latent_ids(self, block: Any, place: Any) -> Any:
        """Returns the negative ids that stand for the latents at `place` of `block`."""
        return FIRST_LATENT - (block * self.block + place)


class MemoryModel(Decoder):
    """The reasoner, as a `Decoder`, with methods that run its weaver and its trigger."""

    memory: MemorySpec = dataclasses.field(kw_only=True)

    @nn.nowrap
    def weight_shapes(self) -> SplitParams:
        frozen_shapes = {
            path: leaf.shape for path, leaf in by_path(parameter_shapes(self.spec)).items() if not is_draft(path)
        }
        trained_shapes: dict[str, Any] = {}
        for name, part in self.memory.parts.items():
            body = {} if part.is_shared else body_of(name, parameter_shapes(part.spec))
            frozen_shapes |= {f"{name}/body/{path}": leaf.shape for path, leaf in by_path(body).items()}
            if name == self.memory.trains:
                trained_shapes |= self.trainable_shapes(name)
            else:
                frozen_shapes |= self.trainable_shapes(name)

        def with_types(shapes: dict[str, Any]) -> dict[str, jax.ShapeDtypeStruct]:
            return {path: jax.ShapeDtypeStruct(shape, held_type(path, self.dtype)) for path, shape in shapes.items()}

        trained = with_types(trained_shapes)
        frozen = with_types(frozen_shapes)
        frozen |= dict.fromkeys(self.adapter_scales(), jax.ShapeDtypeStruct((), jnp.float32))
        frozen["is_delimiter"] = jax.ShapeDtypeStruct((self.spec.vocab_size,), bool)
        return SplitParams(from_paths(trained), from_paths(frozen))

    @nn.nowrap
    def trainable_shapes(self, name: SubmodelName) -> dict[str, tuple[int, ...]]:
        """Returns, by path, the shapes of what is trained and saved of the weaver or the trigger."""
        part = self.memory.parts[name]
        shape = self.memory.shape
        reasoner_width = self.spec.hidden_size
        adapters = part.tuning.shapes(parameter_shapes(part.spec), self.dtype).trained
        width = part.spec.hidden_size
        shapes = {f"body/{path}": leaf.shape for path, leaf in by_path(adapters).items()}
        affine = {"decision": (2, width)}
        if name == "weaver":
            affine = {"project_in": (width, reasoner_width), "project_out": (reasoner_width, width)}
            for kind, count in _query_counts(shape).items():
                norm = {"scale": (width,), "bias": (width,), "gain": ()} if shape.query_norm else {}
                shapes |= {f"{kind}/{leaf}": size for leaf, size in ({"queries": (count, width)} | norm).items()}
        for module, size in affine.items():
            shapes |= {f"{module}/weight": size, f"{module}/bias": size[:1]}
        return {f"{name}/{path}": size for path, size in shapes.items()}

    @nn.nowrap
    def adapter_scales(self) -> list[str]:
        return [
            f"{name}/body/{module}/adapter/scale"
            for name, part in self.memory.parts.items()
            for module in part.tuning.adapted
        ]

    @nn.nowrap
    def layers_in_a_pass(self) -> tuple[LayerSpec, ...]:
        memory = self.memory
        if memory.trains == "trigger" and memory.trigger:
            return memory.trigger.spec.layers
        return (*self.spec.layers, *memory.weaver.spec.layers)

    @nn.nowrap
    def fed(
        self, params: Params, ids: Int[Array, "packs tokens"], vision_features: VisionFeatures | None = None
    ) -> Hidden:
        """Returns the reasoner's input embeddings, with the features of images. A latent's place holds anything."""
        embeddings = self.embed(params, jnp.maximum(ids, 0))
        return vision_features.filled_in(embeddings) if vision_features else embeddings

    @nn.nowrap
    def affine(self, module: Params, inputs: Hidden) -> Hidden:
        return project(inputs, module["weight"].astype(self.dtype), self.dtype) + module["bias"].astype(self.dtype)

    @nn.nowrap
    def queries(self, params: Params, block: Int[Array, "*places"], place: Int[Array, "*places"]) -> Array:
        """Returns the weaver's input for the latent at each place of each block."""

        def table(module: Params) -> Float[Array, "block width"]:
            rows = module["queries"].astype(jnp.float32)
            if self.memory.shape.query_norm:
                rows = module["gain"] * (jax.nn.standardize(rows, epsilon=1e-5) * module["scale"] + module["bias"])
            return jnp.pad(rows, ((0, self.memory.block - len(rows)), (0, 0))).astype(self.dtype)

        tables = [table(params["weaver"][kind]) for kind in _query_counts(self.memory.shape)]
        return jnp.where((block == 0)[..., None], tables[0][place], tables[-1][place])

    @nn.nowrap
    def run_weaver(self, params: Params, inputs: Hidden, *rest: Any, **options: Any) -> DecoderOutput:
        return self._decoder("weaver").run(self._body(params, "weaver"), inputs, *rest, **options)

    @nn.nowrap
    def run_trigger(self, params: Params, ids: Int[Array, "packs tokens"], *rest: Any, **options: Any) -> DecoderOutput:
        """Runs the trigger. The output's `hidden` are the float32 logits of skipping and of inserting."""
        model = self._decoder("trigger")
        body = self._body(params, "trigger")
        output = model.run(body, model.embed(body, ids), *rest, **options)
        head = params["trigger"]["decision"]
        logits = project(output.hidden, head["weight"].astype(self.dtype), jnp.float32) + head["bias"]
        return output._replace(hidden=logits)

    @nn.nowrap
    def _decoder(self, name: SubmodelName) -> Decoder:
        return Decoder(self.memory.parts[name].spec, self.dtype, expert_kernel=self.expert_kernel, parent=None)

    @nn.nowrap
    def _body(self, params: Params, name: SubmodelName) -> Params:
        # A decoder expects both tables, though these bodies never use a head, nor the weaver an embedding.
        base = {"embed": params["embed"], "head": params["embed"]}
        if self.memory.parts[name].is_shared:
            base |= body_of(name, {key: params[key] for key in parameter_shapes(self.spec) if key in params})
        return from_paths(by_path(base) | by_path(params[name]["body"]))


def body_of(name: SubmodelName, params: Params) -> Params:
    """Returns the modules of a whole model that the weaver or the trigger uses."""
    used = ("layer_", "norm", "embed") if name == "trigger" else ("layer_", "norm")
    return {key: module for key, module in params.items() if key.startswith(used)}


@functools.cache
def _query_counts(shape: MemoryShape) -> dict[str, int]:
    counts = {"prompt": shape.prompt_latents, "inference": shape.inference_latents if shape.max_insertions else 0}
    return {kind: count for kind, count in counts.items() if count}

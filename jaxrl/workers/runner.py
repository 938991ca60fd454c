"""Passes of one network over packed episodes: for its outputs, and for the gradient of a loss on them."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.stages import Traced
from jaxtyping import Array, Bool, PRNGKeyArray

from jaxrl.data.batch import RolloutBatch, pad_to_width
from jaxrl.data.packing import PackedBatch, PackShape, blank_packs, micro_batches
from jaxrl.data.vision.media_tokens import MediaLayout, media_items_of
from jaxrl.losses.aggregation import weighted_sum
from jaxrl.models.decoder import Params, placed_weights
from jaxrl.models.lora import with_dropout
from jaxrl.models.trainable import SplitParams, tower_of
from jaxrl.models.vision.inputs import VisionFeatures
from jaxrl.rollout.vision_runner import Features, VisionRunner
from jaxrl.sharding.compilation import Program, pipelined, trace_zeros
from jaxrl.sharding.heap import HEAP
from jaxrl.sharding.mesh import AnyMesh
from jaxrl.sharding.multihost import fetch, own_packs, place_key
from jaxrl.sharding.rules import BATCH, gathered_along, per_device, shardings_of, stacked_along
from jaxrl.workers.policy import Critic, Policy
from jaxrl.workers.update_sizes import UpdateSizes

# From a network's outputs and a batch, to a micro-batch's share of "loss" and of any other metric. It is hashable.
Objective = Callable[[Any, Any], dict[str, Array]]
EpisodeMask = Bool[np.ndarray, "episodes"]


@dataclasses.dataclass(frozen=True)
class ModelRunner:
    """Weights are in the trainer's layout and the model's compute type."""

    network: Policy | Critic
    sizes: UpdateSizes
    mesh: AnyMesh

    def compute_outputs(self, weights: SplitParams, rollout: RolloutBatch) -> Callable[[], np.ndarray]:
        """Sets the devices to work, and returns a function that waits for each token's log-prob or value."""
        batches = self.batches(weights, rollout, rollout.lengths > 0)
        calls = ((np.ravel(it.episode), output_programs(self)[it.shape](weights, it)) for it, _ in batches)
        # Features are too large for all of a rollout's to wait on the devices.
        pending = list(map(jax.block_until_ready, pipelined(calls)) if self.network.model.spec.vision else calls)

        def finish() -> np.ndarray:
            outputs = np.zeros(rollout.token_ids.shape, np.float32)
            width = rollout.token_ids.shape[1]
            for episodes, rows in pending:
                outputs[episodes[episodes >= 0]] = fetch(rows)[:, :width][episodes >= 0]
            return np.where(rollout.mask, outputs, np.float32(0))

        return finish

    def pack(self, rollout: RolloutBatch, wanted: EpisodeMask) -> Iterator[PackedBatch]:
        # All hosts run the tower together, so each has to know where every picture goes.
        own: Any = range if self.network.model.spec.vision else functools.partial(own_packs, mesh=self.mesh)
        for packs in micro_batches(rollout.prompt_groups(wanted), self.sizes.shapes, own):
            yield self._with_routing(packs, rollout.routing)

    def batches(
        self, weights: SplitParams, rollout: RolloutBatch, wanted: EpisodeMask
    ) -> Iterator[tuple[PackedBatch, MediaLayout]]:
        """Yields the micro-batches with what the tower of `weights` sees in their pictures."""
        vision_runner = self.vision_runner(weights)
        size = rollout.group_size
        # All at once, which fills the tower's packs best.
        vision_runner.features(
            media_items_of([rollout.prompt_ids[group] for group in np.unique(np.flatnonzero(wanted) // size)])
        )
        for packs in self.pack(rollout, wanted):
            placement = MediaLayout(rollout.prompt_ids, np.asarray(packs.owner) // size, np.asarray(packs.positions))
            yield packs.replace(vision_features=vision_runner.vision_features(placement)), placement

    def vision_runner(self, weights: SplitParams) -> VisionRunner:
        assert isinstance(self.mesh, Mesh)
        return VisionRunner(self.network.model, weights, self.mesh, self.network.kernel)

    def _blank(self, shape: PackShape) -> PackedBatch:
        return self._with_routing(blank_packs(shape, self.network.model))

    def _with_routing(self, packs: PackedBatch, by_episode: np.ndarray | None = None) -> PackedBatch:
        if self.network.routing_shape is None:
            return packs
        routing = np.full((*packs.ids.shape, *self.network.routing_shape), -1, np.int16)
        for episode in np.unique(packs.owner[packs.owner >= 0]) if by_episode is not None else ():
            routing[packs.owner == episode] = by_episode[episode][packs.positions[packs.owner == episode]]  # type: ignore[index]
        return packs.replace(routing=routing)

    def zeros(self) -> Params:
        """Returns a gradient of zero."""
        return zeros_program(self)()

    @property
    def gradient_shapes(self) -> Params:
        return placed_weights(self.network.model, self.mesh, "float32").trained

    def trace_outputs(self, shape: PackShape) -> Traced:
        """Nothing is allocated."""

        def outputs(weights: SplitParams, packs: PackedBatch) -> Array:
            return jax.tree.leaves(self.network(weights.whole, packs, piece=self.sizes.piece(shape)))[0]

        weights = placed_weights(self.network.model, self.mesh)
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            return jax.jit(outputs).trace(weights, self._split(self._blank(shape)))

    def trace_gradient(self, objective: Objective, loss_inputs: Any, shape: PackShape) -> Traced:
        """Of `loss_inputs`, only the types and the shape of a row matter.

        The program returns the summed gradient, the metrics and, if the tower is trained, the gradient in the features.
        Along `sizes.local_axes` it takes whole weights, and each device adds to a sum of its own.
        """
        model = self.network.model
        whole = jax.NamedSharding(self.mesh, jax.P())
        axes = self.sizes.local_axes
        key = jax.ShapeDtypeStruct((), jax.eval_shape(jax.random.key, 0).dtype, sharding=whole)

        def add_gradient(
            weights: SplitParams, grads: Params, packs: PackedBatch, loss_inputs: Any, key: PRNGKeyArray
        ) -> tuple:
            def loss(trained: Params, vision_features: VisionFeatures | None) -> tuple[Array, dict[str, Array]]:
                params = SplitParams(trained, weights.frozen).whole
                seen = packs.replace(vision_features=vision_features)
                if model.tuning.dropout:
                    params = with_dropout(params, model.tuning.dropout, key, packs.ids, packs.positions)
                outputs, side = self.network(params, seen, piece=self.sizes.piece(shape), remat=self.sizes.remat)
                metrics = objective(outputs, loss_inputs)
                share = weighted_sum(1.0, loss_inputs.mask, loss_inputs.metric_weight)
                metrics |= {name: metrics.get(name, 0) + share * mean for name, mean in side.items()}
                return metrics["loss"], metrics

            (new, vision_grads), metrics = jax.grad(loss, (0, 1), has_aux=True, allow_int=True)(
                weights.trained, packs.vision_features
            )
            in_features = vision_grads.features if tower_of(grads) else None
            return jax.tree.map(jnp.add, grads, new), jax.lax.psum(metrics, axes), in_features

        weights = gathered_along(placed_weights(model, self.mesh), axes)
        grads = stacked_along(self.gradient_shapes, axes) if axes else self.gradient_shapes
        packs = self._blank(shape)
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            own = jax.P(axes)
            same = jax.P()
            local = per_device(add_gradient, (same, own, own, own, same), (own, same, own), axes)
            add = jax.jit(local, donate_argnums=1, out_shardings=(shardings_of(grads), whole, None))
            return add.trace(weights, grads, *self._split((packs, _rows_of(loss_inputs, packs))), key)

    def trace_local_start(self) -> Traced:
        """Returns a program that gathers the weights along `sizes.local_axes`, and gives each device a sum of zero."""
        weights = placed_weights(self.network.model, self.mesh).trained
        sums = stacked_along(self.gradient_shapes, self.sizes.local_axes)

        def start(weights: Params) -> tuple[Params, Params]:
            return weights, jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), sums)

        shardings = shardings_of((gathered_along(weights, self.sizes.local_axes), sums))
        return jax.jit(start, out_shardings=shardings).trace(weights)

    def trace_local_end(self) -> Traced:
        """Returns a program that adds the devices' own sums to a gradient."""

        def reduce(grads: Params, sums: Params) -> Params:
            return jax.tree.map(lambda grad, stack: grad + stack.sum(0), grads, sums)

        grads = self.gradient_shapes
        program = jax.jit(reduce, donate_argnums=0, out_shardings=shardings_of(grads))
        return program.trace(grads, stacked_along(grads, self.sizes.local_axes))

    def _split(self, arrays: Any) -> Any:
        split = jax.NamedSharding(self.mesh, BATCH)
        return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=split), arrays)


@dataclasses.dataclass(frozen=True)
class LossTerm:
    """One term of a minibatch's loss."""

    runner: ModelRunner
    objective: Objective
    rollout: RolloutBatch
    loss_inputs: Any
    """Arrays with a row for each episode, `mask` and `metric_weight` among them. A row of zeros adds nothing."""
    wanted: EpisodeMask
    """The episodes that go through the network."""

    def add_gradient(self, weights: SplitParams, grads: Params, key: PRNGKeyArray) -> tuple[Params, dict[str, float]]:
        """Adds to `grads`, which are float32 and are given up. Also returns the term's metrics."""
        loss_inputs = pad_to_width(self.loss_inputs, self.runner.sizes.shapes[0].completion_width)
        programs = gradient_programs(self.runner, self.objective, loss_inputs)
        shares = list[Any]()
        key = place_key(key, self.runner.mesh)
        feature_grads = Features()
        trained, sums = programs.start(weights.trained) if programs.start else (weights.trained, grads)
        gathered = weights._replace(trained=trained)
        for packs, placement in self.runner.batches(weights, self.rollout, self.wanted):
            sums, share, in_features = programs.add[packs.shape](
                gathered, sums, packs, _rows_of(loss_inputs, packs), key
            )
            if in_features is not None:
                fetched = fetch(in_features)
                for media_item, at in placement.media_items():
                    feature_grads[media_item] = feature_grads.get(media_item, 0) + fetched[at].astype(np.float32)
            jax.block_until_ready(shares[-1:] if packs.vision_features else None)
            shares.append(share)
            HEAP.trim_after(share)
        grads = programs.end(grads, sums) if programs.end else sums
        del trained, gathered, sums
        grads = self.runner.vision_runner(weights).add_gradient(grads, feature_grads) if feature_grads else grads
        shares = jax.device_get(shares)
        return grads, {name: sum(float(share[name]) for share in shares) for name in (shares[0] if shares else ())}


def _rows_of(loss_inputs: Any, packs: PackedBatch) -> Any:
    """Returns a row for each place in `packs.episode`, of zeros where the place is empty."""
    episodes = np.ravel(packs.episode)

    def rows(array: np.ndarray) -> np.ndarray:
        taken = array[episodes]
        taken[episodes < 0] = 0
        return taken

    return jax.tree.map(rows, loss_inputs)


class ProgramsByShape:
    """A program for each shape of micro-batch, compiled ahead so that no later step waits for one.

    A CPU compiles with the cores that it computes with, so there a shape starts only once one as large is in use.
    """

    def __init__(self, title: str, shapes: Sequence[PackShape], trace: Callable[[PackShape], Traced]):
        self._programs = {}
        for shape in shapes:
            ahead = jax.default_backend() != "cpu" or shape == min(shapes)
            size = f"{shape.packs:,} x {shape.tokens:,} tokens"
            self._programs[shape] = Program(f"{title} over {size}", trace(shape), ahead=ahead)

    def __getitem__(self, shape: PackShape) -> Program:
        for other, program in self._programs.items():
            if other < shape:
                program.start()
        return self._programs[shape]


class GradientPrograms(NamedTuple):
    add: ProgramsByShape
    start: Program | None
    end: Program | None
    """Both only where devices keep sums of their own."""


@functools.lru_cache(maxsize=32)
def output_programs(runner: ModelRunner) -> ProgramsByShape:
    return ProgramsByShape("a forward pass", runner.sizes.shapes, runner.trace_outputs)


def gradient_programs(runner: ModelRunner, objective: Objective, loss_inputs: Any) -> GradientPrograms:
    leaves, structure = jax.tree.flatten(pad_to_width(loss_inputs, runner.sizes.shapes[0].completion_width))
    return _gradient_programs(runner, objective, structure, tuple((leaf.shape[1:], leaf.dtype) for leaf in leaves))


@functools.lru_cache(maxsize=32)
def _gradient_programs(runner: ModelRunner, objective: Objective, structure: Any, rows: tuple) -> GradientPrograms:
    loss_inputs = jax.tree.unflatten(structure, [np.zeros((1, *shape), dtype) for shape, dtype in rows])
    add = ProgramsByShape(
        "the update", runner.sizes.shapes, functools.partial(runner.trace_gradient, objective, loss_inputs)
    )
    if not runner.sizes.local_axes:
        return GradientPrograms(add, None, None)
    start = Program("the gathering of weights", runner.trace_local_start())
    return GradientPrograms(add, start, Program("the sum of the devices' gradients", runner.trace_local_end()))


@functools.lru_cache(maxsize=32)
def zeros_program(runner: ModelRunner) -> Program:
    return Program("an empty gradient", trace_zeros(runner.gradient_shapes))

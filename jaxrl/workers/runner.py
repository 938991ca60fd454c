"""Runs one model over packed episodes: for its outputs, or for the gradient of a loss on them."""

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
from jaxrl.data.packing import PackedBatch, PackShape, blank_packs, by_target, micro_batches
from jaxrl.data.turns import object_array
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
from jaxrl.sharding.multihost import fetch, local_packs, place_key
from jaxrl.sharding.rules import BATCH, gathered_along, per_device, shardings_of, stacked_along
from jaxrl.workers.policy import Critic, Policy
from jaxrl.workers.update_sizes import UpdateSizes

# From a model's outputs and a batch, to a micro-batch's share of "loss" and of any other metric. It is hashable.
Objective = Callable[[Any, Any], dict[str, Array]]
EpisodeMask = Bool[np.ndarray, "episodes"]


@dataclasses.dataclass(frozen=True)
class ModelRunner:
    """Packs episodes into micro-batches, and runs a policy's or a critic's compiled programs on them.

    It takes weights in the training layout and the model's compute type.
    """

    network: Policy | Critic
    sizes: UpdateSizes
    mesh: AnyMesh

    def compute_outputs(self, weights: SplitParams, rollout: RolloutBatch) -> Callable[[], np.ndarray]:
        """Starts a forward pass, and returns a function that waits for each token's log-prob or value."""
        pending = self._start(output_programs(self), weights, rollout)

        def finish() -> np.ndarray:
            outputs = np.zeros(rollout.token_ids.shape, np.float32)
            width = rollout.token_ids.shape[1]
            for episodes, rows in pending:
                is_filled = episodes >= 0
                outputs[episodes[is_filled]] = fetch(rows)[:, :width][is_filled]
            return np.where(rollout.mask, outputs, np.float32(0))

        return finish

    def compute_likeliest(self, weights: SplitParams, rollout: RolloutBatch, k: int) -> Callable[[], np.ndarray]:
        """Starts a forward pass, and returns a function that waits for the rollout's `teacher_top`."""
        pending = self._start(likeliest_programs(self, k), weights, rollout)

        def finish() -> np.ndarray:
            by_episode: list[Any] = [None] * len(rollout.lengths)
            for episodes, outputs in pending:
                first_target, *top = map(fetch, outputs)
                for (pack, slot), episode in np.ndenumerate(episodes.reshape(first_target.shape)):
                    if episode >= 0:
                        targets = first_target[pack, slot] + np.arange(rollout.lengths[episode])
                        by_episode[episode] = tuple(array[pack, targets] for array in top)
            return object_array(by_episode)

        return finish

    def _start(self, programs: "ProgramsByShape", weights: SplitParams, rollout: RolloutBatch) -> list[tuple]:
        """Starts a program on each micro-batch. Returns each one's episodes, with its outputs."""
        batches = self.batches(weights, rollout, rollout.lengths > 0)
        calls = ((np.ravel(packs.episode), programs[packs.shape](weights, packs)) for packs, _ in batches)
        # Vision features are too large for all of a rollout's to wait on the devices.
        has_vision = self.network.model.spec.vision
        return list(map(jax.block_until_ready, pipelined(calls)) if has_vision else calls)

    def pack(self, rollout: RolloutBatch, wanted: EpisodeMask) -> Iterator[PackedBatch]:
        """Yields the `wanted` episodes as micro-batches, without vision features."""
        # All hosts run the tower together, so each has to know where every image goes.
        packs_to_fill: Any = range if self.network.model.spec.vision else functools.partial(local_packs, mesh=self.mesh)
        for packs in micro_batches(rollout.prompt_groups(wanted), self.sizes.shapes, packs_to_fill):
            yield self._with_candidates(self._with_routing(packs, rollout.routing), rollout)

    def batches(
        self, weights: SplitParams, rollout: RolloutBatch, wanted: EpisodeMask
    ) -> Iterator[tuple[PackedBatch, MediaLayout]]:
        """Yields each micro-batch with its features from the vision tower of `weights`, and where its media lie."""
        vision_runner = self.vision_runner(weights)
        group_size = rollout.group_size
        groups = np.unique(np.flatnonzero(wanted) // group_size)
        # All at once, which fills the tower's packs best.
        vision_runner.features(media_items_of([rollout.prompt_ids[group] for group in groups]))
        for packs in self.pack(rollout, wanted):
            layout = MediaLayout(rollout.prompt_ids, np.asarray(packs.owner) // group_size, np.asarray(packs.positions))
            yield packs.replace(vision_features=vision_runner.vision_features(layout)), layout

    def vision_runner(self, weights: SplitParams) -> VisionRunner:
        assert isinstance(self.mesh, Mesh)
        return VisionRunner(self.network.model, weights, self.mesh, self.network.kernel)

    def _blank_packs(self, shape: PackShape) -> PackedBatch:
        return self._with_candidates(self._with_routing(blank_packs(shape, self.network.model)))

    def _with_candidates(self, packs: PackedBatch, rollout: RolloutBatch | None = None) -> PackedBatch:
        """Adds the further ids whose log-probs the policy reads at each target."""
        if width := self.network.support_width:
            support_ids = rollout.support_ids if rollout else None
            packs = packs.replace(support_ids=by_target(packs, support_ids, width, np.int32(-1)))
        if width := self.network.teacher_width:
            top = rollout.teacher_top if rollout else None
            ids, log_probs = (None, None) if top is None else zip(*top, strict=True)
            packs = packs.replace(
                teacher_ids=by_target(packs, ids, width, np.int32(0)),
                teacher_log_probs=by_target(packs, log_probs, width, np.float32(0)),
            )
        return packs

    def _with_routing(self, packs: PackedBatch, by_episode: np.ndarray | None = None) -> PackedBatch:
        """Adds the experts that the engine chose for each token, if they are replayed; -1 where there is none."""
        if self.network.routing_shape is None:
            return packs
        routing = np.full((*packs.ids.shape, *self.network.routing_shape), -1, np.int16)
        if by_episode is not None:
            for episode in np.unique(packs.owner[packs.owner >= 0]):
                is_in_episode = packs.owner == episode
                routing[is_in_episode] = by_episode[episode][packs.positions[is_in_episode]]
        return packs.replace(routing=routing)

    def zeros(self) -> Params:
        """Returns a gradient of zero."""
        return zeros_program(self)()

    @property
    def gradient_shapes(self) -> Params:
        return placed_weights(self.network.model, self.mesh, "float32").trained

    def trace_outputs(self, shape: PackShape) -> Traced:
        """Traces the forward pass for one shape of micro-batch. Nothing is allocated."""

        def outputs(weights: SplitParams, packs: PackedBatch) -> Array:
            result = self.network(weights.whole, packs, piece=self.sizes.piece(shape))
            return jax.tree.leaves(result)[0]  # A policy's log-probs, or a critic's values.

        return self._trace_forward(outputs, shape)

    def trace_likeliest(self, k: int, shape: PackShape) -> Traced:
        def likeliest(weights: SplitParams, packs: PackedBatch) -> tuple[Array, ...]:
            assert isinstance(self.network, Policy)
            # A host lays out only its own packs, so it learns from the devices where the others' targets lie.
            return packs.first_target, *self.network.likeliest(weights.whole, packs, k, piece=self.sizes.piece(shape))

        return self._trace_forward(likeliest, shape)

    def _trace_forward(self, forward: Callable[[SplitParams, PackedBatch], Any], shape: PackShape) -> Traced:
        weights = placed_weights(self.network.model, self.mesh)
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            return jax.jit(forward).trace(weights, self._sharded_shapes(self._blank_packs(shape)))

    def trace_gradient(self, objective: Objective, loss_inputs: Any, shape: PackShape) -> Traced:
        """Traces the program that adds a micro-batch's gradient to a sum.

        Of `loss_inputs`, only the types and the shape of a row matter.

        The program returns the summed gradient, the metrics and, if the tower is trained, the gradient in the features.
        Along `sizes.local_axes` it takes whole weights, and each device adds to a sum of its own.
        """
        model = self.network.model
        replicated = jax.NamedSharding(self.mesh, jax.P())
        axes = self.sizes.local_axes
        key = jax.ShapeDtypeStruct((), jax.eval_shape(jax.random.key, 0).dtype, sharding=replicated)

        def add_gradient(
            weights: SplitParams, grads: Params, packs: PackedBatch, loss_inputs: Any, key: PRNGKeyArray
        ) -> tuple:
            def loss(trained: Params, vision_features: VisionFeatures | None) -> tuple[Array, dict[str, Array]]:
                params = SplitParams(trained, weights.frozen).whole
                with_features = packs.replace(vision_features=vision_features)
                if model.tuning.dropout:
                    params = with_dropout(params, model.tuning.dropout, key, packs.ids, packs.positions)
                outputs, auxiliary = self.network(
                    params, with_features, piece=self.sizes.piece(shape), remat=self.sizes.remat
                )
                metrics = objective(outputs, loss_inputs)
                share = weighted_sum(1.0, loss_inputs.mask, loss_inputs.metric_weight)
                metrics |= {name: metrics.get(name, 0) + share * mean for name, mean in auxiliary.items()}
                return metrics["loss"], metrics

            gradient = jax.grad(loss, (0, 1), has_aux=True, allow_int=True)
            (new_grads, vision_grads), metrics = gradient(weights.trained, packs.vision_features)
            feature_grads = vision_grads.features if tower_of(grads) else None
            return jax.tree.map(jnp.add, grads, new_grads), jax.lax.psum(metrics, axes), feature_grads

        weights = gathered_along(placed_weights(model, self.mesh), axes)
        grads = stacked_along(self.gradient_shapes, axes) if axes else self.gradient_shapes
        packs = self._blank_packs(shape)
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            split = jax.P(axes)
            shared = jax.P()
            local = per_device(add_gradient, (shared, split, split, split, shared), (split, shared, split), axes)
            add = jax.jit(local, donate_argnums=1, out_shardings=(shardings_of(grads), replicated, None))
            pack_shapes, input_shapes = self._sharded_shapes((packs, _rows_of(loss_inputs, packs)))
            return add.trace(weights, grads, pack_shapes, input_shapes, key)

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

    def _sharded_shapes(self, arrays: Any) -> Any:
        """Returns the arrays' shapes and types, split over the devices as a batch is."""
        split = jax.NamedSharding(self.mesh, BATCH)
        return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=split), arrays)


@dataclasses.dataclass(frozen=True)
class LossTerm:
    """One term of a minibatch's loss: an objective, with the model and the episodes that it is computed on."""

    runner: ModelRunner
    objective: Objective
    rollout: RolloutBatch
    loss_inputs: Any
    """Arrays with a row for each episode, `mask` and `metric_weight` among them. A row of zeros adds nothing."""
    wanted: EpisodeMask
    """The episodes that go through the model."""

    def add_gradient(self, weights: SplitParams, grads: Params, key: PRNGKeyArray) -> tuple[Params, dict[str, float]]:
        """Adds this term's gradient to `grads`, which are float32 and are donated. Also returns its metrics."""
        loss_inputs = pad_to_width(self.loss_inputs, self.runner.sizes.shapes[0].completion_width)
        programs = gradient_programs(self.runner, self.objective, loss_inputs)
        shares: list[Any] = []  # Each micro-batch's share of the metrics.
        key = place_key(key, self.runner.mesh)
        feature_grads = Features()
        trained, sums = programs.start(weights.trained) if programs.start else (weights.trained, grads)
        gathered = weights._replace(trained=trained)
        for packs, layout in self.runner.batches(weights, self.rollout, self.wanted):
            sums, share, pack_feature_grads = programs.add[packs.shape](
                gathered, sums, packs, _rows_of(loss_inputs, packs), key
            )
            if pack_feature_grads is not None:
                fetched = fetch(pack_feature_grads)
                for media_item, places in layout.media_items():
                    feature_grads[media_item] = feature_grads.get(media_item, 0) + fetched[places].astype(np.float32)
            if packs.vision_features:  # They are too large for many micro-batches to wait on the devices.
                jax.block_until_ready(shares[-1:])
            shares.append(share)
            HEAP.trim_after(share)
        grads = programs.end(grads, sums) if programs.end else sums
        del trained, gathered, sums
        if feature_grads:
            grads = self.runner.vision_runner(weights).add_gradient(grads, feature_grads)
        if not shares:
            return grads, {}
        shares = jax.device_get(shares)
        return grads, {name: sum(float(share[name]) for share in shares) for name in shares[0]}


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
    """`start` and `end` run around the micro-batches, and exist only where devices keep sums of their own."""


@functools.lru_cache(maxsize=32)
def output_programs(runner: ModelRunner) -> ProgramsByShape:
    return ProgramsByShape("a forward pass", runner.sizes.shapes, runner.trace_outputs)


@functools.lru_cache(maxsize=32)
def likeliest_programs(runner: ModelRunner, k: int) -> ProgramsByShape:
    return ProgramsByShape("the teacher's pass", runner.sizes.shapes, functools.partial(runner.trace_likeliest, k))


def gradient_programs(runner: ModelRunner, objective: Objective, loss_inputs: Any) -> GradientPrograms:
    """Returns the programs for a loss term, cached by the types and row shapes of `loss_inputs`."""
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

"""Passes of one network over packed episodes: for its outputs, and for the gradient of a loss on them."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.stages import Compiled, Traced
from jaxtyping import Array, Bool, PRNGKeyArray

from jaxrl.data.completions import Completions, widened
from jaxrl.data.packing import Packs, PackShape, blank_packs, micro_batches
from jaxrl.data.vision.pictures import Placement, shots_of
from jaxrl.losses.aggregation import weighted_sum
from jaxrl.models.decoder import Params, placed_weights
from jaxrl.models.lora import with_dropout
from jaxrl.models.tuning import Weights, tower_of
from jaxrl.models.vision.inputs import Sight
from jaxrl.rollout.viewer import Features, Viewer
from jaxrl.sharding.heap import HEAP
from jaxrl.sharding.hosts import fetch, place_key
from jaxrl.sharding.mesh import AnyMesh
from jaxrl.sharding.programs import compile_all, one_behind, trace_zeros
from jaxrl.sharding.rules import BATCH
from jaxrl.training.policy import Critic, Policy
from jaxrl.training.update_sizes import UpdateSizes

# From a network's outputs and a batch, to a micro-batch's share of "loss" and of any other metric. It is hashable.
Objective = Callable[[Any, Any], dict[str, Array]]
Wanted = Bool[np.ndarray, "episodes"]


@dataclasses.dataclass(frozen=True)
class Passes:
    """Weights are in the trainer's layout and the model's compute type."""

    network: Policy | Critic
    sizes: UpdateSizes
    mesh: AnyMesh

    def start(self, weights: Weights, completions: Completions) -> Callable[[], np.ndarray]:
        """Sets the devices to work, and returns a function that waits for each token's log-prob or value."""
        batches = self.batches(weights, completions, completions.length > 0)
        calls = ((np.ravel(it.episode), _compiled_outputs(self)[it.shape](weights, it)) for it, _ in batches)
        # Features are too large for all of a rollout's to wait on the devices.
        pending = list(map(jax.block_until_ready, one_behind(calls)) if self.network.model.spec.vision else calls)

        def finish() -> np.ndarray:
            outputs, width = np.zeros(completions.tokens.shape, np.float32), completions.tokens.shape[1]
            for episodes, rows in pending:
                outputs[episodes[episodes >= 0]] = fetch(rows)[:, :width][episodes >= 0]
            return np.where(completions.mask, outputs, np.float32(0))

        return finish

    def pack(self, completions: Completions, wanted: Wanted) -> list[Packs]:
        return [
            self._with_routing(packs, completions.routing)
            for packs in micro_batches(completions.groups(wanted), self.sizes.shapes)
        ]

    def batches(self, weights: Weights, completions: Completions, wanted: Wanted) -> Iterator[tuple[Packs, Placement]]:
        """Yields the micro-batches with what the tower of `weights` sees in their pictures."""
        viewer, size = self.viewer(weights), completions.group_size
        # All at once, which fills the tower's packs best.
        viewer.features(shots_of([completions.prompts[group] for group in np.unique(np.flatnonzero(wanted) // size)]))
        for packs in self.pack(completions, wanted):
            placement = Placement(completions.prompts, np.asarray(packs.owner) // size, np.asarray(packs.positions))
            yield packs.replace(sight=viewer.sight(placement)), placement

    def viewer(self, weights: Weights) -> Viewer:
        assert isinstance(self.mesh, Mesh)
        return Viewer(self.network.model, weights, self.mesh, self.network.kernel)

    def _blank(self, shape: PackShape) -> Packs:
        return self._with_routing(blank_packs(shape, self.network.model))

    def _with_routing(self, packs: Packs, by_episode: np.ndarray | None = None) -> Packs:
        if self.network.routing_shape is None:
            return packs
        routing = np.full((*packs.ids.shape, *self.network.routing_shape), -1, np.int16)
        for episode in np.unique(packs.owner[packs.owner >= 0]) if by_episode is not None else ():
            routing[packs.owner == episode] = by_episode[episode][packs.positions[packs.owner == episode]]  # type: ignore[index]
        return packs.replace(routing=routing)

    def zeros(self) -> Params:
        return _compiled_zeros(self)()

    def trace_outputs(self) -> dict[PackShape, Traced]:
        """Returns a program for each shape. Nothing is allocated."""

        def outputs(weights: Weights, packs: Packs) -> Array:
            return jax.tree.leaves(self.network(weights.whole, packs, piece=self.sizes.piece))[0]

        weights = placed_weights(self.network.model, self.mesh)
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            return {it: jax.jit(outputs).trace(weights, self._split(self._blank(it))) for it in self.sizes.shapes}

    def trace_gradients(self, objective: Objective, batch: Any) -> dict[PackShape, Traced]:
        """Of `batch`, only the types and the shape of a row matter.

        A program returns the summed gradient, the metrics and, if the tower is trained, the gradient in the features.
        """
        model, whole = self.network.model, jax.NamedSharding(self.mesh, jax.P())
        weights, grads = placed_weights(model, self.mesh), placed_weights(model, self.mesh, "float32").trained
        key = jax.ShapeDtypeStruct((), jax.eval_shape(jax.random.key, 0).dtype, sharding=whole)

        def add_gradient(weights: Weights, grads: Params, packs: Packs, batch: Any, key: PRNGKeyArray) -> tuple:
            def loss(trained: Params, sight: Sight | None) -> tuple[Array, dict[str, Array]]:
                params, seen = Weights(trained, weights.frozen).whole, packs.replace(sight=sight)
                if model.tuning.dropout:
                    params = with_dropout(params, model.tuning.dropout, key, packs.ids, packs.positions)
                outputs, side = self.network(params, seen, piece=self.sizes.piece, remat=self.sizes.remat)
                metrics, share = objective(outputs, batch), weighted_sum(1.0, batch.mask, batch.metric_weight)
                metrics |= {name: metrics.get(name, 0) + share * mean for name, mean in side.items()}
                return metrics["loss"], metrics

            (new, in_sight), metrics = jax.grad(loss, (0, 1), has_aux=True, allow_int=True)(
                weights.trained, packs.sight
            )
            return jax.tree.map(jnp.add, grads, new), metrics, in_sight.features if tower_of(grads) else None

        shardings = jax.tree.map(lambda leaf: leaf.sharding, grads), whole, None
        add, programs = jax.jit(add_gradient, donate_argnums=1, out_shardings=shardings), {}
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            for shape in self.sizes.shapes:
                packs = self._blank(shape)
                programs[shape] = add.trace(weights, grads, *self._split((packs, _rows_of(batch, packs))), key)
        return programs

    def _split(self, arrays: Any) -> Any:
        split = jax.NamedSharding(self.mesh, BATCH)
        return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=split), arrays)


@dataclasses.dataclass(frozen=True)
class Term:
    """One term of a minibatch's loss."""

    passes: Passes
    objective: Objective
    completions: Completions
    batch: Any
    """Arrays with a row for each episode, `mask` and `metric_weight` among them. A row of zeros adds nothing."""
    wanted: Wanted
    """The episodes that go through the network."""

    def add_gradient(self, weights: Weights, grads: Params, key: PRNGKeyArray) -> tuple[Params, dict[str, float]]:
        """Adds to `grads`, which are float32 and are given up. Also returns the term's metrics."""
        batch = widened(self.batch, self.passes.sizes.shapes[0].completion_width)
        leaves, structure = jax.tree.flatten(batch)
        rows = tuple((leaf.shape[1:], leaf.dtype) for leaf in leaves)
        programs, shares = _compiled_gradients(self.passes, self.objective, structure, rows), list[Any]()
        key = place_key(key, self.passes.mesh)
        in_shots = Features()
        for packs, placement in self.passes.batches(weights, self.completions, self.wanted):
            grads, share, in_features = programs[packs.shape](weights, grads, packs, _rows_of(batch, packs), key)
            if in_features is not None:
                fetched = fetch(in_features)
                for shot, at in placement.shots():
                    in_shots[shot] = in_shots.get(shot, 0) + fetched[at].astype(np.float32)
            jax.block_until_ready(shares[-1:] if packs.sight else None)
            shares.append(share)
            HEAP.tidy_after(share)
        grads = self.passes.viewer(weights).add_gradient(grads, in_shots) if in_shots else grads
        shares = jax.device_get(shares)
        return grads, {name: sum(float(share[name]) for share in shares) for name in (shares[0] if shares else ())}


def _rows_of(batch: Any, packs: Packs) -> Any:
    """Returns a row for each place in `packs.episode`, of zeros where the place is empty."""
    episodes = np.ravel(packs.episode)

    def rows(array: np.ndarray) -> np.ndarray:
        taken = array[episodes]
        taken[episodes < 0] = 0
        return taken

    return jax.tree.map(rows, batch)


# All shapes of a program are compiled at its first use, so that no later step waits for one.
@functools.lru_cache(maxsize=32)
def _compiled_outputs(passes: Passes) -> dict[PackShape, Compiled]:
    return compile_all(passes.trace_outputs())


@functools.lru_cache(maxsize=32)
def _compiled_gradients(passes: Passes, objective: Objective, structure: Any, rows: tuple) -> dict[PackShape, Compiled]:
    batch = jax.tree.unflatten(structure, [np.zeros((1, *shape), dtype) for shape, dtype in rows])
    return compile_all(passes.trace_gradients(objective, batch))


@functools.lru_cache(maxsize=32)
def _compiled_zeros(passes: Passes) -> Compiled:
    return trace_zeros(placed_weights(passes.network.model, passes.mesh, "float32").trained).lower().compile()

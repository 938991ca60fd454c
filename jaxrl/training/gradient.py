"""Passes over a rollout's micro-batches: the reference's log-probs, and the policy's gradient."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.stages import Compiled, Traced

from jaxrl.config.sections import AlgorithmConfig
from jaxrl.data.packing import Packs, PackShape, lay_out
from jaxrl.models.decoder import Params, parameter_shapes
from jaxrl.rollout.sampler import Rollout
from jaxrl.sharding.mesh import AnyMesh
from jaxrl.sharding.programs import compile_all, trace_zeros
from jaxrl.sharding.rules import BATCH, placed
from jaxrl.training.experience import Experience, pack_rollout
from jaxrl.training.objective import objective
from jaxrl.training.policy import Policy
from jaxrl.training.update_sizes import UpdateSizes


@dataclasses.dataclass(frozen=True)
class Passes:
    """Parameters are in the trainer's layout and the model's compute type."""

    policy: Policy
    algorithm: AlgorithmConfig
    sizes: UpdateSizes
    mesh: AnyMesh

    def start_log_probs(self, params: Params, rollout: Rollout) -> Callable[[], np.ndarray]:
        """Sets the devices to work, and returns a function that waits for the `[episodes, actions]` result."""
        batches = pack_rollout(rollout, self.sizes.shapes)
        pending = [_compiled(self)["log_probs", packs.shape](params, packs) for packs in batches]

        def finish() -> np.ndarray:
            log_probs = np.zeros(rollout.tokens.shape, np.float32)
            for packs, rows in zip(batches, pending, strict=True):
                episodes = np.ravel(packs.episode)
                log_probs[episodes[episodes >= 0]] = np.asarray(rows)[episodes >= 0]
            return log_probs

        return finish

    def gradient(self, params: Params, rollout: Rollout, experience: Experience) -> tuple[Params, dict[str, float]]:
        """Returns the float32 gradient of the loss over the whole rollout, and the loss's metrics."""
        wanted, token_count = experience.has_gradient, np.int32(experience.mask.sum())
        programs, shares = _compiled(self), []
        grads = programs["zeros"]()
        for packs in pack_rollout(rollout, self.sizes.shapes, wanted):
            grads, share = programs["add", packs.shape](params, grads, packs, experience.select(packs), token_count)
            shares.append(share)
        metrics = _add_up(jax.device_get(shares)) or {"loss": 0.0}
        if "sampler_gap" in metrics:
            # Only the episodes that went through the model have a gap to report.
            metrics["sampler_gap"] *= float(token_count / experience.mask[wanted].sum())
        return grads, metrics

    def trace_programs(self) -> dict[Any, Traced]:
        """Returns all that these passes run. Nothing is allocated."""
        model, mesh = self.policy.model, self.mesh
        params, grads = (placed(parameter_shapes(model.spec), mesh, dtype) for dtype in (model.dtype, "float32"))
        grad_shardings, whole = jax.tree.map(lambda leaf: leaf.sharding, grads), jax.NamedSharding(mesh, jax.P())
        log_probs = functools.partial(self.policy.log_probs, piece=self.sizes.piece)
        add = jax.jit(self._add_gradient, donate_argnums=1, out_shardings=(grad_shardings, whole))
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            programs: dict[Any, Traced] = {"zeros": trace_zeros(grads)}
            for shape in self.sizes.shapes:
                packs, batch = self._micro_batch_shapes(shape)
                count = jax.ShapeDtypeStruct((), jnp.int32, sharding=whole)
                programs["add", shape] = add.trace(params, grads, packs, batch, count)
                if self.algorithm.kl_coef:
                    programs["log_probs", shape] = jax.jit(log_probs).trace(params, packs)
        return programs

    def _add_gradient(
        self, params: Params, grads: Params, packs: Packs, batch: Experience, token_count: jax.Array
    ) -> tuple[Params, dict[str, jax.Array]]:
        def loss(params: Params) -> tuple[jax.Array, dict[str, jax.Array]]:
            log_probs = self.policy.log_probs(params, packs, piece=self.sizes.piece, remat=self.sizes.remat)
            return objective(self.algorithm, log_probs, batch, token_count)

        new, metrics = jax.grad(loss, has_aux=True)(params)
        return jax.tree.map(jnp.add, grads, new), metrics

    def _micro_batch_shapes(self, shape: PackShape) -> tuple[Packs, Experience]:
        values = np.empty((shape.packs * shape.episodes, shape.completion_width), np.float32)
        batch = Experience(np.empty(values.shape, bool), values, values, values if self.algorithm.kl_coef else None)
        split = jax.NamedSharding(self.mesh, BATCH)
        arrays = lay_out([], shape), batch
        return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=split), arrays)


@functools.lru_cache(maxsize=16)
def _compiled(passes: Passes) -> dict[Any, Compiled]:
    assert isinstance(passes.mesh, Mesh)
    return compile_all(passes.trace_programs())


def _add_up(shares: Sequence[dict[str, Any]]) -> dict[str, float]:
    return {name: sum(float(share[name]) for share in shares) for name in (shares[0] if shares else ())}

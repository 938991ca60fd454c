"""A job that is planned and traced from a `config.json` alone, for devices that need not be at hand."""

import dataclasses
import functools
from typing import Any

import jax
from jax.stages import Traced

from jaxrl.algorithms.objective import PolicyObjective
from jaxrl.algorithms.rl import needs_old_log_probs
from jaxrl.config.sections import Config
from jaxrl.models.decoder import placed_weights
from jaxrl.models.trainable import SplitParams, tower_of
from jaxrl.models.vision.inputs import Patches
from jaxrl.models.vision.tower import VisionTower
from jaxrl.rollout.programs import EnginePrograms, trace_programs
from jaxrl.rollout.vision_runner import pack_shape, trace_tower
from jaxrl.sharding.devices import Device
from jaxrl.sharding.mesh import AnyMesh
from jaxrl.sharding.rules import BATCH
from jaxrl.training.precompile import blank_batches
from jaxrl.workers.memory_plan import MemoryPlan, plan_memory, rollout_workload
from jaxrl.workers.model_set import ModelSet
from jaxrl.workers.model_state import trace_optimizer_step
from jaxrl.workers.policy import Policy
from jaxrl.workers.runner import ModelRunner


@dataclasses.dataclass(frozen=True)
class PlannedJob:
    config: Config
    models: ModelSet
    plan: MemoryPlan
    mesh: AnyMesh

    @classmethod
    def of(cls, config: Config, prompt_tokens: int, mesh: AnyMesh, device: Device) -> "PlannedJob":
        models = ModelSet.open(config, device, weights=False)
        workload = rollout_workload(config, prompt_tokens, [range(prompt_tokens)])
        return cls(config, models, plan_memory(config, models, workload, mesh, device), mesh)

    @property
    def policy(self) -> Policy:
        return self.models.policy

    @property
    def runner(self) -> ModelRunner:
        return ModelRunner(self.policy, self.plan.update, self.mesh)

    def with_policy(self, **changes: Any) -> "PlannedJob":
        policy = dataclasses.replace(self.policy, **changes)
        return dataclasses.replace(self, models=dataclasses.replace(self.models, policy=policy))

    @functools.cached_property
    def sampler(self) -> EnginePrograms:
        assert self.plan.engine, "sft has no sampler"
        return trace_programs(self.policy.decode_step, self.plan.engine, self.mesh)

    @functools.cached_property
    def updates(self) -> list[Traced]:
        """One for each shape of micro-batch, the longest packs first."""
        batch, _ = blank_batches(self.config, needs_old_log_probs(self.config, self.models))
        objective = PolicyObjective.of(self.config)
        return [self.runner.trace_gradient(objective, batch, shape) for shape in self.plan.update.shapes]

    @functools.cached_property
    def optimizer_step(self) -> list[tuple[Traced, int]]:
        """Each program, with the number of times that it runs."""
        assert isinstance(self.mesh, jax.sharding.Mesh)
        params = self.runner.gradient_shapes
        return trace_optimizer_step(params, self.policy.model.dtype, self.config.optimizer, self.mesh)

    def trace_tower(self, *, backward: bool) -> Traced:
        """On the largest image."""
        model = self.policy.model
        spec = self.policy.model.spec.vision
        assert spec

        def split(leaf: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=jax.NamedSharding(self.mesh, BATCH))

        shape = pack_shape(self.plan.update.shapes[0].prompt_width, self.mesh, is_cpu=False)
        inputs = [
            SplitParams(*map(tower_of, placed_weights(model, self.mesh))),
            jax.tree.map(split, Patches.blank(spec, *shape)),
        ]
        if backward:
            cotangent = jax.ShapeDtypeStruct((*shape, spec.levels, spec.output_size), "float32")
            inputs += [split(cotangent), tower_of(self.runner.gradient_shapes)]
        return trace_tower(VisionTower(spec, model.dtype, self.policy.kernel), self.mesh, *inputs)

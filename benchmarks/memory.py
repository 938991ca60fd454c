"""Compiles a config's largest programs for one card, without weights, and prints the peak memory of each."""

import argparse
import dataclasses
from typing import Any

import jax
import numpy as np

from jaxrl.config.loading import load_config
from jaxrl.models.decoder import placed_weights
from jaxrl.models.tuning import Weights, tower_of
from jaxrl.models.vision.inputs import Patches
from jaxrl.models.vision.tower import Tower
from jaxrl.rollout.loop import trace_programs
from jaxrl.rollout.viewer import pack_shape, trace_tower
from jaxrl.sharding.devices import GIB, MEMORY_FRACTION, Device
from jaxrl.sharding.mesh import MeshConfig, make_mesh
from jaxrl.sharding.programs import compile_all
from jaxrl.training.networks import Networks
from jaxrl.training.objective import PolicyBatch, PolicyObjective
from jaxrl.training.passes import Passes
from jaxrl.training.plan import make_plan, rollout_workload


def trace_policy_gradient(config: Any, passes: Passes) -> jax.stages.Traced:
    """Of the largest shape, with a KL loss."""
    values = np.zeros((1, config.rollout.max_new_tokens), np.float32)
    weight = values[:, 0]
    batch = PolicyBatch(values > 0, values > 0, values, values, None, values, weight, weight, None, weight)
    return passes.trace_gradients(PolicyObjective.of(config), batch)[passes.sizes.shapes[0]]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*", metavar="section.key=value")
    parser.add_argument("--device-gib", type=float, default=24)
    arguments = parser.parse_intermixed_args()
    config, mesh = load_config(arguments.config, arguments.overrides), make_mesh(MeshConfig(), jax.devices()[:1])
    device, limit = Device(int(MEMORY_FRACTION * arguments.device_gib * GIB), False), config.data.max_prompt_tokens
    networks = Networks.open(config, device, weights=False)
    plan = make_plan(config, networks, rollout_workload(config, limit, [range(limit)]), mesh, device)
    policy = networks.policy
    if jax.default_backend() == "cpu":
        # A CPU would widen all bfloat16 weights beforehand. Temporaries in float32 are up to twice the real ones.
        policy = dataclasses.replace(
            policy, served=dataclasses.replace(policy.served, model=policy.model.clone(dtype="float32"))
        )
    passes = Passes(policy, plan.update, mesh)
    assert plan.sampler, "sft has no sampler"
    sampler, weights = trace_programs(policy.decode_step, plan.sampler, mesh), placed_weights(policy.model, mesh)
    cache = plan.sampler.cache_bytes
    # Each with what is on the device beside the weights and its own temporaries.
    programs = {
        "prefill": (sampler["start"], cache),
        **{f"decoding, {stage}": (sampler[stage], cache) for stage in plan.sampler.stages[:2]},
        "reference": (passes.trace_outputs()[plan.update.shapes[0]], 0),
        "update": (trace_policy_gradient(config, passes), plan.phases["updating"]["gradient"]),
    }
    if spec := policy.model.spec.vision:
        tower, patches = Tower(spec, policy.model.dtype), Patches.blank(spec, *pack_shape(limit, mesh, is_cpu=False))
        programs["tower"] = trace_tower(tower, mesh, Weights(*map(tower_of, weights)), patches), cache
    resident = sum(plan.always.values())
    print(f"{device.memory / GIB:.1f} GiB usable, {resident / GIB:.1f} always held; planned peak {plan.peak / GIB:.1f}")
    for name, (program, beside) in programs.items():
        work = compile_all({name: program})[name].memory_analysis().temp_size_in_bytes  # type: ignore[union-attr]
        print(f"{name}: {(resident + beside + work) / GIB:.1f} GiB, of which {work / GIB:.1f} temporary", flush=True)


if __name__ == "__main__":
    main()

"""Lowers the sampler and the update of a config on the devices at hand, and prints their sizes as JSON."""

import json
import sys

from benchmarks.memory import trace_policy_gradient
from jaxrl.config.loading import load_config
from jaxrl.rollout.loop import trace_programs
from jaxrl.sharding.devices import GIB, Device
from jaxrl.sharding.mesh import make_mesh
from jaxrl.training.networks import Networks
from jaxrl.training.passes import Passes
from jaxrl.training.plan import make_plan, rollout_workload

if __name__ == "__main__":
    import jax

    config, device = load_config(None, sys.argv[1:]), Device(72 * GIB, is_cpu=False)
    mesh, networks = make_mesh(config.mesh), Networks.open(config, device, weights=False)
    plan = make_plan(config, networks, rollout_workload(config, 512, [range(512)]), mesh, device)
    loop = trace_programs(networks.policy.decode_step, plan.sampler, mesh)[plan.sampler.stages[0]]
    update = trace_policy_gradient(config, Passes(networks.policy, plan.update, mesh))
    partitions = ["mhlo.num_partitions = 64" in program.lower().as_text() for program in (loop, update)]
    print(json.dumps({"partitioned": partitions, "allocated": sum(array.nbytes for array in jax.live_arrays())}))
